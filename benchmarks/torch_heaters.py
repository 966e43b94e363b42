"""Many heaters as one simulator in torch, with Isaac Lab's conventions."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from benchmarks.plants import LONGEST_DELAY, RANGES
from envs.heater import ELEMENT_MASS, HOTTEST, ROOM, SENSOR_NOISE, STEPS


class Heaters(gymnasium.Env):
    """A copy starts anew in its last step, and nothing tells its last observation."""

    def __init__(self, num_envs: int = 64, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, device
        sizes = {"policy": 3, "critic": 7}
        groups = {name: spaces.Box(-np.inf, np.inf, (size,)) for name, size in sizes.items()}
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = spaces.Box(0.0, 1.0, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        ranges = [*RANGES.values(), (0, LONGEST_DELAY + 1), (45, 60)]
        self._lows, self._highs = torch.tensor(ranges).to(device).T
        self._rng = torch.Generator()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng.manual_seed(seed)
        return self._started(), {}

    def step(self, action: torch.Tensor) -> Any:
        gain, mass, loss, delay, target = self._drawn.T
        self._powers = torch.cat([action.clamp(0, 1), self._powers[:, :-1]], dim=1)
        power, flow = (
            self._powers.gather(1, delay.long()[:, None])[:, 0],
            self._element - self._block,
        )
        self._element += (gain * power - flow) / ELEMENT_MASS
        self._block += (flow - loss * (self._block - ROOM)) / mass
        self._time += 1
        rewards, costs = -(self._block - target).abs() / 10, (self._element - HOTTEST).clamp(min=0)
        truncated = torch.full_like(rewards, self._time == STEPS, dtype=torch.bool)
        observations = self._started() if self._time == STEPS else self._measured()
        return observations, rewards, torch.zeros_like(truncated), truncated, {"cost": costs}

    def _started(self) -> dict[str, torch.Tensor]:
        size, device = self.num_envs, self.device
        shares = torch.rand(size, len(self._lows), generator=self._rng).to(device)
        self._drawn, self._time = self._lows + (self._highs - self._lows) * shares, 0
        self._noise = SENSOR_NOISE * torch.randn(STEPS, size, generator=self._rng).to(device)
        self._block, self._element = torch.full((2, size), ROOM, device=device)
        self._powers = torch.zeros(size, LONGEST_DELAY + 1, device=device)
        return self._measured()

    def _measured(self) -> dict[str, torch.Tensor]:
        measured = self._block + self._noise[self._time]
        sensors = torch.stack([measured, self._drawn[:, 4] - measured, self._powers[:, 0]], dim=1)
        hidden = torch.column_stack([self._drawn, self._block, self._element])
        return {"policy": sensors, "critic": hidden}
