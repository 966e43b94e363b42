"""The task that hindsight experience replay was introduced with (Andrychowicz et al., 2017)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SIZE = 16


class BitFlips(gymnasium.Env):
    """Each action flips one bit, and there are as many steps as bits to match a random pattern."""

    def __init__(self) -> None:
        bits = spaces.MultiBinary(SIZE)
        self.observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = spaces.Discrete(SIZE)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return -(achieved != desired).any(axis=-1).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, SIZE), dtype=np.int8)
        self._steps = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        is_success = reward == 0
        is_late = self._steps == SIZE and not is_success
        return self._observation(), reward, is_success, is_late, {"is_success": is_success}

    def _observation(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
