"""The `params` of each algorithm. docs/settings.md and docs/algorithms.md explain them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollyard.experiment.fields import (
    AnyCase,
    ConflictError,
    Count,
    Keywords,
    NotNegative,
    Positive,
    Schedule,
    Section,
    Share,
    Switch,
)

MAX_BATCH = 2**24

EnvCount = Annotated[Count, Field(le=65_536)]
Epochs = Annotated[Count, Field(le=1000)]
DrawnRows = Annotated[Count, Field(le=2**20)]
BufferSize = Annotated[Count, Field(le=10**8)]
StockSchedule = Annotated[Literal["constant", "linear"], AnyCase]


class Params(Section):
    num_envs: EnvCount = 16


class RolloutParams(Params):
    """Of an algorithm that learns after every `rollout_steps` steps of each env."""

    rollout_steps: Count = 128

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
        if self.batch_size == 1 and getattr(self, "normalize_advantages", False):
            raise ConflictError(
                keys, "a batch of one step has no advantages to normalise. Raise one of them."
            )
        return self


# On Rollyard's own on-policy path.


class GradientParams(RolloutParams):
    sequence_steps: Count = 32
    lr: Positive = 1e-3
    lr_schedule: Schedule = "linear"
    gamma: Share = 0.99
    entropy_coef: NotNegative = 0.0
    entropy_schedule: Schedule = "constant"
    max_grad_norm: Positive | None = 0.5
    normalize_observations: Switch = True
    normalize_rewards: Switch = True
    clip_rewards: Positive | None = None
    normalize_advantages: Switch = True
    engine: Annotated[Literal["auto", "torch", "compiled"], AnyCase] = "auto"

    def as_ppo(self) -> "PPOParams":
        """What an algorithm has no setting for comes to one step on the whole batch."""
        absent = {"epochs": 1, "minibatch_size": self.batch_size, "value_coef": 0.0}
        return PPOParams.model_validate(absent | self.model_dump())


class ReinforceParams(GradientParams):
    num_envs: Annotated[EnvCount, Field(ge=2)] = 16
    rollout_steps: Count = 256
    lr: Positive = 3e-3


class A2CParams(GradientParams):
    rollout_steps: Count = 16
    gae_lambda: Share = 0.95
    value_coef: NotNegative = 0.5
    level_critic: Switch = True


class PPOParams(A2CParams):
    rollout_steps: Count = 128
    minibatch_size: Count = 256
    epochs: Epochs = 10
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    target_kl: Positive | None = None


# RLlib's.


class StockParams(Params):
    lr: Positive = 1e-3
    lr_schedule: StockSchedule = "linear"
    max_grad_norm: Positive | None = 10.0
    normalize_observations: Switch = True
    rllib: Keywords = {}


class RewardedParams(StockParams):
    gamma: Share = 0.99
    normalize_rewards: Switch = True


class ImpalaParams(RewardedParams, RolloutParams):
    rollout_steps: Count = 16
    max_grad_norm: Positive | None = 0.5
    entropy_coef: NotNegative = 0.0
    value_coef: NotNegative = 0.5


class AppoParams(ImpalaParams):
    epochs: Epochs = 2
    clip: Positive = 0.2


class RllibPPOParams(AppoParams):
    rollout_steps: Count = 128
    minibatch_size: Count = 256
    epochs: Epochs = 10
    gae_lambda: Share = 0.95


class ReplayParams(RewardedParams, RolloutParams):
    num_envs: EnvCount = 8
    rollout_steps: Count = 16
    minibatch_size: DrawnRows = 256
    updates_per_step: Annotated[Positive, Field(le=100)] = 0.125
    buffer_size: BufferSize = 100_000
    learning_starts: Count = 1000
    n_step: Annotated[Count, Field(le=100)] = 3
    prioritized: Switch = False


class DQNParams(ReplayParams):
    target_update_steps: Count = 500
    epsilon: Share = 0.05
    exploration_share: Annotated[Share, Field(gt=0)] = 0.2
    double_q: Switch = True
    dueling: Switch = True
    atoms: Annotated[Count, Field(le=1001)] = 1
    value_limit: Positive = 10.0


class SACParams(ReplayParams):
    updates_per_step: Annotated[Positive, Field(le=100)] = 0.25
    tau: Annotated[Share, Field(gt=0)] = 0.02
    initial_alpha: Positive = 0.01


class DreamerParams(RewardedParams):
    num_envs: EnvCount = 4
    lr_schedule: StockSchedule = "constant"
    gamma: Share = 0.997
    max_grad_norm: Positive | None = 100.0
    model_size: Literal["mini", "XXS", "XS", "S", "M", "L", "XL"] = "XXS"
    training_ratio: Annotated[Count, Field(le=10_000)] = 64
    sequences: Annotated[Count, Field(le=4096)] = 16
    sequence_steps: Annotated[Count, Field(ge=2, le=4096)] = 16
    horizon: Annotated[Count, Field(le=1000)] = 15
    entropy_coef: NotNegative = 3e-4
    buffer_size: BufferSize = 100_000


class BCParams(StockParams):
    minibatch_size: DrawnRows = 256


class MarwilParams(RewardedParams, BCParams):
    beta: Share = 1.0


class CQLParams(RewardedParams, BCParams):
    tau: Annotated[Share, Field(gt=0)] = 0.02
    conservatism: NotNegative = 0.1


class IQLParams(RewardedParams, BCParams):
    tau: Annotated[Share, Field(gt=0)] = 0.02
    beta: Positive = 30.0
    expectile: Annotated[Share, Field(gt=0, lt=1)] = 0.8


# With a table for a policy.


class TabularParams(Params):
    lr: Annotated[Share, Field(gt=0)] = 0.3
    lr_schedule: Schedule = "linear"
    gamma: Share = 0.99
    epsilon: Share = 0.05
    exploration_share: Annotated[Share, Field(gt=0)] = 0.5


class PlanningParams(Params):
    gamma: Annotated[Share, Field(lt=1)] = 0.99
    tolerance: Positive = 1e-9
