"""The params of PPO, A2C, REINFORCE and TRPO, with their defaults."""

from typing import Annotated, Literal

from pydantic import Field

from rollyard.config.fields import AnyCase, Count, NotNegative, Positive, Schedule, Share, Switch
from rollyard.config.params import EnvCount, Epochs, SamplingParams


class GradientParams(SamplingParams):
    dependencies = (
        *SamplingParams.dependencies,
        ("params.entropy_schedule", "params.entropy_coef", 0),
        ("params.sequence_steps", "policy.memory", "none"),
    )

    sequence_steps: Count = 32
    lr: Positive = 1e-3
    lr_schedule: Schedule = "linear"
    entropy_coef: NotNegative = 0.0
    entropy_schedule: Schedule = "constant"
    max_grad_norm: Positive | None = 0.5
    normalize_advantages: Switch = True
    overlap_sampling: Switch = False
    mixed_precision: Switch = False

    @property
    def conjugate_gradient(self) -> tuple[int, float] | None:
        """The iterations and the damping, if the policy follows the natural gradient."""
        return None

    def as_ppo(self) -> "PPOParams":
        """A2C and REINFORCE are PPO with one gradient step on the whole batch."""
        absent = {"epochs": 1, "minibatch_size": self.batch_size, "value_coef": 0.0}
        shared = self.model_dump(include=set(PPOParams.model_fields))
        return PPOParams.model_validate(absent | shared)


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
    splits_batch = True

    rollout_steps: Count = 128
    minibatch_size: Count = 256
    epochs: Epochs = 10
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    target_kl: Positive | None = None


class TRPOParams(GradientParams):
    """The learning rate, epochs, minibatches and `max_grad_norm` are the critic's alone."""

    splits_batch = True

    minibatch_size: Count = 256
    epochs: Epochs = 10
    gae_lambda: Share = 0.95
    level_critic: Switch = True
    target_kl: Positive = 0.01
    cg_iterations: Annotated[Count, Field(le=1000)] = 15
    cg_damping: Positive = 0.1
    engine: Annotated[Literal["auto", "torch"], AnyCase] = "auto"

    @property
    def conjugate_gradient(self) -> tuple[int, float]:
        return self.cg_iterations, self.cg_damping
