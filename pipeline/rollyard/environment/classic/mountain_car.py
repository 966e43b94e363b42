"""A car too weak to climb the hill ahead without backing up the one behind (Moore, 1990)."""

import math

import numba
import numpy as np
from gymnasium import spaces

from rollyard.environment.compiled import CompiledEnv

LEFT_WALL = -1.2
RIGHT_WALL = 0.6
MAX_SPEED = 0.07
GRAVITY = 0.0025


@numba.njit(cache=True)
def _drive(state: np.ndarray, push: float, observation: np.ndarray) -> None:
    speed = state[1] + (push - GRAVITY * math.cos(3 * state[0]))
    speed = min(max(speed, -MAX_SPEED), MAX_SPEED)
    position = min(max(state[0] + speed, LEFT_WALL), RIGHT_WALL)
    state[0] = observation[0] = position
    state[1] = observation[1] = max(speed, 0.0) if position == LEFT_WALL else speed


@numba.njit(cache=True)
def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observation: np.ndarray
) -> None:
    state[0] = observation[0] = rng.uniform(-0.6, -0.4)


@numba.njit(cache=True)
def step_discrete(
    state: np.ndarray,
    action: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
) -> tuple[float, bool]:
    _drive(state, 0.001 * (action[0] - 1), observation)
    return -1.0, state[0] >= 0.5 and state[1] >= parameters[0]


@numba.njit(cache=True)
def step_continuous(
    state: np.ndarray,
    action: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
) -> tuple[float, bool]:
    _drive(state, 0.0015 * min(max(action[0], -1.0), 1.0), observation)
    arrived = state[0] >= 0.45 and state[1] >= parameters[0]
    # Gymnasium keeps this task's state in float32.
    state[0], state[1] = observation[0], observation[1]
    return 100.0 * arrived - 0.1 * action[0] ** 2, arrived


def _track() -> spaces.Box:
    return spaces.Box(
        np.array([LEFT_WALL, -MAX_SPEED], np.float32), np.array([RIGHT_WALL, MAX_SPEED], np.float32)
    )


class MountainCar(CompiledEnv):
    def __init__(self, goal_velocity: float = 0.0) -> None:
        super().__init__(
            observation_space=_track(),
            action_space=spaces.Discrete(3),
            state_size=2,
            reset=reset,
            step=step_discrete,
            parameters=[goal_velocity],
        )


class MountainCarContinuous(CompiledEnv):
    def __init__(self, goal_velocity: float = 0.0) -> None:
        super().__init__(
            observation_space=_track(),
            action_space=spaces.Box(-1.0, 1.0, (1,)),
            state_size=2,
            reset=reset,
            step=step_continuous,
            parameters=[goal_velocity],
        )
