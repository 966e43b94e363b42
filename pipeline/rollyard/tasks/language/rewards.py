"""All of an experiment's rewards together."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from rollyard.config.rewards import Reward
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, RunError
from rollyard.data.language.layouts import Example
from rollyard.nn.language.model import uses_bfloat16
from rollyard.seeds import Episodes, global_generators_seeded
from rollyard.tasks.language import checkable
from rollyard.tasks.language.reward_function import Answer, Remarks, RewardFunction, value_at
from rollyard.tasks.language.reward_models import Classifier, Judge, ModelReward, RewardModel
from rollyard.tasks.language.spec import params_of

_MODELS: dict[str, type[ModelReward]] = {
    "model": RewardModel,
    "classifier": Classifier,
    "judge": Judge,
}
# Where the right answer is if a row has no `answer`: verl's column, a usual one, and OpenRLHF's.
_OTHER_ANSWERS = "reward_model", "ground_truth", "label"
_OF_THE_ENV = "env"
_ENV_REWARD = Reward(function=_OF_THE_ENV)
_MARGIN = 0.1  # of the range of the rewards, by which a cut completion lies below the worst


@dataclass(frozen=True)
class Rewarded:
    """NaN is where a reward does not apply, and in `total` where none does.

    Attributes:
        given: what each reward gave, by name, whether a completion was cut or not.
        is_broken_off: where an episode ended for a reason that is no part of the env's task.
        others: the same as `given` for another model's completions, to which these are compared.
    """

    settings: dict[str, Reward]
    given: dict[str, np.ndarray]
    is_cut: np.ndarray
    is_broken_off: np.ndarray
    remarks: Remarks
    others: dict[str, np.ndarray] = field(default_factory=dict)

    @functools.cached_property
    def parts(self) -> dict[str, np.ndarray]:
        """By name, before their weights."""
        return {name: self._part(name, reward) for name, reward in self.settings.items()}

    @functools.cached_property
    def total(self) -> np.ndarray:
        factors = np.array([reward.weight for reward in self.settings.values()])
        counted = (np.array(list(self.parts.values())) * factors[:, None])[factors != 0]
        return np.where(np.isnan(counted).all(0), np.nan, np.nansum(counted, 0))

    @property
    def ranked(self) -> np.ndarray:
        """What is learned from. With `must_finish`, each cut completion is below all others."""
        total, is_cut = self.total, self.is_cut
        finished = total[~is_cut & ~np.isnan(total)]
        if not (len(finished) and any(r.must_finish and r.weight for r in self.settings.values())):
            return total
        return np.where(is_cut, np.fmin(total, _just_below(finished)), total)

    @property
    def means(self) -> dict[str, float]:
        parts = {name: part[~np.isnan(part)] for name, part in self.parts.items()}
        means = {name: float(part.mean()) for name, part in parts.items() if len(part)}
        return {f"reward/{name}": mean for name, mean in (self.remarks.metrics | means).items()}

    @staticmethod
    def together(parts: Sequence["Rewarded"]) -> "Rewarded":
        """Several batches as one. The remarks are the first one's."""
        given = {name: np.concatenate([p.given[name] for p in parts]) for name in parts[0].given}
        is_cut, is_broken_off = np.concatenate([(p.is_cut, p.is_broken_off) for p in parts], 1)
        return replace(parts[0], given=given, is_cut=is_cut, is_broken_off=is_broken_off)

    def beside(self, other: "Rewarded") -> "Rewarded":
        """So that a cut completion counts the same for both models."""
        return replace(self, others=other.given)

    def _part(self, name: str, reward: Reward) -> np.ndarray:
        """A cut completion gets 0, or where that would be a gain, less than any has got."""
        values = self.given[name]
        if reward is _ENV_REWARD:
            # Where steps cost something, hanging the env or filling the context must not pay.
            worst = np.nanmin([*values, *self.others.get(name, ())])
            return np.where(self.is_broken_off & (worst < 0), worst, values)
        if not reward.fails_if_cut:
            return values
        sign = -1 if reward.weight < 0 else 1
        known = sign * np.concatenate([values, self.others.get(name, values)])
        known = known[~np.isnan(known)]
        is_zero_a_gain = reward.must_finish and (known < 0).any()
        return np.where(self.is_cut, sign * _just_below(known) if is_zero_a_gain else 0.0, values)


