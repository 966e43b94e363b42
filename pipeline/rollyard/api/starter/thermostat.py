"""An env to start from: keep a room at 21 degrees without wasting energy. Replace it with yours."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

OFF, ON = 0, 1
TARGET, STEPS = 21.0, 96  # a day, in quarters of an hour


class Thermostat(gymnasium.Env[np.ndarray, int]):
    def __init__(self, outside: float = 5.0) -> None:  # `env_config` gives the arguments
        self.outside = outside
        self.observation_space = spaces.Box(-50, 80, (2,))  # degrees in the room and the radiator
        self.action_space = spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)  # draw only from self.np_random, so that a seed repeats
        self.room = self.radiator = self.np_random.uniform(16, 24)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.radiator += 0.2 * ((60 if action == ON else self.room) - self.radiator)
        self.room += 0.04 * (self.radiator - self.room) + 0.03 * (self.outside - self.room)
        self.room += self.np_random.normal(0, 0.05)
        self.steps += 1
        reward = -abs(self.room - TARGET) - 0.1 * action
        info = {"room": self.room, "energy": float(action)}
        # The day ends, but the room goes on: that is truncation, and not termination.
        return self._observe(), float(reward), False, self.steps == STEPS, info

    def _observe(self) -> np.ndarray:
        return np.array([self.room, self.radiator], np.float32)


def heat_when_cold(observation: np.ndarray) -> int:
    """The rule to beat. It overshoots, since the radiator stays hot."""
    return ON if observation[0] < TARGET else OFF
