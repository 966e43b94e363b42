"""One number for each episode: its return, the sum of an `info` key, or a function of its steps."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollyard.config.goals import LENGTH, RETURN, Objective, label_of, summed_for
from rollyard.core.errors import InputError, RunError, did_you_mean, user_traceback
from rollyard.core.records import MeanAndError
from rollyard.reports.statistics import mean_interval

CUT, RESET = "cut", "reset."
WHOLE_EPISODES = 3  # that are played at random to try an objective


class Played(NamedTuple):
    """One row for each episode. `cut` marks those that the step bound stopped."""

    returns: np.ndarray  # in a game [episodes, agents], with NaN for one that took no part
    lengths: np.ndarray
    cut: np.ndarray


@dataclass(frozen=True)
class Measured:
    """Each of `columns` has an entry for each episode. The episodes take the `seats` in turn."""

    columns: dict[str, np.ndarray]
    objective: Objective
    seats: int = 1  # how many sides of a game are scored

    @property
    def returns(self) -> np.ndarray:
        return self.columns[RETURN]

    @property
    def returns_by_seat(self) -> np.ndarray:
        """[seats, rounds]"""
        return np.ascontiguousarray(self.returns.reshape(-1, self.seats).T)

    @property
    def returns_by_round(self) -> np.ndarray:
        """Independent samples of the score, since each round has every seat once."""
        means: np.ndarray = self.returns_by_seat.mean(axis=0)
        return means

    @property
    def lengths(self) -> np.ndarray:
        return self.columns[LENGTH]

    @property
    def values(self) -> np.ndarray:
        """The objective, with the sign that makes higher better."""
        return self.objective.sign * self.columns[label_of(self.objective.measure)]

    @property
    def means(self) -> dict[str, float]:
        labels = map(label_of, self.objective.measures)
        return {label: float(self.columns[label].mean()) for label in labels}

    def mean_and_error(self, label: str) -> MeanAndError:
        column = self.columns[label]
        error = column.std(ddof=1) / math.sqrt(len(column)) if len(column) > 1 else 0.0
        return MeanAndError(float(column.mean()), float(error))

    @property
    def violation(self) -> float:
        return self.objective.violation(self.means)


def is_clearly_better(played: Measured, other: Measured) -> bool:
    """The constraints come first."""
    if played.violation != other.violation:
        return played.violation < other.violation
    return is_clear(played.values - other.values)


def is_clear(lead: np.ndarray) -> bool:
    """Whether the mean of these differences is significantly above zero (95% interval)."""
    return len(lead) > 1 and mean_interval(lead)[0] > 0


def missing_key(missing: str, seen: Collection[str]) -> InputError:
    return InputError(
        f"objective: in {WHOLE_EPISODES} episodes of random actions, no step had a number under "
        f"{missing}.{did_you_mean(missing, seen)} The env reported "
        f"{', '.join(sorted(seen)) or 'no numbers':.300}. If it has that key only now and then, "
        "let it report 0 in the other steps."
    )


def require_finite(row: Mapping[str, Any], objective: Objective, seed: int) -> None:
    for label in map(label_of, map(summed_for, objective.measures)):
        if not math.isfinite(row[label]):
            raise RunError(
                f"objective: {label} is {row[label]} in the episode with seed {seed}. "
                "Policies can be ranked only by finite numbers."
            )


def call_measure(reference: str, function: Callable[..., Any], steps: Any) -> float:
    """`steps` are the columns of one episode."""
    import pandas as pd  # slow to import, and most objectives do without it

    try:
        value = function(pd.DataFrame(steps))
    except Exception as error:
        raise RunError(f"objective: {reference} failed:\n{user_traceback(error)}") from error
    if not isinstance(value, numbers.Real | np.bool_):
        raise RunError(f"objective: {reference} must return one number, not {value!r:.80}.")
    return float(value)
