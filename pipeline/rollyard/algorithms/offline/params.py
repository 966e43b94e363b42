"""The params of the offline algorithms, with their defaults."""

from typing import Annotated

from pydantic import Field

from rollyard.config.fields import Count, NotNegative, Positive, Schedule, Share, Switch
from rollyard.config.params import Engine, EnvParams


class BCParams(EnvParams):
    minibatch_size: Annotated[Count, Field(le=2**20)] = 256
    lr: Positive = 2e-3
    lr_schedule: Schedule = "linear"
    weight_decay: NotNegative = 0.3
    max_grad_norm: Positive | None = 10.0
    normalize_observations: Switch = True
    squash_actions: Switch = False
    engine: Engine = "auto"


class CriticParams(BCParams):
    """Of the algorithms that imitate an action in proportion to exp(beta * its advantage)."""

    gamma: Share = 0.99
    normalize_rewards: Switch = True
    beta: NotNegative = 3.0
    normalize_advantages: Switch = True


class MarwilParams(CriticParams):
    pass


class QParams(CriticParams):
    beta: NotNegative = 10.0
    tau: Annotated[Share, Field(gt=0)] = 0.02


class IQLParams(QParams):
    expectile: Annotated[Share, Field(gt=0, lt=1)] = 0.95


class CQLParams(QParams):
    conservatism: NotNegative = 0.005
