"""A pole hinged on a cart that is pushed left or right (Barto, Sutton and Anderson, 1983)."""

import math

import numba
import numpy as np
from gymnasium import spaces

from rollyard.environment.compiled import CompiledEnv

GRAVITY = 9.8
POLE_MASS = 0.1
TOTAL_MASS = 1.1
HALF_POLE = 0.5
PUSH = 10.0
SECONDS = 0.02
MAX_POSITION = 2.4
MAX_ANGLE = math.radians(12)


@numba.njit(cache=True)
def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observation: np.ndarray
) -> None:
    for index in range(4):
        state[index] = observation[index] = rng.uniform(-0.05, 0.05)


@numba.njit(cache=True)
def step(
    state: np.ndarray,
    action: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
) -> tuple[float, bool]:
    speed, angle, spin = state[1], state[2], state[3]
    sin, cos = math.sin(angle), math.cos(angle)
    push = PUSH if action[0] == 1 else -PUSH
    thrust = (push + POLE_MASS * HALF_POLE * spin**2 * sin) / TOTAL_MASS
    inertia = HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
    spin_rate = (GRAVITY * sin - cos * thrust) / inertia
    state[0] += SECONDS * speed
    state[1] += SECONDS * (thrust - POLE_MASS * HALF_POLE * spin_rate * cos / TOTAL_MASS)
    state[2] += SECONDS * spin
    state[3] += SECONDS * spin_rate
    for index in range(4):
        observation[index] = state[index]
    fallen = abs(state[0]) > MAX_POSITION or abs(state[2]) > MAX_ANGLE
    reward_upright, reward_fallen = parameters[0], parameters[1]
    return (reward_fallen if fallen else reward_upright), fallen


class CartPole(CompiledEnv):
    def __init__(self, sutton_barto_reward: bool = False) -> None:
        high = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
        super().__init__(
            observation_space=spaces.Box(-high, high),
            action_space=spaces.Discrete(2),
            state_size=4,
            reset=reset,
            step=step,
            parameters=(0, -1) if sutton_barto_reward else (1, 1),
        )
