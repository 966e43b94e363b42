"""Agents that are to cover as many landmarks without colliding (Lowe et al., 2017).

The state has a row of x, y and the two speeds for each agent, and then x and y of each landmark.
"""

import math

import numba
import numpy as np
from gymnasium import spaces

from rollyard.environment.compiled import CompiledParallelEnv

SECONDS, DAMPING, THRUST = 0.1, 0.25, 5.0
DIAMETER, STIFFNESS, SOFTNESS = 0.3, 100.0, 1e-3


@numba.njit(cache=True)
def _observe(state: np.ndarray, observations: np.ndarray) -> None:
    """Own speed and place, and from there each landmark and each other agent. The rest is zero."""
    count = len(observations)
    for agent in range(count):
        row, x, y = observations[agent], state[4 * agent], state[4 * agent + 1]
        row[0], row[1], row[2], row[3] = state[4 * agent + 2], state[4 * agent + 3], x, y
        column = 4
        for thing in range(2 * count):
            if thing != count + agent:
                at = 4 * count + 2 * thing if thing < count else 4 * (thing - count)
                row[column], row[column + 1] = state[at] - x, state[at + 1] - y
                column += 2


@numba.njit(cache=True)
def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observations: np.ndarray
) -> None:
    count = len(observations)
    for agent in range(count):
        state[4 * agent], state[4 * agent + 1] = rng.uniform(-1.0, 1.0), rng.uniform(-1.0, 1.0)
    for i in range(4 * count, 6 * count):
        state[i] = rng.uniform(-1.0, 1.0)
    _observe(state, observations)


@numba.njit(cache=True)
def _distance(state: np.ndarray, one: int, other: int) -> float:
    return math.sqrt((state[one] - state[other]) ** 2 + (state[one + 1] - state[other + 1]) ** 2)


@numba.njit(cache=True)
def _thrust(action: np.ndarray, axis: int) -> float:
    """The five options are to wait, and then back and forth along each axis."""
    back, forth = 2 * axis + 1, 2 * axis + 2
    if len(action) > 1:
        return float(THRUST * (action[forth] - action[back]))
    return THRUST * (int(action[0] == forth) - int(action[0] == back))


@numba.njit(cache=True)
def step(
    state: np.ndarray,
    actions: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observations: np.ndarray,
    rewards: np.ndarray,
) -> bool:
    count, local_ratio = len(observations), parameters[0]
    moves = np.empty((count, 2))
    for agent in range(count):
        for axis in range(2):
            force = _thrust(actions[agent], axis)
            for other in range(count):
                distance = _distance(state, 4 * agent, 4 * other)
                if other != agent and distance < DIAMETER + 50 * SOFTNESS:
                    overlap = SOFTNESS * np.logaddexp(0.0, (DIAMETER - distance) / SOFTNESS)
                    away = (state[4 * agent + axis] - state[4 * other + axis]) / distance
                    force += STIFFNESS * overlap * away
            speed = state[4 * agent + 2 + axis]
            moves[agent, axis] = speed * SECONDS
            state[4 * agent + 2 + axis] = speed * (1 - DAMPING) + force * SECONDS
    for agent in range(count):
        state[4 * agent] += moves[agent, 0]
        state[4 * agent + 1] += moves[agent, 1]
    uncovered = 0.0
    for landmark in range(4 * count, 6 * count, 2):
        nearest = math.inf
        for agent in range(count):
            nearest = min(nearest, _distance(state, 4 * agent, landmark))
        uncovered += nearest
    for agent in range(count):
        collisions = 0
        for other in range(count):
            collisions += other != agent and _distance(state, 4 * agent, 4 * other) < DIAMETER
        rewards[agent] = -(1 - local_ratio) * uncovered - local_ratio * collisions
    _observe(state, observations)
    return False


class SimpleSpread(CompiledParallelEnv):
    def __init__(
        self,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = False,
    ) -> None:
        super().__init__(
            agents=[f"agent_{index}" for index in range(N)],
            observation_space=spaces.Box(-np.inf, np.inf, (6 * N,)),
            action_space=spaces.Box(0, 1, (5,)) if continuous_actions else spaces.Discrete(5),
            state_size=6 * N,
            reset=reset,
            step=step,
            parameters=[local_ratio],
            max_episode_steps=max_cycles,
        )
