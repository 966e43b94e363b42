"""Advertisers that bid for a day's impressions, each from a budget of its own.

Each impression has a private value to each of them. The highest bid wins and is paid, and the
winner's reward is that value less the bid. An advertiser whose budget is spent leaves for the day.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LEAST_BID = 0.02


class AdAuction(ParallelEnv):
    """An observation is the value, the budget left, the impressions left, the last price and the
    number of rivals left. An action is the share of the value to bid.
    """

    def __init__(self, advertisers: int = 3, impressions: int = 30, budget: float = 2.5) -> None:
        self.metadata = {"name": "ad_auction"}
        self.possible_agents = [f"advertiser_{index}" for index in range(advertisers)]
        self.impressions, self.budget = impressions, budget
        highest = np.array([1, budget, impressions, 1, advertisers - 1], np.float32)
        self._observation_space = spaces.Box(np.zeros_like(highest), highest)
        self._action_space = spaces.Box(0, 1, (1,))
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Box:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Box:
        return self._action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._budgets = dict.fromkeys(self.agents, self.budget)
        self._left, self._price = self.impressions, 0.0
        return self._next_impression(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, np.ndarray]) -> tuple[dict[str, Any], ...]:
        bidders = self.agents
        bids = {
            agent: min(float(actions[agent][0]) * self._values[agent], self._budgets[agent])
            for agent in bidders
        }
        winner = max(bidders, key=lambda agent: (bids[agent], self._values[agent]))
        rewards, self._price = dict.fromkeys(bidders, 0.0), 0.0
        if bids[winner] >= LEAST_BID:
            self._price = bids[winner]
            self._budgets[winner] -= self._price
            rewards[winner] = self._values[winner] - self._price
        self._left -= 1
        ended = {agent: not self._left or self._budgets[agent] < LEAST_BID for agent in bidders}
        self.agents = [agent for agent in bidders if not ended[agent]]
        infos = {agent: {"budget_left": self._budgets[agent]} for agent in bidders}
        return self._next_impression(), rewards, ended, dict.fromkeys(bidders, False), infos

    def _next_impression(self) -> dict[str, np.ndarray]:
        values = self._rng.random(len(self.possible_agents)).tolist()
        self._values = dict(zip(self.possible_agents, values, strict=True))
        shared = self._left, self._price, max(len(self.agents) - 1, 0)
        return {
            agent: np.array([value, self._budgets[agent], *shared], np.float32)
            for agent, value in self._values.items()
        }


def paced_shading(observation: np.ndarray) -> np.ndarray:
    """The equilibrium bid of a first-price auction, lowered where the budget would not last.

    With n bidders of uniform values, that bid is (n - 1) / n of the value. A bidder then wins one
    impression in n, whose value is n / (n + 1) on average.
    """
    _, budget, left, _, rivals = observation.tolist()
    affordable = budget * (rivals + 2) / left
    return np.array([min(max(rivals / (rivals + 1), 0.2), affordable)], np.float32)
