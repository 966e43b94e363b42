"""The params of each algorithm for a language model. docs/language-models.md explains them."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollyard.config.fields import (
    AnyCase,
    ConflictError,
    Count,
    NotNegative,
    Positive,
    Share,
    Switch,
    Whole,
)
from rollyard.config.params import Dependencies, Epochs, ModelParams

GroupSize = Annotated[Count, Field(ge=2, le=1024)]
BatchSize = Annotated[Count, Field(le=65_536)]


class OfflineParams(ModelParams):
    """Those of an algorithm that learns from the dataset's own completions."""

    epochs: Annotated[Positive, Field(le=1000)] | None = None  # a budget in place of `steps`


class SFTParams(OfflineParams):
    loss_on: Annotated[Literal["assistant", "last", "completion", "all"], AnyCase] = "assistant"


class RewardModelParams(OfflineParams):
    group_size: GroupSize = 4  # only where the reward makes the pairs
    center_coef: NotNegative = 0.01


class DPOParams(OfflineParams):
    group_size: GroupSize = 4
    beta: Positive = 0.1


class ILQLParams(OfflineParams):
    beta: NotNegative = 4.0
    expectile: Annotated[Share, Field(ge=0.5, lt=1)] = 0.7
    gamma: Share = 0.99
    tau: Annotated[Share, Field(gt=0)] = 0.1
    cql_coef: NotNegative = 0.01
    head_lr: Positive = 1e-3


class OnlineParams(ModelParams):
    """Those of an algorithm that learns from its own completions."""

    dependencies: ClassVar[Dependencies] = (
        *ModelParams.dependencies,
        ("params.kl_horizon", "params.kl_target", None),
    )

    batch_size: BatchSize = 32
    epochs: Epochs = 1
    clip: Annotated[Positive, Field(le=1)] = 0.2
    kl_coef: NotNegative = 0.04
    kl_target: Positive | None = None
    kl_horizon: Count = 500
    mask_unfinished: Switch = False

    @model_validator(mode="after")
    def _has_a_kl_coef_to_adapt(self) -> Self:
        if self.kl_target is not None and not self.kl_coef:
            raise ConflictError(
                ["params.kl_target", "params.kl_coef"],
                "the coefficient adapts by factors, so it must start above 0.",
            )
        return self


class ModelPPOParams(OnlineParams):
    epochs: Epochs = 2
    minibatch_size: BatchSize = 16
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    value_coef: NotNegative = 0.1
    head_lr: Positive = 1e-3


class RLOOParams(OnlineParams):
    group_size: GroupSize = 8
    resamples: Annotated[Whole, Field(ge=0, le=100)] = 0

    @model_validator(mode="after")
    def _batch_has_whole_groups(self) -> Self:
        if self.batch_size % self.group_size:
            raise ConflictError(
                ["params.batch_size", "params.group_size"],
                f"a batch of {self.batch_size} completions is no whole number of groups of "
                f"{self.group_size}. Make the first a multiple of the second.",
            )
        return self


class GRPOParams(RLOOParams):
    loss: Annotated[Literal["grpo", "dapo", "dr_grpo"], AnyCase] = "dapo"
    clip_high: Positive | None = None

    @property
    def upper_clip(self) -> float:
        return self.clip_high or (0.28 if self.loss == "dapo" else self.clip)
