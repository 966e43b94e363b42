"""All of an experiment's rewards together."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollyard.config.rewards import Reward
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, RunError
from rollyard.data.texts import Example
from rollyard.seeds import Episodes, global_generators_seeded
from rollyard.tasks.language import checkable
from rollyard.tasks.language.reward_function import Answer, Remarks, RewardFunction
from rollyard.tasks.language.reward_models import Classifier, Judge, ModelReward, RewardModel

_MODELS: dict[str, type[ModelReward]] = {
    "model": RewardModel,
    "classifier": Classifier,
    "judge": Judge,
}


class Rewarded(NamedTuple):
    """NaN is where a reward does not apply, and in `total` where none does."""

    total: np.ndarray
    parts: dict[str, np.ndarray]  # by name, before their weights
    remarks: Remarks

    @property
    def means(self) -> dict[str, float]:
        parts = {name: part[~np.isnan(part)] for name, part in self.parts.items()}
        means = {name: float(part.mean()) for name, part in parts.items() if len(part)}
        return {f"reward/{name}": mean for name, mean in (self.remarks.metrics | means).items()}


class Rewards:
    """`examples` are all that may come, so that a function gets the same columns in each batch.

    It adds to `notices` where a text has to be cut.
    """

    def __init__(
        self,
        experiment: Experiment,
        examples: Sequence[Example],
        device: torch.device,
        notices: dict[str, str],
    ) -> None:
        self._notices = notices
        self._experiment, self._factors = experiment, [each.weight for each in experiment.reward]
        self._parts: dict[str, Callable[[Sequence[Answer], Remarks], list[float]]] = {}
        columns = list({name: None for example in examples for name in example.columns})
        for index, reward in enumerate(experiment.reward, 1):
            name = reward.title
            while name in self._parts:
                name += f"_{index}"
            if reward.function is not None:
                self._parts[name] = RewardFunction(reward.function, columns)
            elif reward.kind in _MODELS:
                self._parts[name] = _MODELS[reward.kind](
                    reward, experiment.trust_remote_code, device
                )
            else:
                self._parts[name] = _Check(reward, examples)

    @property
    def weights(self) -> int:
        """Of all the models among them."""
        return sum(part.weights for part in self._parts.values() if isinstance(part, ModelReward))

    def __call__(self, answers: Sequence[Answer], purpose: Episodes, steps: int = 0) -> Rewarded:
        """`steps` are those of training so far."""
        batch_size = dict(self._experiment.params)["batch_size"]
        updates = -(-self._experiment.steps // batch_size)
        remarks = Remarks(steps // batch_size, updates, notices=self._notices)
        with global_generators_seeded(self._experiment.seed + steps, purpose):
            parts = {name: np.array(part(answers, remarks)) for name, part in self._parts.items()}
        for (name, values), reward in zip(parts.items(), self._experiment.reward, strict=True):
            if reward.must_finish:
                values[[not answer.is_finished for answer in answers]] = 0.0
            is_model = isinstance(self._parts[name], ModelReward)
            if is_model and not (is_finite := np.isfinite(values)).all():
                raise RunError(f"reward: {name} gave no number for {answers[is_finite.argmin()]}.")
        weighted = np.array(list(parts.values())) * np.array(self._factors)[:, None]
        counted = weighted[np.array(self._factors) != 0]
        total = np.where(np.isnan(counted).all(0), np.nan, np.nansum(counted, 0))
        return Rewarded(total, parts, remarks)


class _Check:
    def __init__(self, reward: Reward, examples: Sequence[Example]) -> None:
        self._reward = reward
        for example in examples if reward.check in ("exact_answer", "number") else ():
            answer = example.columns.get(reward.column)
            if answer is None or not str(answer).strip():
                raise InputError(
                    f"{example.place}: the reward {reward.check} needs a column {reward.column}. "
                    "Add it, or name another as the reward's `column`."
                )
            if reward.check == "number" and checkable.number_in_answer(answer) is None:
                raise InputError(
                    f"{example.place}: {reward.column} must be or end in a number, with a point "
                    f"for decimals, and is {answer!r:.80}."
                )

    def __call__(self, answers: Sequence[Answer], remarks: Remarks) -> list[float]:
        return [float(self._passes(each.text, each.example)) for each in answers]

    def _passes(self, text: str, example: Example) -> bool:
        reward = self._reward
        if reward.regex is not None:
            return bool(re.search(reward.regex, text))
        if reward.check == "json":
            return checkable.is_json(text)
        if reward.check == "number":
            return checkable.is_number(text, example.columns[reward.column], reward.tolerance)
        return checkable.is_exact_answer(text, example.columns[reward.column])
