"""A trial's learners and env runners behind one interface. This one is in the trial's process."""

from typing import Any

from rollyard.algorithms.language.learner import ModelLearner, Recipe
from rollyard.config.schema import Experiment
from rollyard.seeds import Draws, generator
from rollyard.tasks.language.models import device_of_trial, starting_model, tuning_of
from rollyard.tasks.language.spec import ModelCall


class ModelLearners:
    """Calls the methods of one or several `ModelLearner`s."""

    def __init__(self, experiment: Experiment) -> None:
        self._learner = ModelLearner(recipe_of(experiment), device_of_trial(experiment))

    def share(self, method: str, items: list[Any], *arguments: Any) -> list[Any]:
        """Each gets a share of the items. Returns the answer for each item."""
        answers: list[Any] = getattr(self._learner, method)(items, *arguments)
        return answers

    def tell(self, method: str, *arguments: Any) -> Any:
        """All get the same. Returns the first one's answer."""
        return getattr(self._learner, method)(*arguments)

    def close(self) -> None:
        vars(self).clear()

    def policy(self, weights: dict[str, Any] | None = None) -> ModelCall:
        """By default the model as it is now."""
        return lambda function, items, *more: self.share(
            "on_policy", items, function, weights, *more
        )

    def start(self) -> ModelCall:
        return lambda function, items, *more: self.share("on_start", items, function, *more)


def recipe_of(experiment: Experiment) -> Recipe:
    return Recipe(
        experiment.algorithm,
        starting_model(experiment),
        tuning_of(experiment),
        experiment.params,
        int(generator(experiment.seed, Draws.WEIGHTS).integers(2**63)),
    )
