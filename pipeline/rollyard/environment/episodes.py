"""Counting training episodes as they end, in the env's own rewards."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

_WINDOW = 100

# A return and a length.
Episode = tuple[float, int]


class EpisodeSums:
    def __init__(self, envs: int) -> None:
        self._returns, self._lengths = np.zeros(envs), np.zeros(envs, np.int64)

    def add(self, rewards: np.ndarray, real: np.ndarray, ended: np.ndarray) -> list[Episode]:
        """One step of each env. Gives the episodes that it ends."""
        self._returns += rewards * real
        self._lengths += real
        if not ended.any():
            return []
        found = list(zip(self._returns[ended].tolist(), self._lengths[ended].tolist(), strict=True))
        self._returns[ended] = self._lengths[ended] = 0
        return found


class RecentEpisodes:
    def __init__(self, count: int = 0, latest: Iterable[Episode] = ()) -> None:
        self.count, self._latest = count, deque(latest, _WINDOW)

    def extend(self, episodes: list[Episode]) -> None:
        self.count += len(episodes)
        self._latest.extend(episodes)

    def metrics(self) -> dict[str, float]:
        return episode_metrics(list(self._latest)) | {"train/episodes": self.count}

    def arguments(self) -> dict[str, Any]:
        """That make it again, as JSON can hold them."""
        return {"count": self.count, "latest": list(self._latest)}


def episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    returns, lengths = np.transpose(episodes)
    return {
        "train/return_mean": float(returns.mean()),
        "train/return_min": float(returns.min()),
        "train/return_max": float(returns.max()),
        "train/episode_length_mean": float(lengths.mean()),
        "train/episodes": len(episodes),
    }
