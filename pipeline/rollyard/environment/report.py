"""What a batch of envs finds out beside the steps: notices, `info` values and episodes."""

import copy
import math
import numbers
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.core.records import Progress

_WINDOW = 100
_LONGEST_ARRAY = 64
_NO_RANGE = math.inf, -math.inf

# A return and a length.
Episode = tuple[float, int]


@dataclass
class EnvReport:
    masked: bool = False
    # By subject, so that each is said once however many envs meet it.
    notices: dict[str, str] = field(default_factory=dict)
    # The sum and the count of each `info` metric.
    tallies: dict[str, tuple[float, int]] = field(default_factory=dict)
    reward_range: tuple[float, float] = _NO_RANGE

    def note(self, subject: str, text: str) -> None:
        self.notices.setdefault(subject, text)

    def count_info(self, keys: Sequence[str], info: Any, ends_episode: bool) -> None:
        for key in keys:
            if (value := look_up(info, key)) is None:
                continue
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if not isinstance(value, numbers.Real):
                text = f"info_metrics: {key} is a {type(value).__name__}, and only numbers count."
                self.note(f"info {key}", text)
            elif math.isfinite(value):
                self._count(f"{key}/mean", float(value), 1)
                if ends_episode:
                    self._count(f"{key}/at_end", float(value), 1)

    def count_column(self, key: str, values: np.ndarray, ends_episode: np.ndarray) -> None:
        """`count_info`, for one key's numbers in many steps."""
        is_finite = np.isfinite(values)
        for name, counted in (("mean", is_finite), ("at_end", is_finite & ends_episode)):
            if count := int(np.count_nonzero(counted)):
                self._count(f"{key}/{name}", float(values[counted].sum()), count)

    def count_rewards(self, lowest: float, highest: float) -> None:
        self.reward_range = min(self.reward_range[0], lowest), max(self.reward_range[1], highest)

    def absorb(self, other: "EnvReport") -> None:
        self.count_rewards(*other.reward_range)
        self.masked |= other.masked
        self.notices = other.notices | self.notices
        for name, (total, count) in other.tallies.items():
            self._count(name, total, count)

    def progress(self, env_steps: int, metrics: dict[str, float]) -> Progress:
        """A point of the curve, with what has been found since the last one."""
        tallies, self.tallies = self.tallies, {}
        means = {f"info/{name}": total / count for name, (total, count) in tallies.items()}
        (lowest, highest), self.reward_range = self.reward_range, _NO_RANGE
        if lowest <= highest:
            metrics = metrics | {"train/reward_min": lowest, "train/reward_max": highest}
        return Progress(env_steps, metrics | means, dict(self.notices))

    def _count(self, name: str, total: float, count: int) -> None:
        old_total, old_count = self.tallies.get(name, (0.0, 0))
        self.tallies[name] = old_total + total, old_count + count


def flat_info(info: Any, keys: Sequence[str] | None) -> dict[str, Any]:
    """A copy of those keys of one step's `info`, or of all, where they hold a number or text.

    A nested key has dots in its name, and a short array is a list.
    """
    values = _all_in(info) if keys is None else {key: look_up(info, key) for key in keys}
    flat = {}
    for key, value in values.items():
        if isinstance(value, np.ndarray | np.generic) and 0 < value.size <= _LONGEST_ARRAY:
            flat[key] = value.item() if value.size == 1 else value.tolist()
        elif isinstance(value, bool | int | float | str):
            flat[key] = value
    return flat


def costs_in(info: Any, keys: Sequence[str]) -> list[float]:
    """The numbers under those keys of one step's `info`, and zero where there is none."""
    values = flat_info(info, keys)
    return [value if isinstance(value := values.get(key), int | float) else 0.0 for key in keys]


def plain_copy(info: Any) -> dict[str, Any]:
    """A copy of one step's `info` in its own form, without long arrays and other objects."""
    kept: dict[str, Any] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            kept[key] = plain_copy(value)
        elif isinstance(value, numbers.Number | np.generic | str | None):
            kept[key] = value
        elif isinstance(value, np.ndarray | list | tuple):
            size = value.size if isinstance(value, np.ndarray) else len(value)
            if size <= _LONGEST_ARRAY:
                kept[key] = copy.deepcopy(value)
    return kept


def _all_in(info: Any, prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        name = f"{prefix}{key}"
        values |= _all_in(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return values


def never_counted(key: str) -> str:
    return f"info_metrics: no step's info had a number under {key}."


def look_up(info: Any, key: str) -> Any:
    """A dot in `key` may be part of a name, or lead into a nested dict."""
    if not isinstance(info, Mapping):
        return None
    first, dot, rest = key.partition(".")
    return look_up(info.get(first), rest) if dot and key not in info else info.get(key)


class EpisodeSums:
    def __init__(self, envs: int) -> None:
        self._returns, self._lengths = np.zeros(envs), np.zeros(envs, np.int64)

    def add(
        self, rewards: np.ndarray, is_transition: np.ndarray, ended: np.ndarray
    ) -> list[Episode]:
        """One step of each env. Returns the episodes that it ends."""
        self._returns += rewards * is_transition
        self._lengths += is_transition
        if not ended.any():
            return []
        returns, lengths = self._returns[ended].tolist(), self._lengths[ended].tolist()
        self._returns[ended] = self._lengths[ended] = 0
        return list(zip(returns, lengths, strict=True))


class RecentEpisodes:
    def __init__(
        self, count: int = 0, latest: Iterable[Episode] = (), window: int = _WINDOW
    ) -> None:
        self.count, self.latest, self.window = count, deque(latest, window), window

    def extend(self, episodes: list[Episode]) -> None:
        self.count += len(episodes)
        self.latest.extend(episodes)

    def metrics(self) -> dict[str, float]:
        return episode_metrics(list(self.latest)) | {"train/episodes": self.count}

    def arguments(self) -> dict[str, Any]:
        """The arguments that make this object again, in a form that JSON can hold."""
        return {"count": self.count, "latest": list(self.latest)}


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
