"""What the task of a language model needs to know of its algorithm."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from rollyard.config.params import ModelParams
from rollyard.config.schema import Experiment
from rollyard.config.spec import AlgorithmSpec
from rollyard.tasks.language.settings import LANGUAGE, MODEL_SETTINGS

REWARD, ACCURACY, MINUS_LOSS = "reward", "preference accuracy", "minus the loss"

# Calls `function(model, items, *arguments)`, which answers for each item, wherever the model is.
ModelCall = Callable[..., list[Any]]


@dataclass(frozen=True, kw_only=True)
class LanguageAlgorithmSpec(AlgorithmSpec):
    """An algorithm that trains a language model.

    Attributes:
        form: what the rows of its dataset hold.
        is_reward_model: whether the trained model scores text, and generates none.
        averages_over_tokens: whether it prefers by the mean log-ratio, and not by the sum.
        takes_encoder_decoder: whether it also trains such models, and not only causal ones.
    """

    form: Literal["prompts", "demonstrations", "pairs", "rewarded"]
    is_reward_model: bool = False
    averages_over_tokens: bool = False
    takes_encoder_decoder: bool = False
    uses: frozenset[str] = MODEL_SETTINGS | {
        *("dataset", "evaluation.baseline", "resources.learners", "resources.gpus")
    }

    task = LANGUAGE
    return_label: ClassVar[str] = "score"
    largest_lr: ClassVar[float] = 1.0

    @abc.abstractmethod
    def on_learners(
        self, experiment: Experiment, weights: dict[str, Any]
    ) -> AbstractContextManager[tuple[ModelCall, ModelCall]]:
        """The model with these trained weights, and the starting one, on a trial's learners."""


def spec_of(experiment: Experiment) -> LanguageAlgorithmSpec:
    assert isinstance(experiment.spec, LanguageAlgorithmSpec)
    return experiment.spec


def params_of(experiment: Experiment) -> ModelParams:
    assert isinstance(experiment.params, ModelParams)
    return experiment.params


def has_episodes(experiment: Experiment) -> bool:
    """Whether what it samples is episodes with an env or with tools, and not single completions."""
    return bool(experiment.env or (experiment.tools and spec_of(experiment).measure == REWARD))


def budget_in_epochs(experiment: Experiment) -> float | None:
    """An algorithm that samples has `epochs` too, which are passes over one batch."""
    return None if spec_of(experiment).form == "prompts" else dict(experiment.params)["epochs"]
