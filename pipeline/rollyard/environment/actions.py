"""From what a network decides to a member of any action space.

A decision is one row: an index for each choice, then a number for each continuous dimension,
where -1 to 1 spans its bounds. `to_values` maps it to the env's own numbers, and `to_actions`
gives those the structure and dtypes of the space.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollyard.environment.spaces import FieldPath, Leaf, bounds_of, children, field_name, leaves
from rollyard.errors import InputError

# An integer Box with at most this many values per element is a choice; a wider one is rounded.
MAX_BOX_CHOICES = 32
MAX_OUTPUTS = 2**16
# Envs write "no bound" as the largest value of the dtype as often as they write infinity.
_NO_BOUND = 1e30


class Scaling(NamedTuple):
    """value = clip(offset + scale * decision, low, high), rounded where `whole`. All [actions]."""

    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray


class ActionDecoder:
    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        fields = sorted(leaves(space, "action"), key=lambda field: not _is_choice(field[1]))
        self._columns: dict[FieldPath, slice] = {}
        self.size = 0
        parts = [_scaling(leaf) for _, leaf in fields]
        for (path, _), part in zip(fields, parts, strict=True):
            self._columns[path] = slice(self.size, self.size + len(part.low))
            self.size += len(part.low)
        if self.size == 0:
            raise InputError(f"The action space {space} leaves nothing to decide.")
        self.scaling = Scaling(*map(np.concatenate, zip(*parts, strict=True)))
        num_choices = sum(len(bounds_of(leaf)[0]) for _, leaf in fields if _is_choice(leaf))
        # The number of options of each choice.
        self.choices = (self.scaling.high - self.scaling.low + 1)[:num_choices].astype(np.int64)
        self.num_continuous = self.size - num_choices
        self.num_outputs = int(self.choices.sum()) + self.num_continuous
        span = self.scaling.high - self.scaling.low
        self._bounded = np.isclose(span, 2 * self.scaling.scale)
        self._bounded[:num_choices] = True
        if self.num_outputs > MAX_OUTPUTS:
            raise InputError(
                f"The action space needs {self.num_outputs:,} network outputs, past the limit of "
                f"{MAX_OUTPUTS:,}. Split a large Discrete into a MultiDiscrete."
            )

    def to_values(self, decisions: np.ndarray) -> np.ndarray:
        """[rows, actions] decisions to float64 values within the bounds."""
        offset, scale, low, high, whole = self.scaling
        values = np.minimum(np.maximum(offset + scale * decisions, low), high)
        return np.rint(values, out=values, where=whole)

    def to_actions(self, values: np.ndarray) -> Sequence[Any]:
        """[rows, actions] values to one action per row."""
        return self._assemble(self.space, (), values)

    def random_decisions(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Uniform wherever the space is bounded, and normal where it is not."""
        shape = (rows, self.size)
        decisions = np.where(self._bounded, rng.uniform(-1, 1, shape), rng.standard_normal(shape))
        decisions[:, : len(self.choices)] = rng.integers(
            self.choices, size=(rows, len(self.choices))
        )
        return decisions

    def unbounded_fields(self) -> list[str]:
        return [
            field_name("action", path)
            for path, columns in self._columns.items()
            if not self._bounded[columns].all()
        ]

    def _assemble(self, space: Space[Any], path: FieldPath, values: np.ndarray) -> Sequence[Any]:
        if path in self._columns:
            block = values[:, self._columns[path]].astype(space.dtype)
            if isinstance(space, spaces.Discrete):
                actions: list[int] = block[:, 0].tolist()
                return actions
            return [row.reshape(space.shape) for row in block]
        parts = {
            key: self._assemble(part, (*path, key), values) for key, part in children(space) or []
        }
        rows = range(len(values))
        if isinstance(space, spaces.Dict):
            return [{key: part[row] for key, part in parts.items()} for row in rows]
        return [tuple(part[row] for part in parts.values()) for row in rows]


def _is_whole(leaf: Leaf) -> bool:
    return np.dtype(leaf.dtype).kind != "f"


def _is_choice(leaf: Leaf) -> bool:
    if not isinstance(leaf, spaces.Box):
        return True
    low, high = bounds_of(leaf)
    return _is_whole(leaf) and bool((high - low < MAX_BOX_CHOICES).all())


def _scaling(leaf: Leaf) -> Scaling:
    low, high = bounds_of(leaf)
    whole = np.full(len(low), _is_whole(leaf))
    if _is_choice(leaf):
        return Scaling(low, np.ones(len(low)), low, high, whole)
    assert isinstance(leaf, spaces.Box)
    has_low = leaf.bounded_below.ravel() & (low > -_NO_BOUND)
    has_high = leaf.bounded_above.ravel() & (high < _NO_BOUND)
    if _is_whole(leaf):  # an unbounded integer Box reports the ends of its dtype
        has_low &= low > -(2**31)
        has_high &= high < 2**31 - 1
    # A missing bound is imagined two units from the other, or at -1 and 1 when both are missing.
    start = np.where(has_low, low, np.where(has_high, high - 2, -1.0))
    end = np.where(has_high, high, start + 2)
    if _is_whole(leaf):
        low, high = np.maximum(low, -(2.0**53)), np.minimum(high, 2.0**53)
    else:
        low, high = np.where(has_low, low, -np.inf), np.where(has_high, high, np.inf)
    return Scaling((start + end) / 2, (end - start) / 2, low, high, whole)
