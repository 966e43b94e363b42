"""Every setting, with its type, range and default. docs/settings.md explains them."""

import math
import numbers
import re
from collections.abc import Container
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rollyard.experiment.secrets import secrets_in

MAX_BATCH = 2**24
MAX_TRIALS, MAX_SEEDS = 10_000, 1000
COMPILED_ENGINE_LIMIT = (
    "the compiled engine trains plain MLPs on a CPU: no images, memory, custom network or second "
    "learner. Set the engine to auto."
)
SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")


def unquoted(value: Any) -> Any:
    return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def _whole(value: Any) -> Any:
    value = unquoted(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return int(value) if is_number and value % 1 == 0 else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _or_none(value: Any) -> Any:
    return "none" if value is None or value is False else value


def _switch(value: Any) -> Any:
    return (
        (SWITCH_WORDS | {"true": True, "false": False}).get(value.lower(), value)
        if isinstance(value, str)
        else value
    )


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1, le=10**15)]
Width = Annotated[Count, Field(le=8192)]
# Channels, kernel size and stride.
Convolution = Annotated[list[Width], Field(min_length=3, max_length=3)]
Number = Annotated[float, BeforeValidator(unquoted)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Switch = Annotated[bool, BeforeValidator(_switch)]
Text = Annotated[str, Field(min_length=1)]
AnyCase = BeforeValidator(_lower)
# A list whose lines are all commented out reads as null.
_OrEmpty = BeforeValidator(lambda value: [] if value is None else value)
Schedule = Annotated[Literal["constant", "linear", "cosine"], AnyCase]


# "Name", or {"Name": its keyword arguments}.
Wrapper = str | dict[str, dict[str, Any] | None]


def wrapper_parts(wrapper: Wrapper) -> tuple[str, dict[str, Any]]:
    """Its reference and its keywords. A bare name is one of Gymnasium's own."""
    ((name, settings),) = ({wrapper: None} if isinstance(wrapper, str) else wrapper).items()
    if ":" not in name and not name.endswith(".py"):
        module, _, member = name.rpartition(".")
        name = f"{module or 'gymnasium.wrappers'}:{member}"
    return name, settings or {}


def _wrapper(value: Any) -> Any:
    entries = list(value.items()) if isinstance(value, dict) else [(value, None)]
    name, settings = entries[0] if len(entries) == 1 else (None, None)
    if not (name and isinstance(name, str) and isinstance(settings, dict | None)):
        raise ValueError(
            "expected a wrapper's name, or one name with its arguments indented under it, as in "
            "`- ClipReward: {max_reward: 1}`"
        )
    return value


def dotted(values: dict[Any, Any], sections: Container[Any]) -> dict[Any, Any]:
    """`{params: {lr: 1}}` as `{params.lr: 1}`, for each of `sections`."""
    flat = {}
    for key, value in values.items():
        if key in sections and isinstance(value, dict):
            flat.update({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key] = value
    return flat


def _changes(value: Any) -> Any:
    """The command line gives them nested."""
    return dotted(value, ("params", "env_config")) if isinstance(value, dict) else value


class ConflictError(ValueError):
    """Settings that are each valid and cannot hold together."""

    def __init__(self, keys: list[str], message: str) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class PPOParams(Section):
    num_envs: Annotated[Count, Field(le=65_536)] = 16
    rollout_steps: Count = 128
    minibatch_size: Count = 256
    sequence_steps: Count = 32
    epochs: Annotated[Count, Field(le=1000)] = 10
    lr: Positive = 1e-3
    lr_schedule: Schedule = "linear"
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    entropy_coef: NotNegative = 0.0
    entropy_schedule: Schedule = "constant"
    value_coef: NotNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None
    normalize_observations: Switch = True
    normalize_rewards: Switch = True
    clip_rewards: Positive | None = None
    normalize_advantages: Switch = True
    level_critic: Switch = True
    engine: Annotated[Literal["auto", "torch", "compiled"], AnyCase] = "auto"

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps

    @model_validator(mode="after")
    def _batch_is_usable(self) -> Self:
        keys = ["params.num_envs", "params.rollout_steps"]
        if self.batch_size > MAX_BATCH:
            raise ConflictError(
                keys,
                f"a batch of {self.batch_size:,} steps is past the limit of {MAX_BATCH:,}. "
                "Lower one of them.",
            )
        if self.batch_size == 1 and self.normalize_advantages:
            raise ConflictError(
                keys, "a batch of one step has no advantages to normalise. Raise one of them."
            )
        return self


class PolicySettings(Section):
    hidden: Annotated[list[Width], Field(max_length=16)] = [64, 64]
    activation: Annotated[Literal["tanh", "relu"], AnyCase] = "tanh"
    log_std_init: Annotated[Number, Field(ge=-10, le=5)] = 0.0
    frames: Annotated[Count, Field(le=64)] = 1
    memory: Annotated[Literal["none", "lstm", "gru"], AnyCase, BeforeValidator(_or_none)] = "none"
    memory_size: Width = 64
    convolutions: Annotated[list[Convolution], Field(max_length=16)] | None = None
    custom: Text | None = None
    custom_config: dict[str, Any] = {}

    @property
    def needs_torch(self) -> bool:
        return self.memory != "none" or self.custom is not None


class EvaluationSettings(Section):
    episodes: Annotated[Count, Field(ge=2, le=1_000_000)] = 100
    periodic_episodes: Annotated[Count, Field(le=10_000)] = 10
    every: Count | None = None
    max_steps: Count | None = None
    baseline: Text | None = None
    env_config: dict[str, Any] | None = None


class Resources(Section):
    env_runners: Annotated[Whole, Field(ge=0)] = 0
    env_processes: Annotated[Count, Field(le=1024)] | None = None
    learners: Annotated[Whole, Field(ge=0, le=1024)] = 0
    gpus: Share = 0.0
    cpus: Count = 1
    restarts: Annotated[Whole, Field(ge=0, le=10_000)] = 3
    step_timeout: Annotated[Number, Field(ge=1, le=10**8)] | None = None


class RuntimeEnv(Section):
    pip: list[Text] = []
    env_vars: dict[Text, str] = {}


class Search(Section):
    method: Annotated[Literal["optuna", "random", "grid", "pbt", "pb2"], AnyCase] = "optuna"
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    minutes: Positive | None = None
    parallel: Count | None = None
    prune: Switch = True
    finalists: Annotated[Count, Field(le=100)] = 3
    finalist_seeds: Annotated[Whole, Field(ge=0, le=MAX_SEEDS)] = 5
    confirm_seeds: Annotated[Whole, Field(ge=0, le=MAX_SEEDS)] = 10
    space: dict[str, dict[str, list[Any]]] = {}

    @property
    def is_population(self) -> bool:
        return self.method in ("pbt", "pb2")


class Experiment(Section):
    name: Annotated[Text, Field(max_length=200)] | None = None
    env: Text
    env_config: dict[str, Any] = {}
    max_episode_steps: Count | None = None
    wrappers: Annotated[list[Annotated[Wrapper, BeforeValidator(_wrapper)]], _OrEmpty] = []
    action_masks: Switch = True
    info_metrics: Annotated[list[Text], Field(max_length=100), _OrEmpty] = []
    algorithm: Annotated[Literal["ppo"], AnyCase] = "ppo"
    preset: Annotated[Literal["auto", "none"], AnyCase] = "auto"
    steps: Count = 1_000_000
    target_return: Number | None = None
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    params: PPOParams = PPOParams()
    schedule: dict[Count, Annotated[dict[str, Any], BeforeValidator(_changes)]] = {}
    policy: PolicySettings = PolicySettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    resources: Resources = Resources()
    runtime_env: RuntimeEnv = RuntimeEnv()
    storage: Text = "runs"
    tracking_uri: Text | None = None
    search: dict[str, Any] | None = None  # a `Search`, which only a sweep reads

    @property
    def milestone_spacing(self) -> int:
        """Env steps between checkpoints, and between chances to evaluate."""
        return self.evaluation.every or min(math.ceil(self.steps / 10), 1_000_000)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.params.num_envs < self.resources.env_runners:
            raise ConflictError(
                ["params.num_envs", "resources.env_runners"],
                f"{self.params.num_envs} envs cannot be shared among "
                f"{self.resources.env_runners} env runners. Give each runner at least one.",
            )
        if self.params.num_envs < self.resources.learners:
            raise ConflictError(
                ["params.num_envs", "resources.learners"],
                f"{self.params.num_envs} envs cannot be shared among {self.resources.learners} "
                "learners. Give each learner at least one.",
            )
        if self.resources.learners > 1 and 0 < self.resources.gpus < 1:
            raise ConflictError(
                ["resources.gpus", "resources.learners"],
                "each of several learners needs a card of its own. Set gpus to 1 or 0.",
            )
        if self.params.engine == "compiled" and self.resources.learners > 1:
            raise ConflictError(["params.engine", "resources.learners"], COMPILED_ENGINE_LIMIT)
        if self.params.engine == "compiled" and self.resources.gpus:
            raise ConflictError(
                ["params.engine", "resources.gpus"],
                "the compiled engine runs on CPUs only. Set the engine to auto, or gpus to 0.",
            )
        if self.params.engine == "compiled" and self.policy.needs_torch:
            raise ConflictError(
                ["params.engine", "policy.custom" if self.policy.custom else "policy.memory"],
                COMPILED_ENGINE_LIMIT,
            )
        if self.policy.custom_config and not self.policy.custom:
            raise ConflictError(["policy.custom_config"], "this is for a policy.custom; name one.")
        if secrets_in(self.policy.custom_config):
            raise ConflictError(
                ["policy.custom_config"],
                "this is saved with the policy, so it must hold no secret. Pass that through "
                "runtime_env.env_vars.",
            )
        if "://" in self.storage and not self.storage.startswith(("s3://", "gs://")):
            raise ConflictError(["storage"], "this must be a folder, or start with s3:// or gs://.")
        return self
