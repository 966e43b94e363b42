"""A battery that trades power at hourly prices, and wears as it does.

The prices are generated, for 2024 and 2025. In 2025 solar panels make power cheap around noon, and
nights are no longer cheap, so a policy that has only learned the clock of 2024 earns little.
"""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SELL, WAIT, BUY = -1, 0, 1
FIRST_DAY, DAYS = np.datetime64("2024-01-01"), 366 + 365
EPISODE_HOURS = 72
EFFICIENCY = 0.9  # of a round trip


@functools.cache
def prices() -> np.ndarray:
    """[hours], per MWh. To trade on real prices, read your own table here."""
    rng, hours = np.random.default_rng(0), np.arange(24 * DAYS)

    def peak(hour: float, width: float) -> np.ndarray:
        return np.exp(-(((hours % 24 - hour) / width) ** 2))

    in_2024 = 25 * peak(12, 3) + 35 * peak(19, 2) - 25 * peak(3, 3)
    in_2025 = -40 * peak(13, 3) + 35 * peak(21, 2) + 20 * peak(5, 3)
    weather = np.convolve(rng.normal(0, 1.2, len(hours)), np.ones(48), "same")
    daily = np.where(hours < 24 * 366, in_2024, in_2025)
    return np.clip(70 + daily + weather + rng.normal(0, 5, len(hours)), 1, 300)


class Battery(gymnasium.Env[dict[str, Any], int]):
    """An episode is three days between `start` and `end`. Each hour it may trade 1 MWh."""

    def __init__(
        self,
        start: str = "2024-01-02",
        end: str = "2025-01-01",
        capacity: int = 4,
        wear_cost: float = 0.0,
    ) -> None:
        first, last = (
            int((np.datetime64(day, "D") - FIRST_DAY).astype(int)) for day in (start, end)
        )
        # The first day serves only as the past of the second.
        self.first_hours = range(24 * max(first, 1), 24 * min(last, DAYS) - EPISODE_HOURS, 24)
        if not self.first_hours:
            raise ValueError(f"from {start} to {end} there are not four days of 2024 or 2025")
        self.capacity, self.wear_cost = capacity, wear_cost
        self.observation_space = spaces.Dict(
            charge=spaces.Discrete(capacity + 1),
            hour=spaces.Discrete(24),
            price=spaces.Box(0, 300, ()),
            usual_price=spaces.Box(0, 300, ()),  # the mean of the last 24 hours
        )
        self.action_space = spaces.Discrete(3, start=SELL)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.now = self.first_hours[self.np_random.integers(len(self.first_hours))]
        self.end, self.charge = self.now + EPISODE_HOURS, 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        price = float(prices()[self.now])
        traded = min(max(int(action), -self.charge), self.capacity - self.charge)
        profit = -traded * price * (EFFICIENCY if traded == SELL else 1)
        wear = abs(traded) / (2 * self.capacity)  # in full cycles
        self.charge, self.now = self.charge + traded, self.now + 1
        info = {"profit": profit, "wear": wear, "price": price, "charge": self.charge}
        return self._observe(), profit - self.wear_cost * wear, False, self.now == self.end, info

    def _observe(self) -> dict[str, Any]:
        return {
            "charge": self.charge,
            "hour": self.now % 24,
            "price": np.array(prices()[self.now], np.float32),
            "usual_price": np.array(prices()[self.now - 24 : self.now].mean(), np.float32),
        }


def buy_low_sell_high(observation: dict[str, Any]) -> int:
    """The heuristic. It never looks at the clock."""
    ratio = observation["price"] / observation["usual_price"]
    if ratio < 0.8:
        return BUY
    return SELL if ratio > 1.2 else WAIT
