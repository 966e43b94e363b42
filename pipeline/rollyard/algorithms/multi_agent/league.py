"""The past versions that a policy plays against, and how often it meets each.

This is prioritised fictitious self-play (Vinyals et al., 2019, doi:10.1038/s41586-019-1724-z).
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollyard.nn.network import Snapshot

# The version that is being trained. A past one goes by the env steps that it was trained for.
LATEST = -1
# In this share of the episodes the latest version plays every side.
_LATEST_SHARE = 0.5
# A win rate is a mean over about this many of the latest games.
_GAMES_REMEMBERED = 100
# It keeps a version that is always beaten in play, so that forgetting how to beat it shows.
_LEAST_WEIGHT = 0.01


class Opponents(NamedTuple):
    """What sampling needs of a league."""

    versions: dict[int, list[Snapshot]]  # one for each policy
    probabilities: np.ndarray

    def draw(self, rng: np.random.Generator) -> int:
        if not self.versions or rng.random() < _LATEST_SHARE:
            return LATEST
        index = self.probabilities.cumsum()[:-1].searchsorted(rng.random(), "right")
        return list(self.versions)[index]


@dataclass
class League:
    versions: dict[int, list[Snapshot]] = field(default_factory=dict)
    # Of the latest version against each past one. A draw counts half.
    win_rates: dict[int, float] = field(default_factory=dict)
    games: dict[int, int] = field(default_factory=dict)

    def add(self, version: int, snapshots: list[Snapshot], most: int) -> None:
        """When it is full, the version that is beaten most often makes room."""
        while len(self.versions) >= most:
            weakest = max(self.win_rates, key=self.win_rates.__getitem__)
            del self.versions[weakest], self.win_rates[weakest], self.games[weakest]
        self.versions[version], self.win_rates[version], self.games[version] = snapshots, 0.5, 1

    def record(self, version: int, outcome: float) -> None:
        if version in self.versions:
            self.games[version] += 1
            share = 1 / min(self.games[version], _GAMES_REMEMBERED)
            self.win_rates[version] += share * (outcome - self.win_rates[version])

    def opponents(self) -> Opponents:
        weights = (1 - np.array(list(self.win_rates.values()))) ** 2 + _LEAST_WEIGHT
        return Opponents(dict(self.versions), weights / weights.sum())

    def metrics(self) -> dict[str, float]:
        if not (rates := list(self.win_rates.values())):
            return {}
        return {
            "league/size": len(rates),
            "league/win_rate_mean": sum(rates) / len(rates),
            "league/win_rate_min": min(rates),
        }
