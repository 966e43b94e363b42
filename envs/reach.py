"""A gripper that is to reach a point in space, and is told only whether it has: a goal env.

By chance it gets there in about one episode of 25. tuning/reach.yaml learns it in hindsight.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

REACH, STRIDE, TOLERANCE = 0.3, 0.05, 0.05  # metres
STEPS = 50

Observation = dict[str, np.ndarray]


class Reach(gymnasium.Env[Observation, np.ndarray]):
    def __init__(self) -> None:
        place = spaces.Box(-REACH, REACH, (3,))
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
        self.action_space = spaces.Box(-1, 1, (3,))

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        """0 at the goal and -1 elsewhere, for one pair of goals or a batch."""
        return -(np.linalg.norm(achieved - desired, axis=-1) > TOLERANCE).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, Any]:
        super().reset(seed=seed)
        self._place, self._goal = self.np_random.uniform(-REACH, REACH, (2, 3)).astype(np.float32)
        self._steps = 0
        return {"achieved_goal": self._place, "desired_goal": self._goal}, {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, Any]:
        self._place = np.clip(self._place + STRIDE * action, -REACH, REACH)
        self._steps += 1
        reward = float(self.compute_reward(self._place, self._goal, {}))
        observation = {"achieved_goal": self._place, "desired_goal": self._goal}
        return observation, reward, reward == 0, self._steps == STEPS, {"is_success": reward == 0}