class Rewards:
    """`columns` are all that may come, so that a function gets the same ones in each batch.

    It adds to `notices` where a text has to be cut.
    """

    def __init__(
        self,
        experiment: Experiment,
        columns: Sequence[str],
        device: torch.device,
        notices: dict[str, str],
    ) -> None:
        self._experiment, self._notices, self._columns = experiment, notices, columns
        self._settings: dict[str, Reward] = {}
        self._parts: dict[str, Callable[[Sequence[Answer], Remarks], list[float]]] = {}
        is_mixed = uses_bfloat16(params_of(experiment).mixed_precision, device)
        for index, reward in enumerate(experiment.reward, 1):
            name = reward.title
            while name in self._parts or (experiment.env and name == _OF_THE_ENV):
                name += f"_{index}"
            self._settings[name] = reward
            if reward.function is not None:
                self._parts[name] = RewardFunction(reward.function, columns)
            elif reward.kind in _MODELS:
                kind = _MODELS[reward.kind]
                self._parts[name] = kind(reward, experiment.trust_remote_code, device, is_mixed)
            else:
                self._parts[name] = _Check(reward, columns)

    @property
    def weights(self) -> int:
        """Of all the models among them."""
        return sum(part.weights for part in self._parts.values() if isinstance(part, ModelReward))

    @property
    def columns_read(self) -> set[str]:
        readers = (p for p in self._parts.values() if isinstance(p, RewardFunction | _Check))
        return {name for reader in readers for name in reader.columns_read}

    def require_answers(self, examples: Iterable[Example]) -> None:
        """That each has what the checks compare a completion with."""
        checks = [p for p in self._parts.values() if isinstance(p, _Check) and p.columns_read]
        for example in examples if checks else ():
            for check in checks:
                check.answer_of(example)

    def __call__(self, answers: Sequence[Answer], purpose: Episodes, steps: int = 0) -> Rewarded:
        """`steps` are those of training so far."""
        batch_size = params_of(self._experiment).batch_size
        updates = -(-self._experiment.steps // batch_size)
        remarks = Remarks(steps // batch_size, updates, notices=self._notices)
        with global_generators_seeded(self._experiment.seed + steps, purpose):
            given = {name: np.array(part(answers, remarks)) for name, part in self._parts.items()}
        for name, values in given.items():
            is_model = isinstance(self._parts[name], ModelReward)
            if is_model and not (is_finite := np.isfinite(values)).all():
                raise RunError(f"reward: {name} gave no number for {answers[is_finite.argmin()]}.")
        is_cut = np.array([not answer.is_finished for answer in answers])
        returns = [answer.episode and answer.episode.env_return for answer in answers]
        settings = self._settings
        if any(each is not None for each in returns):
            settings = {_OF_THE_ENV: _ENV_REWARD} | settings
            given = {_OF_THE_ENV: np.array(returns, float)} | given
        elif not given:
            raise InputError(
                "reward: the env gives none. Add a method get_reward() to it, or a `reward`."
            )
        is_broken_off = np.array([bool(a.episode and a.episode.is_broken_off) for a in answers])
        return Rewarded(settings, given, is_cut, is_broken_off, remarks)


class _Check:
    def __init__(self, reward: Reward, columns: Sequence[str]) -> None:
        self._reward, self._column = reward, reward.column
        if self._column == "answer" and "answer" not in columns:
            self._column = next((name for name in _OTHER_ANSWERS if name in columns), "answer")
        has_answer = reward.check in ("exact_answer", "number")
        self.columns_read = {self._column, self._column.partition(".")[0]} if has_answer else set()

    def __call__(self, answers: Sequence[Answer], remarks: Remarks) -> list[float]:
        return [float(self._passes(each.text, each.example)) for each in answers]

    def answer_of(self, example: Example) -> Any:
        column, check = self._column, self._reward.check
        answer = value_at(example.columns, column)
        if isinstance(answer, dict) and "ground_truth" in answer:
            column, answer = f"{column}.ground_truth", answer["ground_truth"]
        if answer is None or not str(answer).strip():
            raise InputError(
                f"{example.place}: the reward {check} needs a column {column}. Add it, or name "
                "another as the reward's `column`."
            )
        if isinstance(answer, dict):
            names = ", ".join(f"{column}.{key}" for key in answer)
            raise InputError(
                f"{example.place}: {column} holds several values. Set the reward's `column` to one "
                f"of {names:.200}."
            )
        if check == "number" and checkable.value_of_answer(answer) is None:
            raise InputError(
                f"{example.place}: {column} must be or end in a number, with a point for decimals, "
                f"and is {answer!r:.80}."
            )
        return answer

    def _passes(self, text: str, example: Example) -> bool:
        reward = self._reward
        if reward.regex is not None:
            return bool(re.search(reward.regex, text))
        if reward.check == "json":
            return checkable.is_json(text)
        if reward.check == "number":
            return checkable.is_number(text, self.answer_of(example), reward.tolerance)
        return checkable.is_exact_answer(text, self.answer_of(example))


def _just_below(values: np.ndarray) -> float:
    return float(values.min() - _MARGIN * (np.ptp(values) or 1.0))
