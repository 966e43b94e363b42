"""Layer normalisation of a block of rows, and weights of unit length. `DenseLayers` has both.

`affine` is [2, width]: the gain of each unit, and then its shift.
"""

import numpy as np

from rollyard.kernels import kernel
from rollyard.nn.torso import NORM_EPSILON

_ZERO, _ONE, _EPSILON = np.float32(0), np.float32(1), np.float32(NORM_EPSILON)


@kernel
def normalize(
    rows: np.ndarray, affine: np.ndarray, standardized: np.ndarray, inverse_stds: np.ndarray
) -> None:
    """In place. It fills the last two for `normalize_backward`."""
    width = rows.shape[1]
    share = _ONE / np.float32(width)
    for row in range(len(rows)):
        total = _ZERO
        for i in range(width):
            total += rows[row, i]
        inverse_stds[row] = total * share
    for row in range(len(rows)):
        mean, squares = inverse_stds[row], _ZERO
        for i in range(width):
            standardized[row, i] = centred = rows[row, i] - mean
            squares += centred * centred
        inverse_stds[row] = _ONE / np.sqrt(squares * share + _EPSILON)
    for row in range(len(rows)):
        inverse_std = inverse_stds[row]
        for i in range(width):
            standardized[row, i] = z = standardized[row, i] * inverse_std
            rows[row, i] = z * affine[0, i] + affine[1, i]


@kernel
def add_affine_gradient(by_rows: np.ndarray, standardized: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(by_rows)):
        for i in range(by_rows.shape[1]):
            out[0, i] += by_rows[row, i] * standardized[row, i]
            out[1, i] += by_rows[row, i]


@kernel
def normalize_backward(
    by_rows: np.ndarray, affine: np.ndarray, standardized: np.ndarray, inverse_stds: np.ndarray
) -> None:
    """Turn the gradient for the outputs of `normalize` into that for its inputs, in place."""
    width = by_rows.shape[1]
    share = _ONE / np.float32(width)
    for row in range(len(by_rows)):
        total = along = _ZERO
        for i in range(width):
            by_rows[row, i] = by_z = by_rows[row, i] * affine[0, i]
            total += by_z
            along += by_z * standardized[row, i]
        # A shift of the whole row, or a stretch of it, would be normalised away.
        total, along, inverse_std = total * share, along * share, inverse_stds[row]
        for i in range(width):
            by_rows[row, i] = inverse_std * (by_rows[row, i] - total - along * standardized[row, i])


@kernel
def to_unit_length(rows: np.ndarray) -> None:
    for row in range(len(rows)):
        squares = _ZERO
        for i in range(rows.shape[1]):
            squares += rows[row, i] * rows[row, i]
        factor = _ONE / np.sqrt(squares)
        for i in range(rows.shape[1]):
            rows[row, i] *= factor
