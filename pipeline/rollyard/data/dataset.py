"""Logged steps as arrays, and what follows each of them."""

import zlib
from dataclasses import dataclass

import numpy as np

from rollyard.environment.report import Episode


@dataclass
class OfflineDataset:
    """One row for each step. Where `has_next` is false, `next_features` repeats `features`."""

    features: np.ndarray
    raw_actions: np.ndarray
    rewards: np.ndarray
    next_features: np.ndarray
    has_next: np.ndarray
    terminated: np.ndarray
    ends: np.ndarray  # the last row of each episode
    masks: np.ndarray  # [rows, options], or [rows, 0] if the logs have none

    def episodes(self) -> list[Episode]:
        last = np.flatnonzero(self.ends)
        lengths = np.diff(last, prepend=-1)
        returns = np.add.reduceat(self.rewards, last + 1 - lengths)
        return list(zip(returns.tolist(), lengths.tolist(), strict=True))

    def with_next(self) -> np.ndarray:
        """The rows whose outcome the logs show. What follows a termination is worth nothing."""
        return np.flatnonzero(self.has_next | self.terminated)

    def has_no_future(self) -> np.ndarray:
        """The rows whose return is their reward: terminations, and the last tick of a clock.

        A cut episode's last step otherwise bootstraps from its own observation, which is like any
        other. But where a feature counts the time, that observation occurs only there, and its
        reward would be counted again for ever.
        """
        is_cut, final = ~(self.has_next | self.terminated), self.terminated.copy()
        if is_cut.any():
            for feature in self.features.T:
                at_cuts = feature[is_cut]
                is_last_tick = feature == np.quantile(at_cuts, 0.5, method="lower")
                is_usual = is_last_tick[is_cut].sum() > max(1, len(at_cuts) / 2)
                if is_usual and self.ends[is_last_tick].all():
                    final |= is_cut & is_last_tick
        return final

    def breaks(self) -> np.ndarray:
        """The rows that the next row does not follow on from: ends, and gaps in an episode."""
        breaks: np.ndarray = self.ends | jumps(self.features, self.next_features)
        return breaks

    def to_go(self, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row's return is `sum + discount * value(next_features[last])`. Returns those three."""
        backwards, total, discount, last = [], 0.0, 0.0, 0
        columns = (each.tolist() for each in (self.rewards, self.has_no_future(), self.breaks()))
        rows = list(enumerate(zip(*columns, strict=True)))
        for row, (reward, is_final, breaks) in reversed(rows):
            if breaks:
                total, discount, last = 0.0, float(not is_final), row
            total, discount = reward + gamma * total, gamma * discount
            backwards.append((total, discount, last))
        sums, discounts, lasts = np.array(backwards[::-1]).T
        return sums, discounts, lasts.astype(np.int64)

    def moments_of_returns(self, gamma: float) -> tuple[float, float]:
        """Their mean and deviation over the rows. What follows a cut is worth that mean."""
        sums, discounts, _ = self.to_go(gamma)
        mean = float(sums.mean() / max(1 - discounts.mean(), 1e-3))
        # Where no episode terminates, returns may differ far less than their errors would.
        deviation = max((sums + discounts * mean).std(), self.rewards.std())
        return mean, float(deviation) or 1.0

    def at(self, rows: np.ndarray) -> "OfflineDataset":
        return OfflineDataset(*(column[rows] for column in vars(self).values()))

    def digest(self) -> int:
        checksum = 0
        for column in vars(self).values():
            checksum = zlib.crc32(column.ravel().data, checksum)
        return checksum


def jumps(features: np.ndarray, next_features: np.ndarray) -> np.ndarray:
    """The rows whose next observation is not the following row's."""
    return np.append(~np.isclose(next_features[:-1], features[1:], rtol=1e-4).all(axis=1), False)
