"""A rod of unit mass and length, to be swung up and held with a weak motor."""

import math

import numba
import numpy as np
from gymnasium import spaces

from rollyard.environment.compiled import CompiledEnv

MAX_SPIN = 8.0
MAX_TORQUE = 2.0
SECONDS = 0.05


@numba.njit(cache=True)
def _observe(state: np.ndarray, observation: np.ndarray) -> None:
    observation[0], observation[1], observation[2] = (
        math.cos(state[0]),
        math.sin(state[0]),
        state[1],
    )


@numba.njit(cache=True)
def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observation: np.ndarray
) -> None:
    state[0], state[1] = rng.uniform(-math.pi, math.pi), rng.uniform(-1.0, 1.0)
    _observe(state, observation)


@numba.njit(cache=True)
def step(
    state: np.ndarray,
    action: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
) -> tuple[float, bool]:
    angle, spin, gravity = state[0], state[1], parameters[0]
    torque = min(max(action[0], -MAX_TORQUE), MAX_TORQUE)
    from_upright = (angle + math.pi) % math.tau - math.pi
    cost = from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
    spin += (1.5 * gravity * math.sin(angle) + 3 * torque) * SECONDS
    state[1] = min(max(spin, -MAX_SPIN), MAX_SPIN)
    state[0] += state[1] * SECONDS
    _observe(state, observation)
    return -cost, False


class Pendulum(CompiledEnv):
    def __init__(self, g: float = 10.0) -> None:
        high = np.array([1, 1, MAX_SPIN], np.float32)
        super().__init__(
            observation_space=spaces.Box(-high, high),
            action_space=spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,)),
            state_size=2,
            reset=reset,
            step=step,
            parameters=[g],
        )
