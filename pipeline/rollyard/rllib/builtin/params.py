"""The params of RLlib's algorithms, with their defaults."""

from typing import Annotated, Literal

from pydantic import Field

from rollyard.config.fields import AnyCase, Count, Keywords, NotNegative, Positive, Share, Switch
from rollyard.config.params import EnvCount, EnvParams, Epochs, RolloutParams

BufferSize = Annotated[Count, Field(le=10**8)]
RllibSchedule = Annotated[Literal["constant", "linear"], AnyCase]


class RllibParams(EnvParams):
    lr: Positive = 1e-3
    lr_schedule: RllibSchedule = "linear"
    max_grad_norm: Positive | None = 10.0
    normalize_observations: Switch = True
    rllib: Keywords = {}

    @property
    def names_code(self) -> bool:
        return bool(self.rllib)


class RewardedParams(RllibParams):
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
    splits_batch = True

    rollout_steps: Count = 128
    minibatch_size: Count = 256
    epochs: Epochs = 10
    gae_lambda: Share = 0.95


class DreamerParams(RewardedParams):
    num_envs: EnvCount = 4
    lr: Positive = 2e-3
    lr_schedule: RllibSchedule = "constant"
    gamma: Share = 0.997
    normalize_rewards: Switch = False  # its heads take rewards of any size
    max_grad_norm: Positive | None = 100.0
    model_size: Literal["micro", "mini", "XXS", "XS", "S", "M", "L", "XL"] = "mini"
    training_ratio: Annotated[Count, Field(le=10_000)] = 32
    sequences: Annotated[Count, Field(le=4096)] = 16
    sequence_steps: Annotated[Count, Field(ge=2, le=4096)] = 16
    horizon: Annotated[Count, Field(le=1000)] = 15
    entropy_coef: NotNegative = 3e-4
    buffer_size: BufferSize = 100_000
