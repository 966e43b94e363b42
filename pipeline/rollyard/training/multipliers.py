"""The price of each bound's cost: a Lagrange multiplier under PI control.

The proportional part damps the swings of the plain multiplier (Stooke et al., 2020,
arXiv:2007.03964). Errors are relative, prices are in the run's own units of reward for each unit of
cost, and time is the share of the budget. So one set of gains serves any scale and any algorithm.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rollyard.config.goals import Bound
from rollyard.config.schema import Experiment
from rollyard.core.records import MeanAndError
from rollyard.nn.normalizers import RunningMoments
from rollyard.sampling.costs import Costs

# The controller's output is log(1 + price / unit). So a slack bound costs nothing, and a price of
# any size is reached soon. The unit is this share of the reward's spread over the cost's.
_UNIT, _HIGHEST_OUTPUT = 0.1, 9.0
_PROPORTIONAL_GAIN, _INTEGRAL_GAIN = 2.0, 20.0
# The shares of the budget over which the episodes' mean and their spread are remembered.
_MEAN_WINDOW, _SPREAD_WINDOW = 0.02, 0.05
# It aims this many standard errors of an evaluation inside a bound, within these shares of it.
_MARGIN_ERRORS, _LEAST_MARGIN, _MOST_MARGIN = 2.5, 0.01, 0.5
_MOST_CORRECTION = 0.9  # of the limit, or a cost that is never negative could not reach the aim


@dataclass
class _Recent:
    """Sums over the episodes so far, in which older ones weigh less."""

    weight: float
    total: np.ndarray
    squares: np.ndarray
    steps: float = 0.0

    def add(self, episodes: np.ndarray, steps: int, decay: float) -> None:
        self.steps = decay * self.steps + steps
        self.weight = decay * self.weight + len(episodes)
        self.total = decay * self.total + episodes.sum(axis=0)
        self.squares = decay * self.squares + np.square(episodes).sum(axis=0)

    @property
    def mean(self) -> np.ndarray:
        return self.total / (self.weight or 1)

    @property
    def spread(self) -> np.ndarray:
        return np.asarray(np.sqrt(np.maximum(self.squares / (self.weight or 1) - self.mean**2, 0)))


class Multipliers:
    """Its arrays have an entry for each bound, with the sign under which less is safer."""

    def __init__(
        self, bounds: Sequence[Bound], budget: int, judged_episodes: Callable[[float], int]
    ) -> None:
        """`judged_episodes` says how many episodes of a given length an evaluation may play."""
        self._bounds, self._budget, self._judged_episodes = bounds, budget, judged_episodes
        self._signs = np.array([bound.sign for bound in bounds])
        self._limits = self._signs * np.array([bound.limit for bound in bounds])
        zeros = np.zeros(len(bounds))
        self.prices = self._integral = zeros
        # The share by which the deployed policy costs more than the exploring one.
        self._gap = zeros
        self._latest, self._lately = _Recent(0, zeros, zeros), _Recent(0, zeros, zeros)
        self._moments, self._steps_unheard = RunningMoments.empty(1 + len(bounds)), 0

    @classmethod
    def of(cls, experiment: Experiment) -> Self | None:
        if not (bounds := experiment.taught_bounds):
            return None
        return cls(bounds, experiment.steps, experiment.episodes_to_judge_bounds)

    @property
    def aims(self) -> np.ndarray:
        """The mean cost of a training episode that it steers for."""
        size = np.abs(self._limits)
        margin = (_MARGIN_ERRORS * self._error).clip(_LEAST_MARGIN * size, _MOST_MARGIN * size)
        return np.asarray(
            self._limits - np.minimum(margin + self._gap * size, _MOST_CORRECTION * size)
        )

    @property
    def _error(self) -> np.ndarray:
        """The standard error that an evaluation would have."""
        length = self._lately.steps / (self._lately.weight or 1)
        return np.asarray(self._lately.spread / math.sqrt(self._judged_episodes(length or 1)))

    def update(self, parts: Sequence[Costs], env_steps: int) -> None:
        """Take in one round of that many steps."""
        for part in parts:
            self._moments.merge(part.moments)
        self._steps_unheard += env_steps
        if not len(episodes := np.concatenate([part.episodes for part in parts])):
            return
        steps, self._steps_unheard = self._steps_unheard, 0
        elapsed = steps / self._budget
        self._latest.add(episodes, steps, math.exp(-elapsed / _MEAN_WINDOW))
        self._lately.add(episodes, steps, math.exp(-elapsed / _SPREAD_WINDOW))
        excess = self._latest.mean - self.aims
        # From -1 to 1, so that a first policy which is far off does not wind the integral up.
        scale = np.abs(excess) + np.maximum(np.abs(self._limits), self._lately.spread) / 2
        error = _ratio(excess, scale)
        step = _INTEGRAL_GAIN * min(elapsed, _SPREAD_WINDOW) * error
        self._integral = (self._integral + step).clip(0, _HIGHEST_OUTPUT)
        output = np.maximum(self._integral + _PROPORTIONAL_GAIN * error, 0)
        reward_scale, *cost_scales = self._moments.scale()
        self.prices = _UNIT * reward_scale / np.array(cost_scales) * np.expm1(output)

    def correct(self, evaluated: Mapping[str, MeanAndError]) -> None:
        """Training explores, but it is the evaluated policy that must keep the bounds."""
        if not self._latest.weight:
            return
        means, errors = np.transpose([evaluated[bound.label] for bound in self._bounds])
        gap = self._signs * means - self._latest.mean
        # Most of a gap that luck could explain is ignored.
        squares = gap**2 + errors**2 + self._latest.spread**2 / self._latest.weight
        size = np.abs([means, self._latest.mean, self._limits]).max(axis=0)
        self._gap = (self._gap + _ratio(gap**3, squares * size)) / 2

    def metrics(self) -> dict[str, float]:
        columns = {"bound": self._signs * self._limits, "price": self.prices}
        if self._latest.weight:
            columns |= {
                "constraint": self._signs * self._latest.mean,
                "aim": self._signs * self.aims,
            }
        return {
            f"train/{name}/{bound.label}": float(value)
            for name, column in columns.items()
            for bound, value in zip(self._bounds, column, strict=True)
        }

    def get_state(self) -> dict[str, Any]:
        sums = [vars(each) for each in (self._latest, self._lately, self._moments)]
        control = self.prices, self._integral, self._gap, self._steps_unheard
        return copy.deepcopy({"sums": sums, "control": control})

    def set_state(self, state: dict[str, Any]) -> None:
        latest, lately, moments = state["sums"]
        self._latest, self._lately = _Recent(**latest), _Recent(**lately)
        self._moments = RunningMoments(**moments)
        self.prices, self._integral, self._gap, self._steps_unheard = state["control"]


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.asarray(part / np.where(whole > 0, whole, 1))
