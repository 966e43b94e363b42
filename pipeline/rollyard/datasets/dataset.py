"""Logged steps as arrays, one episode after the other."""

import zlib
from dataclasses import dataclass

import numpy as np

from rollyard.environment.episodes import Episode


@dataclass
class Dataset:
    """One row for each step. Where `has_next` is false, `next_features` repeats `features`."""

    features: np.ndarray
    decisions: np.ndarray
    rewards: np.ndarray
    next_features: np.ndarray
    has_next: np.ndarray
    terminated: np.ndarray
    ends: np.ndarray  # the last row of each episode

    def episodes(self) -> list[Episode]:
        last = np.flatnonzero(self.ends)
        lengths = np.diff(last, prepend=-1)
        returns = np.add.reduceat(self.rewards, last + 1 - lengths)
        return list(zip(returns.tolist(), lengths.tolist(), strict=True))

    def with_next(self) -> np.ndarray:
        """The rows that are a whole transition. What follows a termination is worth nothing."""
        return np.flatnonzero(self.has_next | self.terminated)

    def to_go(self, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row's return is `sum + discount * value(next_features[last])`. Gives those three."""
        found, total, discount, last = [], 0.0, 0.0, 0
        columns = (
            each.tolist() for each in (self.rewards, self.has_next, self.terminated, self.ends)
        )
        for row, (reward, has_next, terminated, ends) in reversed(
            list(enumerate(zip(*columns, strict=True)))
        ):
            if ends:
                total, discount, last = 0.0, float(not terminated), row
            if has_next or terminated:  # otherwise the value of its own state has its reward
                total, discount = reward + gamma * total, gamma * discount
            found.append((total, discount, last))
        sums, discounts, lasts = np.array(found[::-1]).T
        return sums, discounts, lasts.astype(np.int64)

    def digest(self) -> int:
        mark = 0
        for column in vars(self).values():
            mark = zlib.crc32(np.ascontiguousarray(column).data, mark)
        return mark
