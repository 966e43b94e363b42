"""The searched settings as a unit cube, so that every searcher sees the same plain numbers.

A point has one coordinate from 0 to 1 for each key. Whatever a searcher or a mutation makes of it,
the value that it stands for has the right type and lies in its range.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollyard.config.changes import UNSET, Settings, setting_of
from rollyard.config.distributions import is_number
from rollyard.config.schema import Experiment

Point = dict[str, float]

# How finely a range is divided, at least. It keeps values short enough to read.
_RESOLUTION = 200
_JUST_OUTSIDE = 1e-9


@dataclass(frozen=True)
class Dimension:
    """`values` are the options of a choice, or the two ends of a range."""

    key: str
    kind: str
    values: list[Any]
    start: Any

    @property
    def size(self) -> int | None:
        """The number of values, unless they are continuous."""
        if self.kind == "int_uniform":
            return int(self.values[1] - self.values[0] + 1)
        return len(self.values) if self.kind == "choice" else None

    @property
    def is_ordered(self) -> bool:
        """Whether near coordinates mean near values."""
        values = self.values
        return all(map(is_number, values)) and values in (sorted(values), sorted(values)[::-1])

    @property
    def options(self) -> Iterator[float]:
        """The coordinate of each value, where they can be counted."""
        size = self.size or 0
        return ((index + 0.5) / size for index in range(size))

    @property
    def start_coordinate(self) -> float:
        """Just outside the cube if the starting value is not among those searched."""
        start = self.start
        if self.kind == "choice":
            pairs = zip(self.values, self.options, strict=True)
            return next((at for value, at in pairs if _same(value, start)), -_JUST_OUTSIDE)
        low, high = self.values
        if not is_number(start) or start < low or (self.size and start % 1):
            return -_JUST_OUTSIDE
        if start > high:
            return 1 + _JUST_OUTSIDE
        if self.size:
            return float((start - low + 0.5) / self.size)
        if self.kind == "log_uniform":
            return math.log(start / low) / math.log(high / low)
        return float((start - low) / (high - low))

    def value_at(self, coordinate: float) -> Any:
        if coordinate == self.start_coordinate:
            return self.start
        coordinate = min(max(coordinate, 0.0), 1.0)
        if self.size:
            index = min(int(coordinate * self.size), self.size - 1)
            return self.values[index] if self.kind == "choice" else self.values[0] + index
        low, high = self.values
        value, width = low + coordinate * (high - low), high - low
        if self.kind == "log_uniform":
            value = low * (high / low) ** coordinate
            width = value * math.log(high / low)
        digits = -math.floor(math.log10(width / _RESOLUTION))
        return float(min(max(round(value, digits), low), high))


class Space:
    """Its axes are named x0, x1, ...: Tune would read meaning into the user's keys."""

    def __init__(self, experiment: Experiment, space: Mapping[str, Mapping[str, Any]]) -> None:
        self.axes = {
            f"x{index}": Dimension(key, kind, values, setting_of(experiment, key))
            for index, (key, entry) in enumerate(space.items())
            for kind, values in entry.items()
        }

    @property
    def start(self) -> Point:
        return {axis: dimension.start_coordinate for axis, dimension in self.axes.items()}

    @property
    def holds_start(self) -> bool:
        return all(0 <= coordinate <= 1 for coordinate in self.start.values())

    @property
    def size(self) -> float:
        """The number of points, the start among them."""
        sizes = (dimension.size or math.inf for dimension in self.axes.values())
        return math.prod(sizes) + (0 if self.holds_start else 1)

    def grid(self) -> list[Point]:
        """Every point but the start."""
        corners = itertools.product(*(dimension.options for dimension in self.axes.values()))
        points, start = (dict(zip(self.axes, at, strict=True)) for at in corners), self.start
        return [point for point in points if point != start]

    def settings_at(self, point: Mapping[str, float]) -> Settings:
        values = {each.key: each.value_at(point[axis]) for axis, each in self.axes.items()}
        return {key: value for key, value in values.items() if value is not UNSET}


def _same(first: Any, second: Any) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)
