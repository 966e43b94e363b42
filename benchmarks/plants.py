"""The envs of benchmarks/hardware.py."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from envs.heater import Heater

RANGES = {"gain": (60.0, 120.0), "mass": (15.0, 35.0), "loss": (0.3, 0.7)}
LONGEST_DELAY = 4
HOPPER_SPEED_LIMIT = 0.7402  # metres a second, as in Safety-Gymnasium's SafetyHopperVelocity-v1


class UnknownHeater(Heater):
    """It draws its own physics, so that not even the critic is told them."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        gymnasium.Env.reset(self, seed=seed)
        physics = {name: self.np_random.uniform(*ends) for name, ends in RANGES.items()}
        self.configure(**physics, delay=int(self.np_random.integers(LONGEST_DELAY + 1)))
        return super().reset()


class RevealingHeater(UnknownHeater):
    """Its field `truth` has the physics and the element's temperature."""

    def __init__(self) -> None:
        super().__init__()
        truth = spaces.Box(-np.inf, np.inf, (5,))
        self.observation_space = spaces.Dict(sensors=self.observation_space, truth=truth)

    def _measured(self, power: float) -> Any:
        truth = np.float32([self.gain, self.mass, self.loss, self.delay, self.element])
        return {"sensors": super()._measured(power), "truth": truth}


class LimitedHopper(gymnasium.Wrapper):
    """Each step above the speed limit costs 1."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Hopper-v4"))

    def step(self, action: np.ndarray) -> Any:
        *results, info = self.env.step(action)
        return *results, {"cost": float(info["x_velocity"] > HOPPER_SPEED_LIMIT)}
