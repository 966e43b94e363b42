"""The params of the tabular algorithms, with their defaults."""

from typing import Annotated

from pydantic import Field

from rollyard.config.fields import Positive, Schedule, Share
from rollyard.config.params import EnvParams


class TabularParams(EnvParams):
    lr: Annotated[Share, Field(gt=0)] = 0.3
    lr_schedule: Schedule = "linear"
    gamma: Share = 0.99
    epsilon: Share = 0.05
    exploration_share: Annotated[Share, Field(gt=0)] = 0.5


class PlanningParams(EnvParams):
    gamma: Annotated[Share, Field(lt=1)] = 0.99
    tolerance: Positive = 1e-9
