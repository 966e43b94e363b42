"""A constant in the reward, as where every step has a running cost."""

from typing import SupportsFloat

import gymnasium


class FixedCost(gymnasium.RewardWrapper):
    def reward(self, reward: SupportsFloat) -> float:
        return float(reward) - 100
