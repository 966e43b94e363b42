"""The travelling salesman, one city at a time, with the optimum and the nearest-neighbour rule."""

import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from scipy.optimize import LinearConstraint, milp
from scipy.sparse.csgraph import connected_components


class Tour(gymnasium.Env):
    """Cities are complex numbers in the unit square, and the tour starts and ends at the first.

    An unvisited city shows where it lies from the present one, along the way home and across it,
    and its distances from both.
    """

    def __init__(self, cities: int = 20) -> None:
        left = spaces.Sequence(spaces.Box(-2.0, 2.0, (4,)), stack=True)
        self.observation_space = spaces.Dict(cities=left, home=spaces.Box(0.0, 2.0, (1,)))
        self.action_space = spaces.Discrete(cities - 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cities = self.np_random.random((self.action_space.n + 1, 2)) @ [1, 1j]
        self.here, self.left = self.cities[0], self.cities[1:]
        return self._seen(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        length, self.here = abs(self.left[action] - self.here), self.left[action]
        self.left = np.concatenate([self.left[:action], self.left[action + 1 :]])
        length += 0 if len(self.left) else abs(self.cities[0] - self.here)
        return self._seen(), -length, not len(self.left), False, {}

    def _seen(self) -> dict[str, np.ndarray]:
        home = self.cities[0] - self.here
        turned = (self.left - self.here) * np.exp(-1j * np.angle(home))
        columns = turned.real, turned.imag, abs(turned), abs(self.left - self.cities[0])
        return {"cities": np.array(columns, np.float32).T, "home": np.float32([abs(home)])}


def nearest(observation: dict[str, np.ndarray]) -> int:
    return int(observation["cities"][:, 2].argmin())


def shortest_length(cities: np.ndarray) -> float:
    """Exact: an integer program, to which each subtour that it finds adds a constraint."""
    ends = np.array(list(itertools.combinations(range(len(cities)), 2)))
    lengths = abs(cities[ends[:, 0]] - cities[ends[:, 1]])
    rules = [LinearConstraint((ends == np.arange(len(cities))[:, None, None]).any(axis=2), 2, 2)]
    while True:
        solved = milp(lengths, constraints=rules, integrality=1, bounds=(0, 1))
        joined = np.zeros((len(cities), len(cities)))
        joined[tuple(ends[solved.x > 0.5].T)] = 1
        count, labels = connected_components(joined, directed=False)
        if count == 1:
            return float(solved.fun)
        for part in labels == np.arange(count)[:, None]:
            rules.append(LinearConstraint(part[ends].all(axis=1), 0, part.sum() - 1))
