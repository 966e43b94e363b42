"""A block that is warmed through a heating element, and a PI controller to beat.

rollyard train tuning/heater.yaml

It is one plant, with no penalty and no randomising. The experiment file adds both.
"""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

ROOM, HOTTEST = 20.0, 90.0  # degrees
STEPS, ELEMENT_MASS, SENSOR_NOISE = 60, 3.0, 0.1


class Heater(gymnasium.Env[np.ndarray, np.ndarray]):
    """The action is the share of full power, which reaches the element `delay` steps later.

    The observation has the block's measured temperature, how far that is below the target, and the
    last action. Nothing measures the element. `info["cost"]` has its degrees above HOTTEST.
    """

    def __init__(
        self, gain: float = 90, mass: float = 25, loss: float = 0.5, delay: int = 2
    ) -> None:
        self.gain, self.mass, self.loss, self.delay = gain, mass, loss, delay
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.action_space = spaces.Box(0.0, 1.0, (1,))

    def configure(self, **physics: float) -> None:
        """With this method, `randomize` need not make a new env for each episode."""
        vars(self).update(physics)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.target, self.time = self.np_random.uniform(45, 60), 0
        self.block = self.element = ROOM
        self.on_the_way = deque([0.0] * self.delay)
        return self._measured(0.0), {"target": self.target}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.on_the_way.append(power := float(action[0]))
        flow = self.element - self.block
        self.element += (self.gain * self.on_the_way.popleft() - flow) / ELEMENT_MASS
        self.block += (flow - self.loss * (self.block - ROOM)) / self.mass
        self.time += 1
        reward, cost = -abs(self.block - self.target) / 10, max(self.element - HOTTEST, 0.0)
        return self._measured(power), reward, False, self.time >= STEPS, {"cost": cost}

    def _measured(self, power: float) -> np.ndarray:
        temperature = self.block + self.np_random.normal(0, SENSOR_NOISE)
        return np.array([temperature, self.target - temperature, power], np.float32)


class CappedPI:
    """PI control with a feed-forward term, and no more power than the strongest element bears.

    With these gains it keeps the bound of tuning/heater.yaml.
    """

    PROPORTIONAL, INTEGRAL, STRONGEST_GAIN = 0.05, 0.002, 120.0

    def __init__(self) -> None:
        self.summed_error = 0.0

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        temperature, error, _ = observation.tolist()
        holding = (temperature - ROOM) / 180  # what the usual plant loses at that temperature
        power = holding + self.PROPORTIONAL * error + self.INTEGRAL * self.summed_error
        most = min((HOTTEST - temperature) / self.STRONGEST_GAIN, 1.0)
        if 0 < power < most:  # or else the integral would wind up
            self.summed_error += error
        return np.array([min(max(power, 0.0), most)], np.float32)
