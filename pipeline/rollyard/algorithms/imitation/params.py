"""The params of GAIL and AIRL: those of PPO, and the discriminator's."""

from typing import Annotated

from pydantic import Field

from rollyard.algorithms.on_policy.params import PPOParams
from rollyard.config.fields import Count, NotNegative, Positive, Share, Switch, Width
from rollyard.config.params import Epochs


class GAILParams(PPOParams):
    rollout_steps: Count = 64
    epochs: Epochs = 5
    lr: Positive = 2e-3
    gamma: Share = 0.97
    gae_lambda: Share = 0.85
    entropy_coef: NotNegative = 0.02
    discriminator_hidden: Annotated[list[Width], Field(max_length=16)] = [64, 64]
    discriminator_lr: Positive = 1e-3
    discriminator_updates: Annotated[Count, Field(le=10_000)] = 4
    gradient_penalty: NotNegative = 0.05


class AIRLParams(GAILParams):
    reward_sees_actions: Switch = False
