"""The params of PPO, A2C and REINFORCE, with their defaults."""

from typing import Annotated, Literal

from pydantic import Field

from rollyard.config.fields import AnyCase, Count, NotNegative, Positive, Schedule, Share, Switch
from rollyard.config.params import EnvCount, Epochs, RolloutParams

COMPILED_ENGINE_LIMIT = (
    "the compiled engine trains plain MLPs on a CPU: no images, memory, custom network or second "
    "learner. Set the engine to auto."
)


class GradientParams(RolloutParams):
    dependencies = (
        ("params.entropy_schedule", "params.entropy_coef", 0),
        ("params.sequence_steps", "policy.memory", "none"),
    )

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
    overlap_sampling: Switch = False
    mixed_precision: Switch = False
    engine: Annotated[Literal["auto", "torch", "compiled"], AnyCase] = "auto"

    def as_ppo(self) -> "PPOParams":
        """A2C and REINFORCE are PPO with one gradient step on the whole batch."""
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
    splits_batch = True

    rollout_steps: Count = 128
    minibatch_size: Count = 256
    epochs: Epochs = 10
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    target_kl: Positive | None = None
