"""The params of AlphaZero and MuZero, with their defaults."""

from typing import Annotated

from pydantic import Field

from rollyard.config.fields import (
    Count,
    NotNegative,
    Positive,
    Schedule,
    Share,
    Switch,
    Whole,
    Width,
)
from rollyard.config.params import EnvCount, RolloutParams

_MOST_SIMULATIONS = 10_000
BufferSize = Annotated[Count, Field(le=10**8)]


class SearchParams(RolloutParams):
    num_envs: EnvCount = 128
    rollout_steps: Count = 4
    simulations: Annotated[Count, Field(ge=2, le=_MOST_SIMULATIONS)] = 16
    play_simulations: Annotated[Whole, Field(ge=0, le=_MOST_SIMULATIONS)] = 64
    considered_actions: Annotated[Count, Field(ge=2, le=1024)] = 16
    epsilon: Share = 0.05
    gamma: Share = 0.99
    td_lambda: Share = 0.7
    buffer_size: BufferSize = 50_000
    minibatch_size: Annotated[Count, Field(le=2**20)] = 256
    updates_per_step: Annotated[Positive, Field(le=100)] = 0.02
    lr: Positive = 2e-3
    lr_schedule: Schedule = "linear"
    value_coef: NotNegative = 4.0
    max_grad_norm: Positive = 5.0


class AlphaZeroParams(SearchParams):
    play_with_env: Switch = False


class MuZeroParams(SearchParams):
    num_envs: EnvCount = 32
    td_lambda: Share = 0.95
    buffer_size: BufferSize = 20_000
    play_simulations: Annotated[Whole, Field(ge=0, le=_MOST_SIMULATIONS)] = 32
    updates_per_step: Annotated[Positive, Field(le=100)] = 0.04
    minibatch_size: Annotated[Count, Field(le=2**20)] = 128
    unroll_steps: Annotated[Count, Field(le=50)] = 4
    latent_size: Annotated[Width, Field(ge=2)] = 64
    consistency_coef: NotNegative = 1.0
