"""What a batch of envs finds out beside the steps themselves."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class EnvReport:
    masked: bool = False
    # By subject, so that each is said once however many envs meet it.
    notices: dict[str, str] = field(default_factory=dict)
    # The sum and the count of each `info` metric.
    tallies: dict[str, tuple[float, int]] = field(default_factory=dict)

    def note(self, subject: str, text: str) -> None:
        self.notices.setdefault(subject, text)

    def count_info(self, keys: Sequence[str], info: Any, ends_episode: bool) -> None:
        for key in keys:
            if (value := _look_up(info, key)) is None:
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

    def absorb(self, other: "EnvReport") -> None:
        self.masked |= other.masked
        self.notices = other.notices | self.notices
        for name, (total, count) in other.tallies.items():
            self._count(name, total, count)

    def take_means(self) -> dict[str, float]:
        """Of what was counted since the last call."""
        tallies, self.tallies = self.tallies, {}
        return {name: total / count for name, (total, count) in tallies.items()}

    def _count(self, name: str, total: float, count: int) -> None:
        old_total, old_count = self.tallies.get(name, (0.0, 0))
        self.tallies[name] = old_total + total, old_count + count


def never_counted(key: str) -> str:
    return f"info_metrics: no step's info had a number under {key}."


def _look_up(info: Any, key: str) -> Any:
    """A dot in `key` may be part of a name, or lead into a nested dict."""
    if not isinstance(info, Mapping):
        return None
    first, dot, rest = key.partition(".")
    return _look_up(info.get(first), rest) if dot and key not in info else info.get(key)
