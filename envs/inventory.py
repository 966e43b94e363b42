"""Inventory control with a lead time and lost sales, and the base-stock rule to beat.

rollyard train tuning/inventory.yaml
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]
MAX_ORDER = 15


class Inventory(gymnasium.Env[Observation, np.int64]):
    """Each day: order, sell what is in stock, pay for what is left over and for what was missed.

    An order can be sold `lead_time` days later. The reward is minus the day's cost.
    """

    def __init__(
        self,
        lead_time: int = 4,
        mean_demand: float = 5.0,
        holding_cost: float = 1.0,
        lost_sale_cost: float = 9.0,
        days: int = 200,
    ) -> None:
        if lead_time < 1:
            raise ValueError(f"lead_time must be at least 1 day, not {lead_time}")
        self.lead_time, self.mean_demand, self.days = lead_time, mean_demand, days
        self.holding_cost, self.lost_sale_cost = holding_cost, lost_sale_cost
        self.observation_space = spaces.Dict(
            on_hand=spaces.Box(0, np.inf, (1,)),
            on_order=spaces.Box(0, MAX_ORDER, (lead_time - 1,)),  # the next to arrive is first
        )
        self.action_space = spaces.Discrete(MAX_ORDER + 1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        usual = min(round(self.mean_demand), MAX_ORDER)
        self.day, self.on_hand, self.on_order = 0, 2 * usual, [usual] * (self.lead_time - 1)
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        demand = int(self.np_random.poisson(self.mean_demand))
        left, lost = max(self.on_hand - demand, 0), max(demand - self.on_hand, 0)
        cost = self.holding_cost * left + self.lost_sale_cost * lost
        self.on_order.append(int(action))
        self.on_hand = left + self.on_order.pop(0)
        self.day += 1
        # The business goes on after the last day, so this is a truncation and not an end.
        return self._observe(), -cost, False, self.day == self.days, {"lost_sales": lost}

    def _observe(self) -> Observation:
        return {
            "on_hand": np.array([self.on_hand], np.float32),
            "on_order": np.array(self.on_order, np.float32),
        }


def base_stock(observation: Observation, level: int = 28) -> int:
    """Order up to a fixed level. No other level does better with the default settings."""
    position = observation["on_hand"][0] + observation["on_order"].sum()
    return int(np.clip(level - position, 0, MAX_ORDER))
