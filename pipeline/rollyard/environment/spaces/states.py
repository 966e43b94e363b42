"""A discrete observation as one number, for algorithms that keep a table."""

import math
from typing import NamedTuple

import numpy as np

from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import bounds_of


class States(NamedTuple):
    """A state's number is linear in the features: `features @ weights + offset`."""

    size: int
    weights: np.ndarray
    offset: float

    def numbers(self, features: np.ndarray) -> np.ndarray:
        """An env may overstep the bounds of an integer Box."""
        states = np.rint(features @ self.weights + self.offset).astype(np.int64)
        return np.minimum(np.maximum(states, 0), self.size - 1)


def count_states(encoder: ObservationEncoder) -> float:
    """The count is infinite unless every field holds whole numbers. A mask is not counted."""
    count = 1.0
    for field in encoder.fields:
        if MASK_KEY not in field.path:
            if np.dtype(field.space.dtype).kind == "f":
                return math.inf
            low, high = bounds_of(field.space)
            count *= math.prod((high - low + 1).tolist())
    return count


def states_of(encoder: ObservationEncoder) -> States:
    size, weights, offset = 1, np.zeros(encoder.num_features), 0.0
    for field in [field for field in encoder.others if MASK_KEY not in field.path]:
        column = field.columns.start
        for low, high in zip(*bounds_of(field.space), strict=True):
            count = int(high - low + 1)
            if field.one_hot:
                weights[column : column + count] = size * np.arange(count)
            else:
                weights[column], offset = size, offset - size * low
            column, size = column + (count if field.one_hot else 1), size * count
    return States(size, weights, float(offset))
