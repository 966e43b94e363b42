"""Running statistics that bring observations and rewards to a scale of about one."""

from dataclasses import dataclass

import numpy as np

from rollyard.ppo.team import ALONE, Team


@dataclass
class RunningMoments:
    """Mean and variance of each column over all the rows seen (Chan, Golub and LeVeque, 1979)."""

    mean: np.ndarray
    variance: np.ndarray
    count: int = 0

    @classmethod
    def empty(cls, columns: int) -> "RunningMoments":
        return cls(np.zeros(columns), np.zeros(columns))

    @classmethod
    def of(cls, rows: np.ndarray) -> "RunningMoments":
        if not len(rows):
            return cls.empty(rows.shape[1])
        # Products with a vector of weights: numpy sums down narrow columns far more slowly.
        average = np.full(len(rows), 1 / len(rows))
        first = rows[0].astype(np.float64)
        offsets = rows - first
        offset = average @ offsets
        variance = np.maximum(average @ np.square(offsets) - offset**2, 0)
        return cls(first + offset, variance, len(rows))

    def add(self, rows: np.ndarray, team: Team = ALONE) -> None:
        """And the rows of the other learners."""
        for part in team.gather(self.of(rows)):
            self.count += part.count
            share = part.count / max(self.count, 1)
            shift = part.mean - self.mean
            self.mean = self.mean + share * shift
            self.variance = (1 - share) * (self.variance + share * shift**2) + share * part.variance

    def std(self) -> np.ndarray:
        """One where nothing has varied. An epsilon would instead flatten small-scale features."""
        std = np.sqrt(self.variance)
        return np.where(std > np.maximum(1e-7 * np.abs(self.mean), 1e-30), std, 1.0)

    def root_mean_square(self) -> np.ndarray:
        """One where everything was zero."""
        root = np.sqrt(self.variance + self.mean**2)
        return np.where(root > 0, root, 1.0)
