"""Any observation as one flat float32 row: Box fields as they are, discrete ones one-hot."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollyard.environment.spaces import FieldPath, Leaf, bounds_of, field_name, leaves, size_of
from rollyard.errors import InputError

MAX_FEATURES = 2**20


class ObservationError(ValueError):
    """An observation does not have the form that its space declares."""


class _Field:
    def __init__(self, path: FieldPath, space: Leaf, start: int) -> None:
        self.path = path
        self.space = space
        self.name = field_name("observation", path)
        self.shape = space.shape or ()
        self.one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        width = size_of(space)
        if self.one_hot:
            low, high = (bound.astype(np.int64) for bound in bounds_of(space))
            counts = high - low + 1
            zero_columns = start + np.cumsum(counts) - counts - low
            self.elements = list(zip(*(a.tolist() for a in (low, high, zero_columns)), strict=True))
            width = int(counts.sum())
        self.columns = slice(start, start + width)

    def write(self, observation: Any, row: np.ndarray) -> None:
        value = observation
        try:
            for key in self.path:
                value = value[key]
            value = np.asarray(value)
        except (LookupError, TypeError, ValueError):
            raise ObservationError(f"{self.name} is missing or ragged in {value!r:.200}") from None
        if value.shape != self.shape and _squeezed(value.shape) != _squeezed(self.shape):
            raise ObservationError(
                f"{self.name} has shape {value.shape}, but its space declares {self.shape}"
            )
        if value.dtype.kind not in "fiub":
            raise ObservationError(f"{self.name} is not numeric: {value.tolist()!r:.200}")
        if not self.one_hot:
            row[self.columns] = value.ravel()
            return
        row[self.columns] = 0
        for element, (low, high, zero) in zip(value.ravel().tolist(), self.elements, strict=True):
            if not low <= element <= high or element % 1:
                raise ObservationError(f"{self.name} holds {element}, which is not in {self.space}")
            row[zero + int(element)] = 1


class ObservationEncoder:
    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.size = 0
        self._fields: list[_Field] = []
        for path, leaf in leaves(space, "observation"):
            self._fields.append(_Field(path, leaf, self.size))
            self.size = self._fields[-1].columns.stop
        if not 0 < self.size <= MAX_FEATURES:
            raise InputError(
                f"The observation space makes {self.size:,} features; it must make from 1 to the "
                f"limit of {MAX_FEATURES:,}. A Discrete(n) counts as n."
            )

    def write(self, observation: Any, row: np.ndarray) -> None:
        """Copy `observation` into `row`; the env may reuse its own arrays afterwards."""
        for field in self._fields:
            field.write(observation, row)

    def measured(self) -> np.ndarray:
        """Which features are quantities, to be normalised, rather than 0-or-1 indicators."""
        mask = np.zeros(self.size, bool)
        for field in self._fields:
            mask[field.columns] = isinstance(field.space, spaces.Box)
        return mask

    def feature_name(self, column: int) -> str:
        field = next(field for field in self._fields if column < field.columns.stop)
        index = np.unravel_index(column - field.columns.start, field.shape)
        return field.name + (str([int(i) for i in index]) if index else "")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
