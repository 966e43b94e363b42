"""A repair van that chooses its next call, and an index rule to beat.

rollyard train tuning/dispatch.yaml
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

REPAIR_HOURS, NEW_CALL_CHANCE, LONGEST_WAIT = 0.05, 0.5, 2.5


class Dispatch(gymnasium.Env[Any, int]):
    """A call pays its fee if the van arrives in time. The town is an hour across.

    The observation has a row for each call that can still be reached: how far it lies east and
    north of the van, the hours to drive there, its fee, and the hours to spare. The action is the
    index of one of those rows. During the first `calls` repairs, new calls come in.
    """

    def __init__(self, calls: int = 10) -> None:
        self.calls = calls
        self.observation_space = spaces.Sequence(spaces.Box(-3.0, 3.0, (5,)), stack=True)
        self.action_space = spaces.Discrete(calls)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.van, self.now, self.repairs = self.np_random.random(2), 0.0, 0
        self.open = self._new_calls(self.calls)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        place, fee = self.open[action, :2], float(self.open[action, 2])
        self.now += float(np.hypot(*place - self.van)) + REPAIR_HOURS
        self.van, self.repairs = place, self.repairs + 1
        arrivals = int(self.repairs <= self.calls and self.np_random.random() < NEW_CALL_CHANCE)
        self.open = np.vstack(
            [self.open[:action], self.open[action + 1 :], self._new_calls(arrivals)]
        )
        observation = self._observe()
        return observation, fee, not len(observation), False, {}

    def _new_calls(self, count: int) -> np.ndarray:
        """East, north, the fee and the latest arrival. Each can be reached at first."""
        calls = self.np_random.uniform([0, 0, 0.2, 0], [1, 1, 1, LONGEST_WAIT], (count, 4))
        calls[:, 3] += self.now + np.hypot(*(calls[:, :2] - self.van).T)
        return calls

    def _observe(self) -> np.ndarray:
        east, north = (self.open[:, :2] - self.van).T
        drive = np.hypot(east, north)
        spare = self.open[:, 3] - self.now - drive
        rows = np.array([east, north, drive, self.open[:, 2], spare], np.float32).T
        self.open = self.open[spare >= 0]
        return rows[spare >= 0]


def best_fee_an_hour(calls: np.ndarray, patience: float = 2.0, overhead: float = 0.02) -> int:
    """Urgent calls count for more. The constants are the best of a grid for the default town."""
    _, _, drive, fee, spare = calls.T
    return int(np.argmax(fee / (drive + overhead) * np.exp(-spare / patience)))
