"""A repair van that chooses its next call, and an index rule to beat.

rollyard train tuning/dispatch.yaml
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

REPAIR_HOURS, NEW_CALL_CHANCE = 0.05, 0.5


class Dispatch(gymnasium.Env[np.ndarray, int]):
    """Each open call loses money by the hour until it is served. The town is an hour across.

    The observation has a row for each open call: how far it lies east and north of the van, the
    hours to drive there, and its loss an hour. The action is the index of one of those rows.
    During the first `calls` repairs, new calls come in.
    """

    def __init__(self, calls: int = 10) -> None:
        self.calls = calls
        self.observation_space = spaces.Sequence(spaces.Box(-2.0, 2.0, (4,)), stack=True)
        self.action_space = spaces.Discrete(calls)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.van, self.repairs = self.np_random.random(2), 0
        self.open = self._new_calls(self.calls)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        place = self.open[action, :2]
        hours = float(np.hypot(*place - self.van)) + REPAIR_HOURS
        loss = hours * self.open[:, 2].sum() / self.calls
        self.van, self.repairs = place, self.repairs + 1
        arrivals = int(self.repairs <= self.calls and self.np_random.random() < NEW_CALL_CHANCE)
        self.open = np.vstack(
            [self.open[:action], self.open[action + 1 :], self._new_calls(arrivals)]
        )
        return self._observe(), -loss, not len(self.open), False, {}

    def _new_calls(self, count: int) -> np.ndarray:
        """East, north and the loss an hour."""
        return self.np_random.random((count, 3)) * [1, 1, 0.9] + [0, 0, 0.1]

    def _observe(self) -> np.ndarray:
        east, north = (self.open[:, :2] - self.van).T
        return np.array([east, north, np.hypot(east, north), self.open[:, 2]], np.float32).T


def most_loss_an_hour(calls: np.ndarray) -> int:
    """Smith's rule, with the power of the loss that is best for the default town."""
    return int(np.argmax(calls[:, 3] ** 0.6 / (calls[:, 2] + REPAIR_HOURS)))
