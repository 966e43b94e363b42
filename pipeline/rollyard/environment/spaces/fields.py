"""One array of an observation: an image in bytes, another Box in floats, or one-hot."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.structure import (
    FieldPath,
    Leaf,
    bounds_of,
    field_name,
    size_of,
)

# A smaller grid, such as MiniGrid's 7 x 7 view, is a table of codes more often than a picture.
MIN_SIDE = 16

MASK_KEY = "action_mask"
_WHOLE_TYPES = (int, np.int64)
_NUMERIC_DTYPES = f"{np.typecodes['Float']}{np.typecodes['AllInteger']}?"

Writer = Callable[[Any], None]


class ImageLayout(NamedTuple):
    """The field reshapes to these four axes. The first and the last are both channels."""

    before: int
    height: int
    width: int
    after: int


def picture_layout(space: Space[Any]) -> ImageLayout | None:
    """The layout of a Box that is shaped like an image or a stack of them, whatever its dtype."""
    if not isinstance(space, spaces.Box) or not 2 <= len(shape := space.shape) <= 4:
        return None
    channels_last = len(shape) > 2 and _channels_are_last(*shape[-3:])
    *before, height, width = shape[:-1] if channels_last else shape
    if min(height, width) < MIN_SIDE:
        return None
    return ImageLayout(math.prod(before), height, width, shape[-1] if channels_last else 1)


def image_layout(space: Space[Any]) -> ImageLayout | None:
    return picture_layout(space) if space.dtype == np.uint8 else None


def _channels_are_last(first: int, middle: int, last: int) -> bool:
    """A square pair of axes is the picture; failing that, the channels are the fewest."""
    if (first == middle) != (middle == last):
        return first == middle
    return last <= min(first, middle)


class ObservationError(ValueError):
    """An observation or a mask does not have the form that the spaces declare."""


class Field:
    """One leaf of the space. Its `columns` are among the pixels if it is an image."""

    def __init__(self, path: FieldPath, space: Leaf, first_feature: int, first_pixel: int) -> None:
        self.path, self.space = path, space
        self.name = field_name("observation", path)
        self.shape = space.shape or ()
        self.image = None if MASK_KEY in path else image_layout(space)
        self.one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        start, width = first_pixel if self.image else first_feature, size_of(space)
        if self.one_hot:
            self.low, self.high = (bound.astype(np.int64) for bound in bounds_of(space))
            self.counts = counts = self.high - self.low + 1
            # The column that each element's value 0 has, or would have.
            self.zeros = start + np.cumsum(counts) - counts - self.low
            self._elements = np.stack([self.low, self.high, self.zeros], axis=1).tolist()
            width = int(counts.sum())
        self.columns = slice(start, start + width)

    def read(self, observation: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """This field of one observation, or of a batch of `rows`, as numbers of the right shape."""
        value, shape = observation, rows + self.shape
        try:
            for key in self.path:
                value = value[key]
            array = np.asarray(value)
        except (LookupError, TypeError, ValueError):
            raise ObservationError(f"{self.name} is missing or ragged in {value!r:.200}") from None
        if array.shape != shape and _squeezed(array.shape) != _squeezed(shape):
            raise ObservationError(
                f"{self.name} has shape {array.shape}, but its space declares {shape}"
            )
        if array.dtype.kind not in "fiub":
            raise ObservationError(f"{self.name} is not numeric: {array.tolist()!r:.200}")
        if self.image and array.dtype != np.uint8:
            self._require_whole(array, 0, 255)
        return array

    def write(self, observation: Any, row: Inputs) -> None:
        value = self.read(observation).ravel()
        if not self.one_hot:
            (row.pixels if self.image else row.features)[self.columns] = value
            return
        row.features[self.columns] = 0
        for element, (low, high, zero) in zip(value.tolist(), self._elements, strict=True):
            if not low <= element <= high or element % 1:
                self._require_whole(value, self.low, self.high)
            row.features[zero + int(element)] = 1

    def writer(self, row: Inputs) -> Writer:
        """`write` into one row, with a short way for the forms that nearly every env gives."""
        path, shape, dtypes, low, count = self.path, self.shape, "", 0, 0
        target = (row.pixels if self.image else row.features)[self.columns]
        if isinstance(self.space, spaces.Discrete):
            low, count = int(self.space.start), int(self.space.n)
        elif not self.one_hot:
            target, dtypes = target.reshape(shape), "B" if self.image else _NUMERIC_DTYPES

        def write_array(observation: Any) -> None:
            is_array = type(observation) is np.ndarray
            if is_array and observation.dtype is dtype and observation.shape == shape:
                target[...] = observation
            else:
                write(observation)

        def write(observation: Any) -> None:
            value = observation
            try:
                for key in path:
                    value = value[key]
            except (LookupError, TypeError, ValueError):
                value = None
            if type(value) is np.ndarray and value.shape == shape and value.dtype.char in dtypes:
                target[...] = value
            elif type(value) in _WHOLE_TYPES and 0 <= value - low < count:
                target.fill(0)
                target[value - low] = 1
            else:
                self.write(observation, row)

        dtype = self.space.dtype
        return write if path or self.one_hot else write_array

    def write_rows(self, values: np.ndarray, inputs: Inputs, rows: np.ndarray) -> None:
        """`write`, for [rows, elements] values at once."""
        if not self.one_hot:
            (inputs.pixels if self.image else inputs.features)[rows, self.columns] = values
            return
        self.write_one_hot(values, inputs.features, rows)

    def write_one_hot(self, values: np.ndarray, features: np.ndarray, rows: np.ndarray) -> None:
        self._require_whole(values, self.low, self.high)
        features[rows, self.columns] = 0
        features[rows[:, None], self.zeros + values.astype(np.int64)] = 1

    def values_in(self, features: np.ndarray) -> np.ndarray:
        """The inverse of `write_rows`, for a field that is no image."""
        if not self.one_hot:
            return features[:, self.columns]
        parts = np.split(features[:, self.columns], self.counts.cumsum()[:-1], axis=1)
        values: np.ndarray = np.stack([part.argmax(axis=1) for part in parts], axis=1) + self.low
        return values

    def element_name(self, element: int) -> str:
        index = np.unravel_index(element % size_of(self.space), self.shape)
        return self.name + (str([int(i) for i in index]) if index else "")

    def _require_whole(self, values: np.ndarray, low: Any, high: Any) -> None:
        fits = (low <= values) & (values <= high) & (values == np.floor(values))
        if not fits.all():
            element = int(fits.argmin())
            raise ObservationError(
                f"{self.element_name(element)} holds {values.flat[element]}, which is not in "
                f"{self.space}"
            )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
