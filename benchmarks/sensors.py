"""Envs with many observed numbers and next to no cost of their own, to time a wide input layer."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_READINGS, _EPISODE_STEPS = 256, 200


class Sensors(gymnasium.Env):
    """The first number's sign says which of the two actions pays."""

    size = 512

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.size,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._readings = np.random.default_rng(0).standard_normal((_READINGS, self.size), "f")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._order, self._steps = self.np_random.integers(_READINGS, size=_EPISODE_STEPS + 1), 0
        return self._readings[self._order[0]].copy(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(action == (self._readings[self._order[self._steps], 0] > 0))
        self._steps += 1
        observation = self._readings[self._order[self._steps]].copy()
        return observation, reward, False, self._steps == _EPISODE_STEPS, {}


class ManySensors(Sensors):
    size = 8192
