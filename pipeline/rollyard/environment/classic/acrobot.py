"""Two hanging links, to be swung up by a motor at the elbow (Sutton and Barto's equations).

Each link has unit mass, length and moment of inertia, and its centre of mass in the middle; the
constants below follow from that.
"""

import math

import numba
import numpy as np
from gymnasium import spaces

from rollyard.environment.compiled import CompiledEnv

GRAVITY = 9.8
SECONDS = 0.2
MAX_SHOULDER_SPIN = 4 * math.pi
MAX_ELBOW_SPIN = 9 * math.pi

Motion = tuple[float, float, float, float]  # shoulder and elbow angles, then their spins


@numba.njit(cache=True)
def _rates(state: np.ndarray, slope: Motion, seconds: float, torque: float) -> Motion:
    """The time derivative at `state` moved `seconds` along `slope`."""
    shoulder, elbow = state[0] + seconds * slope[0], state[1] + seconds * slope[1]
    shoulder_spin, elbow_spin = state[2] + seconds * slope[2], state[3] + seconds * slope[3]
    inertia, coupling = 3.5 + math.cos(elbow), 1.25 + 0.5 * math.cos(elbow)
    bend = 0.5 * math.sin(elbow)
    elbow_load = 0.5 * GRAVITY * math.sin(shoulder + elbow)
    shoulder_load = (
        elbow_load
        + 1.5 * GRAVITY * math.sin(shoulder)
        - bend * elbow_spin * (elbow_spin + 2 * shoulder_spin)
    )
    elbow_rate = (
        torque + coupling / inertia * shoulder_load - bend * shoulder_spin**2 - elbow_load
    ) / (1.25 - coupling**2 / inertia)
    return shoulder_spin, elbow_spin, -(coupling * elbow_rate + shoulder_load) / inertia, elbow_rate


@numba.njit(cache=True)
def _observe(state: np.ndarray, observation: np.ndarray) -> None:
    for joint in range(2):
        observation[2 * joint] = math.cos(state[joint])
        observation[2 * joint + 1] = math.sin(state[joint])
        observation[4 + joint] = state[2 + joint]


@numba.njit(cache=True)
def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observation: np.ndarray
) -> None:
    for index in range(4):
        state[index] = np.float32(rng.uniform(-0.1, 0.1))
    _observe(state, observation)


@numba.njit(cache=True)
def step(
    state: np.ndarray,
    action: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
) -> tuple[float, bool]:
    torque = action[0] - 1
    # One step of fourth-order Runge-Kutta.
    first = _rates(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque)
    second = _rates(state, first, SECONDS / 2, torque)
    third = _rates(state, second, SECONDS / 2, torque)
    fourth = _rates(state, third, SECONDS, torque)
    for i in range(4):
        state[i] += SECONDS / 6 * (first[i] + 2 * second[i] + 2 * third[i] + fourth[i])
    for joint, limit in enumerate((MAX_SHOULDER_SPIN, MAX_ELBOW_SPIN)):
        state[joint] = (state[joint] + math.pi) % math.tau - math.pi
        state[2 + joint] = min(max(state[2 + joint], -limit), limit)
    _observe(state, observation)
    raised = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
    return (0.0 if raised else -1.0), raised


class Acrobot(CompiledEnv):
    def __init__(self) -> None:
        high = np.array([1, 1, 1, 1, MAX_SHOULDER_SPIN, MAX_ELBOW_SPIN], np.float32)
        super().__init__(
            observation_space=spaces.Box(-high, high),
            action_space=spaces.Discrete(3),
            state_size=4,
            reset=reset,
            step=step,
        )
