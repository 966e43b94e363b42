"""A family of Bernoulli bandits, for `meta`. Each reset draws how often each arm pays."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Bandit(gymnasium.Env[int, int]):
    def __init__(self, arms: int = 5, pulls: int = 10) -> None:
        self.observation_space, self.action_space = spaces.Discrete(1), spaces.Discrete(arms)
        self._arms, self._pulls = arms, pulls

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._chances, self._left = self.np_random.random(self._arms).tolist(), self._pulls
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self._left -= 1
        reward = float(self.np_random.random() < self._chances[action])
        return 0, reward, self._left == 0, False, {}


class Thompson:
    """It draws each arm's chance from what it has seen of it, and pulls the highest."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(np.random.randint(2**31))  # noqa: NPY002
        self._counts: np.ndarray | None = None  # each arm's failures and successes, plus one

    def __call__(self, observation: dict[str, Any], action_mask: np.ndarray) -> int:
        if self._counts is None:
            self._counts = np.ones((len(action_mask), 2))
        else:
            self._counts[observation["last_action"], int(observation["last_reward"][0])] += 1
        return self.choose(*self._counts.T)

    def choose(self, failures: np.ndarray, successes: np.ndarray) -> int:
        return int(self.rng.beta(successes, failures).argmax())


class EpsilonGreedy(Thompson):
    """It pulls the arm with the best estimate, which starts at a half, and sometimes any arm."""

    epsilon = 0.1

    def choose(self, failures: np.ndarray, successes: np.ndarray) -> int:
        if self.rng.random() < self.epsilon:
            return int(self.rng.integers(len(failures)))
        return int((successes / (successes + failures)).argmax())
