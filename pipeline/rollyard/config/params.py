"""What the `params` of several algorithms have in common. Each family's spec.py has its own."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollyard.config.fields import (
    AnyCase,
    ConflictError,
    Count,
    NotNegative,
    OrNone,
    Positive,
    Schedule,
    Section,
    Share,
    Switch,
    Texts,
    Whole,
    unquoted,
)

MAX_BATCH = 2**24
FULL_WEIGHT_LR = 2e-5

EnvCount = Annotated[Count, Field(le=65_536)]
ActionNoise = Annotated[Literal["white", "pink"], AnyCase]
Engine = Annotated[Literal["auto", "torch", "compiled"], AnyCase]
Epochs = Annotated[Count, Field(le=1000)]
# The usual values of the params that many algorithms have, for `AlgorithmSpec.search`.
GAMMAS = {"gamma": (0.9, 0.95, 0.98, 0.99, 0.995, 0.999)}
GAE_LAMBDAS = {"gae_lambda": (0.7, 0.8, 0.9, 0.95, 0.98)}
ENTROPY_COEFS = {"entropy_coef": (0.0, 0.001, 0.003, 0.01, 0.03)}
CLIPS = {"clip": (0.1, 0.2, 0.3)}
EPOCH_COUNTS = {"epochs": (2, 4, 10)}
# Each is a setting, the one that it depends on, and the value of that under which it does nothing.
Dependencies = tuple[tuple[str, str, Any], ...]


class Params(Section):
    dependencies: ClassVar[Dependencies] = ()

    @property
    def names_code(self) -> bool:
        """Whether they may name code of the user's, which is then tried in a process of its own."""
        return False

    def fitted(self) -> tuple[Self, list[str]]:
        """The params as they will really be used, and a notice for each that had to change."""
        return self, []

    def about_budget(self, steps: int) -> list[str]:
        """What keeps them from learning in that many steps."""
        return []

    def following(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that have to change along with a search's dotted `settings`."""
        return {}


class EnvParams(Params):
    num_envs: EnvCount = 16


class RolloutParams(EnvParams):
    """The params of an algorithm that learns after every `rollout_steps` steps of each env."""

    # Whether its `minibatch_size` cuts the batch into parts, and so cannot exceed it.
    splits_batch: ClassVar[bool] = False

    rollout_steps: Count = 128

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps

    def rollout_lengths(self) -> dict[str, tuple[int, ...]]:
        """The values of `rollout_steps` that a default search tries, beside this one."""
        steps = self.rollout_steps
        return {"rollout_steps": (max(steps // 4, 2), max(steps // 2, 2), 2 * steps)}

    def fitted(self) -> tuple[Self, list[str]]:
        asked = dict(self).get("minibatch_size", 0)
        if not self.splits_batch or asked <= self.batch_size:
            return self, []
        return self.model_copy(update={"minibatch_size": self.batch_size}), [
            f"params.minibatch_size {asked} is larger than the batch of {self.num_envs} envs x "
            f"{self.rollout_steps} steps; using {self.batch_size}."
        ]

    def about_budget(self, steps: int) -> list[str]:
        if steps > self.batch_size:
            return []
        return [
            f"One rollout of {self.num_envs:,} envs x {self.rollout_steps:,} steps uses the whole "
            f"budget of {steps:,}, so the policy never acts on what it has learned. Raise "
            "steps, or lower params.rollout_steps or params.num_envs."
        ]

    @model_validator(mode="after")
    def _batch_is_usable(self) -> Self:
        keys = ["params.num_envs", "params.rollout_steps"]
        if self.batch_size > MAX_BATCH:
            raise ConflictError(
                keys,
                f"a batch of {self.batch_size:,} steps is past the limit of {MAX_BATCH:,}. "
                "Lower one of them.",
            )
        if self.batch_size == 1 and getattr(self, "normalize_advantages", False):
            raise ConflictError(
                keys, "a batch of one step has no advantages to normalise. Raise one of them."
            )
        return self


class CollectorParams(RolloutParams):
    """What a `Collector` reads, and so what every `NetworkLearner` has."""

    gamma: Share = 0.99
    action_noise: ActionNoise = "white"
    pink_steps: Count | None = None
    action_smoothness: NotNegative = 0.0

    def is_pink_at(self, env_steps: int) -> bool:
        return self.action_noise == "pink" and env_steps < (self.pink_steps or math.inf)

    @property
    def reward_limit(self) -> float:
        """The size to which the learner clips each reward."""
        return math.inf

    @property
    def keeps_infos(self) -> bool:
        """Whether a rollout needs each step's `info`, and every episode's last observation."""
        return False


class SamplingParams(CollectorParams):
    """What the on-policy and the off-policy learners both implement."""

    dependencies: ClassVar[Dependencies] = (
        ("params.exploration_coef", "params.exploration", "none"),
        ("params.pink_steps", "params.action_noise", "white"),
    )

    normalize_observations: Switch = True
    normalize_rewards: Switch = True
    clip_rewards: Positive | None = None
    exploration: Annotated[Literal["none", "auto", "rnd", "count", "icm"], AnyCase, OrNone] = "none"
    exploration_coef: NotNegative = 1.0
    engine: Engine = "auto"

    @property
    def reward_limit(self) -> float:
        return self.clip_rewards or math.inf


class ModelParams(Params):
    """What every algorithm for a language model has, and its task reads too."""

    dependencies: ClassVar[Dependencies] = (
        ("params.lora_alpha", "params.lora_rank", 0),
        ("params.lora_modules", "params.lora_rank", 0),
    )

    batch_size: Annotated[Count, Field(le=65_536)] = 16
    lr: Annotated[Positive, Field(le=1)] = 3e-4
    lr_schedule: Schedule = "constant"
    warmup: Annotated[Share, Field(lt=1)] = 0.0
    weight_decay: NotNegative = 0.0
    max_grad_norm: Positive = 1.0
    lora_rank: Annotated[Whole, Field(ge=0, le=4096)] = 16
    lora_alpha: Positive | None = None
    lora_modules: Annotated[Texts, Field(min_length=1)] = ["all"]
    top_layers: Annotated[Count, Field(le=1024)] | None = None
    max_new_tokens: Annotated[Count, Field(le=2**17)] = 32
    temperature: Annotated[Positive, Field(ge=0.01, le=100)] = 1.0
    stop_strings: Annotated[Texts, Field(max_length=16)] = []
    layouts: Annotated[Literal["any", "trl"], AnyCase] = "any"
    max_length: Annotated[Count, Field(ge=2)] | None = None
    too_long: Annotated[Literal["refuse", "skip", "cut"], AnyCase] = "refuse"
    micro_batch_tokens: Annotated[Count, Field(le=2**20)] = 1024
    mixed_precision: Switch | None = None
    gradient_checkpointing: Switch = False
    shard: Switch = False

    def following(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        def usual_lr(rank: Any) -> float:
            return FULL_WEIGHT_LR if rank == 0 else type(self).model_fields["lr"].default

        if "params.lora_rank" not in settings or self.lr != usual_lr(self.lora_rank):
            return {}
        return {"params.lr": usual_lr(settings["params.lora_rank"])}

    @model_validator(mode="before")
    @classmethod
    def _lower_lr_without_lora(cls, given: Any) -> Any:
        """The rate that suits an adapter would ruin the weights themselves."""
        if isinstance(given, dict) and unquoted(given.get("lora_rank")) == 0:
            return {"lr": FULL_WEIGHT_LR} | given
        return given


def scheduled(start: float, shape: str, progress: float) -> float:
    """The value at `progress` (0 to 1) of a setting that goes from `start` to zero, or stays."""
    progress = min(progress, 1.0)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": math.cos(progress * math.pi / 2) ** 2,
    }
    return start * factors[shape]
