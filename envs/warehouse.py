"""Robots that carry orders from the shelves of a warehouse to one packing station.

A robot picks an order up by reaching its cell, and a new order then appears elsewhere. No two fit
into one cell, so they must share out the orders and make way at the station. Each pick and each
delivery pays the whole team 1. It is a compiled env, and from Python a PettingZoo Parallel one.
"""

import numba
import numpy as np
from gymnasium import spaces

from rollyard import CompiledParallelEnv

ORDERS = 4
# To wait, and then to go left, right, down and up.
MOVES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
# Where the parts of an observation start: whether it is loaded, which moves are blocked, the way
# to the station, and for each order from the nearest on, the way there and how many cells sooner
# another free robot could be there. Then the way to each other robot, and whether that is loaded.
LOADED, BLOCKED, STATION, NEAREST_ORDER = 0, 1, 5, 7
OTHERS = NEAREST_ORDER + 3 * ORDERS


@numba.njit
def _parts(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of x, y and its load for each robot, and one of x and y for each order."""
    return state[2 * ORDERS :].reshape(-1, 3), state[: 2 * ORDERS].reshape(-1, 2)


@numba.njit
def _who_is_at(things: np.ndarray, x: float, y: float) -> int:
    for index in range(len(things)):
        if things[index, 0] == x and things[index, 1] == y:
            return index
    return -1


@numba.njit
def _is_blocked(robots: np.ndarray, x: float, y: float, side: float) -> bool:
    return not (0 <= x < side and 0 <= y < side) or _who_is_at(robots, x, y) >= 0


@numba.njit
def _place(state: np.ndarray, thing: np.ndarray, side: int, rng: np.random.Generator) -> None:
    """On a free cell of the shelves, which are all the rows but the station's."""
    robots, orders = _parts(state)
    while True:
        x, y = rng.integers(0, side), rng.integers(1, side)
        if _who_is_at(robots, x, y) < 0 and _who_is_at(orders, x, y) < 0:
            thing[0], thing[1] = x, y
            return


@numba.njit
def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(abs(one[0] - other[0]) + abs(one[1] - other[1]))


@numba.njit
def _observe(state: np.ndarray, side: int, observations: np.ndarray) -> None:
    robots, orders = _parts(state)
    for index, robot in enumerate(robots):
        row, x, y = observations[index], robot[0], robot[1]
        row[LOADED], row[STATION], row[STATION + 1] = robot[2], side // 2 - x, -y
        for move in range(1, len(MOVES)):
            to_x, to_y = x + MOVES[move, 0], y + MOVES[move, 1]
            row[BLOCKED + move - 1] = _is_blocked(robots, to_x, to_y, side)
        distances = np.array([_distance(robot, order) for order in orders])
        for rank, nearest in enumerate(np.argsort(distances)):
            order, column, lead = orders[nearest], NEAREST_ORDER + 3 * rank, 0.0
            for other in robots:
                if not other[2]:
                    lead = max(lead, distances[nearest] - _distance(other, order))
            row[column], row[column + 1], row[column + 2] = order[0] - x, order[1] - y, lead
        distances = np.array([_distance(robot, other) for other in robots])
        for rank, nearest in enumerate(np.argsort(distances)[1:]):
            other, column = robots[nearest], OTHERS + 3 * rank
            row[column], row[column + 1], row[column + 2] = other[0] - x, other[1] - y, other[2]


def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observations: np.ndarray
) -> None:
    side, (robots, orders) = int(parameters[0]), _parts(state)
    for robot in robots:
        _place(state, robot, side, rng)
    for order in orders:
        _place(state, order, side, rng)
    _observe(state, side, observations)


def step(
    state: np.ndarray,
    actions: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observations: np.ndarray,
    rewards: np.ndarray,
) -> bool:
    side, (robots, orders) = int(parameters[0]), _parts(state)
    first = rng.integers(0, len(robots))  # to move, where two want the same cell
    for turn in range(len(robots)):
        index = (first + turn) % len(robots)
        robot, move = robots[index], MOVES[int(actions[index, 0])]
        x, y = robot[0] + move[0], robot[1] + move[1]
        if not _is_blocked(robots, x, y, side):
            robot[0], robot[1] = x, y
        order = _who_is_at(orders, robot[0], robot[1])
        if robot[2] and robot[0] == side // 2 and robot[1] == 0:
            robot[2] = 0
            rewards += 1
        elif not robot[2] and order >= 0:
            robot[2] = 1
            rewards += 1
            _place(state, orders[order], side, rng)
    _observe(state, side, observations)
    return False


class Warehouse(CompiledParallelEnv):
    def __init__(self, robots: int = 4, side: int = 7, steps: int = 100) -> None:
        if robots + ORDERS >= side * (side - 1):
            raise ValueError(f"{robots} robots do not fit on a side of {side}. Make it longer.")
        super().__init__(
            agents=[f"robot_{index}" for index in range(robots)],
            observation_space=spaces.Box(-2 * side, 2 * side, (OTHERS + 3 * (robots - 1),)),
            action_space=spaces.Discrete(len(MOVES)),
            state_size=2 * ORDERS + 3 * robots,
            reset=reset,
            step=step,
            parameters=[side],
            max_episode_steps=steps,
        )


class NearestOrder:
    """The usual dispatch: take a shortest way to the nearest order, and then to the station.

    Where every such way is blocked it moves at random, so that two robots never wait for ever.
    """

    def __init__(self) -> None:
        self._rng: np.random.Generator | None = None

    def __call__(self, observation: np.ndarray) -> int:
        self._rng = self._rng or np.random.default_rng(observation.view(np.uint32))
        goal = observation[STATION if observation[LOADED] else NEAREST_ORDER :][:2]
        free = [0] + [move for move in range(1, len(MOVES)) if not observation[BLOCKED + move - 1]]
        best = max(free, key=lambda move: MOVES[move] @ goal)
        return best if best else int(self._rng.choice(free))
