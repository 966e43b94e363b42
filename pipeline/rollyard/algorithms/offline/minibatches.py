"""The sampler that reads logs, and the minibatches that it draws."""

from typing import Any, NamedTuple

import numpy as np

from rollyard.data.dataset import OfflineDataset
from rollyard.environment.report import EnvReport
from rollyard.sampling.sampler import Experience, Sampler, SamplerState
from rollyard.seeds import Draws, generator

# One round of the loop has this many rows, since a round has a cost of its own.
_ROWS_IN_A_ROUND = 2048


class Transitions(NamedTuple):
    """The target of a row is `rewards + discounts * value(next_features)`.

    Each array starts with the same axes: [rows], or [minibatches, rows].
    """

    features: np.ndarray
    masks: np.ndarray
    raw_actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_features: np.ndarray
    next_masks: np.ndarray

    def at(self, rows: Any) -> "Transitions":
        return Transitions._make([column.take(rows, axis=0) for column in self])


def transitions_of(
    dataset: OfflineDataset, masks: np.ndarray, gamma: float, to_the_end: bool
) -> Transitions:
    """Each leads one step on, or with `to_the_end` to the end of its episode."""
    rewards, discounts = dataset.rewards, gamma * ~dataset.has_no_future()
    next_features = dataset.next_features
    if to_the_end:
        rewards, discounts, last_rows = dataset.to_go(gamma)
        next_features = next_features[last_rows]
    next_masks = masks[np.arange(len(masks)) + ~dataset.breaks()]
    steps = dataset.features, masks, dataset.raw_actions, rewards, discounts
    return Transitions(*steps, next_features, next_masks)


class LogReader(Sampler):
    """Draws minibatches of rows at random. Each row counts as one of the run's steps."""

    needs_weights = False

    def __init__(
        self, transitions: Transitions, minibatch_size: int, seed: int, budget: int, spacing: int
    ) -> None:
        """A round never has more minibatches than it takes to fill the `spacing` of the curve."""
        self.transitions, self._size = transitions, minibatch_size
        self._seed, self._budget, self._spacing = seed, budget, spacing
        self.report = EnvReport()

    def describe(self) -> None:
        return None

    def collect(self, weights: None, env_steps: int) -> list[Experience[Transitions]]:
        wanted = min(_ROWS_IN_A_ROUND, self._spacing, self._budget - env_steps)
        shape = max(-(-wanted // self._size), 1), self._size
        rng = generator(self._seed, Draws.MINIBATCHES, env_steps)
        rows = rng.integers(len(self.transitions.rewards), size=shape)
        return [Experience(self.transitions.at(rows), range(0), rows.size, [], [])]

    def take_report(self) -> EnvReport:
        return self.report

    def get_state(self) -> SamplerState:
        return {}

    def set_state(self, state: SamplerState) -> None:
        """Its draws depend only on the step."""

    def close(self) -> None:
        pass
