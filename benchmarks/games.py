"""The games and the opponent that the multi-agent benchmark adds to PettingZoo and mpe2."""

import functools
import random
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class TwoStepGame(ParallelEnv):
    """From the QMIX paper. The first agent chooses between a sure 7 and a risky game.

    That pays 8 if both then choose 1, 1 if only one does, and otherwise 0.
    """

    def __init__(self) -> None:
        self.metadata, self.possible_agents = {}, ["first", "second"]

    def observation_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3)

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents, self._stage = list(self.possible_agents), 0
        return self._for_both(0), self._for_both({})

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        reward, is_over = [0, 7, [0, 1, 8][sum(actions.values())]][self._stage], self._stage > 0
        if is_over:
            self.agents = []
        else:
            self._stage = 1 + actions["first"]
        return tuple(map(self._for_both, (self._stage, reward, is_over, False, {})))

    def _for_both(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)


class Foraging(ParallelEnv):
    """Level-based foraging, in which each agent is paid the team's reward. All the food pays 1."""

    def __init__(self, name: str = "Foraging-8x8-2p-2f-coop-v3") -> None:
        self._env: Any = gymnasium.make(f"lbforaging:{name}", disable_env_checker=True).unwrapped
        self.metadata = {}
        self.possible_agents = [f"agent_{index}" for index in range(self._env.n_agents)]

    def observation_space(self, agent: str) -> spaces.Box:
        return self._env.observation_space[0]

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._env.action_space[0]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents = list(self.possible_agents)
        observations, _ = self._env.reset(seed=seed)
        return dict(zip(self.agents, observations, strict=True)), {a: {} for a in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        agents = self.agents
        observations, rewards, is_over, _, _ = self._env.step([actions[each] for each in agents])
        # The package reports its time limit as a termination.
        is_cut = bool(is_over and self._env.field.any())
        if is_over:
            self.agents = []
        shared = float(sum(rewards)), bool(is_over and not is_cut), is_cut, {}
        by_agent = dict(zip(agents, observations, strict=True))
        return by_agent, *(dict.fromkeys(agents, each) for each in shared)


def perfect_tic_tac_toe(observation: dict[str, np.ndarray]) -> int:
    """Any of the moves that are best by minimax, so that its games differ."""
    own, other = (
        frozenset(np.flatnonzero(observation["observation"][..., plane]).tolist())
        for plane in range(2)
    )
    values = {move: -_value(other, own | {move}) for move in range(9) if move not in own | other}
    return random.choice([move for move, value in values.items() if value == max(values.values())])


@functools.cache
def _value(own: frozenset[int], other: frozenset[int]) -> int:
    """For the player to move."""
    if any(other.issuperset(line) for line in _LINES):
        return -1
    free = set(range(9)) - own - other
    return max((-_value(other, own | {move}) for move in free), default=0)
