"""A replay buffer on arrays. No Ray."""

from typing import NamedTuple

import numpy as np

# Schaul et al. (2016), arXiv:1511.05952: the priority and importance-sampling exponents.
_PRIORITY_POWER, _CORRECTION_POWER = 0.6, 0.4


class Steps(NamedTuple):
    """One row for each transition.

    `ahead` is the number of rows to the same episode's next step, or 0 if there is none yet.
    """

    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_features: np.ndarray
    terminated: np.ndarray
    ahead: np.ndarray


class Replay:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._added = capacity, 0
        self._columns: list[np.ndarray] = []
        self._priorities, self._highest = np.zeros(capacity), 1.0
        self._open_ends: dict[str, int] = {}  # when each running episode's last row was added

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, steps: Steps, priorities: np.ndarray | None = None) -> None:
        """Add consecutive steps. The oldest are overwritten, so no row outlives its successors."""
        if not self._columns:
            self._columns = [np.zeros((self._capacity, *a.shape[1:]), a.dtype) for a in steps]
        kept = min(len(steps.rewards), self._capacity)
        rows = (self._added + np.arange(kept)) % self._capacity
        for column, values in zip(self._columns, steps, strict=True):
            column[rows] = values[-kept:]
        if priorities is not None:
            self._highest = max(self._highest, float(priorities.max()))
        self._priorities[rows] = self._highest if priorities is None else priorities[-kept:]
        self._added += kept

    def extend_episode(self, episode: str, steps: Steps, has_ended: bool) -> None:
        """Add an episode's next steps, so that n-step returns can span two rollouts."""
        previous = self._open_ends.pop(episode, None)
        first = self._added
        self.add(steps)
        if previous is not None and self._added - previous <= self._capacity:
            Steps._make(self._columns).ahead[previous % self._capacity] = first - previous
        if not has_ended:
            self._open_ends[episode] = self._added - 1

    def sample(
        self, shape: tuple[int, int], is_prioritized: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """[minibatches, size] rows, and their importance-sampling weights."""
        if not is_prioritized:
            return rng.integers(len(self), size=shape), np.ones(shape, np.float32)
        sums = self._priorities[: len(self)].cumsum()
        rows = np.searchsorted(sums, rng.random(shape) * sums[-1])
        weights = self._priorities[rows] ** -_CORRECTION_POWER
        return rows, (weights / weights.max(axis=1, keepdims=True)).astype(np.float32)

    def note_errors(self, rows: np.ndarray, errors: np.ndarray) -> None:
        self._priorities[rows] = priorities = (np.abs(errors) + 1e-6) ** _PRIORITY_POWER
        self._highest = max(self._highest, float(priorities.max()))

    def spans(self, rows: np.ndarray, most: int, gamma: float) -> tuple[Steps, np.ndarray]:
        """The n-step transition of up to `most` steps from each of `rows`, and its length."""
        all_steps = Steps._make(self._columns)
        last, lengths = rows, np.ones(len(rows), np.int64)
        rewards = all_steps.rewards[rows].astype(np.float64)
        for step in range(1, most):
            ahead = all_steps.ahead[last]
            last = (last + ahead) % self._capacity
            rewards += np.where(ahead > 0, gamma**step * all_steps.rewards[last], 0)
            lengths += ahead > 0
        ending = (column[last] for column in all_steps[3:])
        starting = all_steps.features[rows], all_steps.actions[rows]
        return Steps(*starting, rewards.astype(np.float32), *ending), lengths

    def newest(self, most_bytes: int) -> list[np.ndarray]:
        """The columns of `Steps` and then the priorities, oldest row first."""
        if not self._columns:
            return []
        columns = [*self._columns, self._priorities]
        count = min(len(self), most_bytes // max(sum(each[:1].nbytes for each in columns), 1))
        rows = np.arange(self._added - count, self._added) % self._capacity
        return [column[rows] for column in columns]
