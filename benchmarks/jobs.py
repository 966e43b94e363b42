"""One machine, and jobs with due times. The cost is the weighted time by which they are late."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class WaitingJobs(gymnasium.Env):
    """The action picks the next job. A job shows its duration, its weight and its slack.

    The slack is a share of the work that is left. `room` is the most jobs that there could be.
    """

    def __init__(self, fewest: int = 5, most: int = 10, room: int | None = None) -> None:
        self.fewest, self.most = fewest, most
        self.observation_space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (3,)), stack=True)
        self.action_space = spaces.Discrete(room or most)
        self._indices = np.arange(room or most)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.count = int(self.np_random.integers(self.fewest, self.most + 1))
        durations, weights = self.np_random.uniform(0.1, 1, (2, self.count))
        self.work = durations.sum()
        latest_starts = self.np_random.uniform(0.1, 0.7, self.count) * self.work - durations
        self.jobs, self.now = np.column_stack([durations, weights, latest_starts]), 0.0
        return self._seen(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        duration, weight, latest_start = self.jobs[action].tolist()
        cost = 100 * weight * max(self.now - latest_start, 0) / self.count**2
        self.jobs, self.now = (
            self.jobs[self._indices[: len(self.jobs)] != action],
            self.now + duration,
        )
        return self._seen(), -cost, not len(self.jobs), False, {}

    def action_masks(self) -> np.ndarray:
        return self._indices < len(self.jobs)

    def _seen(self) -> np.ndarray:
        seen = self.jobs.astype(np.float32)
        seen[:, 2] = ((seen[:, 2] - self.now) / max(self.work - self.now, 0.1)).clip(-1, 1)
        return seen


class PaddedJobs(WaitingJobs):
    """The same with rows of zeros up to `room`, for a peer that takes no Sequence."""

    def __init__(self, **settings: int) -> None:
        super().__init__(**settings)
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self._indices), 3))

    def _seen(self) -> np.ndarray:
        rows = np.zeros(self.observation_space.shape, np.float32)
        rows[: len(self.jobs)] = super()._seen()
        return rows


def apparent_tardiness(jobs: np.ndarray) -> int:
    """The rule of Vepsalainen and Morton (1987)."""
    durations, weights, slack = jobs.T
    return int(np.argmax(weights / durations * np.exp(-slack.clip(0) * len(jobs) / 1.5)))
