"""The forward and backward pass of one MLP, over a block of rows that stays in cache."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rollyard.kernels import kernel, kernel_inlined, specialize
from rollyard.nn.compiled.layer_norm import (
    add_affine_gradient,
    normalize,
    normalize_backward,
    to_unit_length,
)
from rollyard.nn.compiled.matrices import (
    PANEL_COLUMNS,
    PANEL_ROWS,
    matrix,
    multiply,
    multiply_by_rows,
    multiply_sparse,
    transpose,
)
from rollyard.nn.network import Network
from rollyard.nn.torso import DenseLayers

BLOCK = 64
# Up to these sizes, most lanes of a vector along a layer's outputs or inputs would be empty.
_FEW_OUTPUTS, _FEW_INPUTS = 2, 4
# Between layers whose widths are multiples of this, it pays to skip the zeros that a ReLU leaves.
_SPARSE_WIDTH = 128
_FEW_ROWS = 16  # too few to pay for copying a panel

ZERO, ONE = np.float32(0), np.float32(1)
# The standardised rows, and the inverse of each row's standard deviation.
Norms = tuple[np.ndarray, np.ndarray] | None


class Mlp(NamedTuple):
    """Layer i has a [sizes[i + 1], sizes[i]] matrix and then a bias, from `offsets[i]` on.

    The gains and the shifts of any normalisation follow.
    """

    weights: np.ndarray  # the whole flat vector of the network
    transposed: np.ndarray  # each matrix again, in the order that `forward` reads it
    offsets: np.ndarray
    sizes: np.ndarray
    relu: bool
    activations: np.ndarray  # scratch, [layer, BLOCK * widest]; layer 0 is the input
    outputs: np.ndarray  # [BLOCK, outputs]: a view of the last layer's activations
    spare: np.ndarray  # scratch, [BLOCK * widest]
    zeros: np.ndarray  # [widest]
    ones: np.ndarray  # [BLOCK]
    # Scratch for `multiply_sparse`. An MLP that has no use for it has None, and compiles sooner.
    sparse: tuple[np.ndarray, np.ndarray] | None
    # Scratch for `normalize`, by layer as `activations` is, or None for the same reason.
    norms: Norms
    unseen_inputs: np.ndarray


class Normalizer(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    clip: np.float32


def view_mlp(network: Any, part: DenseLayers, rows: int = BLOCK) -> Mlp:
    """`part` (the actor or the critic) as arrays over the network's own flat `weights`.

    It has room for a block of that many `rows`, which must be no fewer than BLOCK.
    """
    layers = part.linears
    sizes = [layers[0].in_features, *(layer.out_features for layer in layers)]
    activations = _aligned_zeros(len(sizes), rows * max(sizes))
    sparse, is_relu = None, part.activation == "relu"
    has_wide = any(a % _SPARSE_WIDTH == b % _SPARSE_WIDTH == 0 for a, b in pairwise(sizes[1:]))
    if is_relu and has_wide:
        sparse = _aligned_zeros(PANEL_ROWS, PANEL_COLUMNS), np.zeros(max(rows, *sizes), np.int64)
    norms = _aligned_zeros(len(sizes), rows * max(sizes)), _aligned_zeros(len(sizes), rows)
    return Mlp(
        network.weights.numpy(),
        _aligned_zeros(len(sizes), max(a * b for a, b in pairwise(sizes))),
        np.array([layer.weight.storage_offset() for layer in layers]),
        np.array(sizes),
        is_relu,
        activations,
        activations[-1, : rows * sizes[-1]].reshape(rows, -1),
        _aligned_zeros(1, rows * max(sizes))[0],
        np.zeros(max(sizes), np.float32),
        np.ones(rows, np.float32),
        sparse,
        norms if part.norms else None,
        np.array(part.unseen_inputs, np.int64),
    )


def _aligned_zeros(rows: int, least_columns: int) -> np.ndarray:
    """Align each row to a cache line (16 floats): a load across two lines takes twice as long."""
    columns = -(-least_columns // 16) * 16
    room = np.zeros(rows * columns + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: rows * columns].reshape(rows, columns)


def view_normalizer(network: Network) -> Normalizer:
    return Normalizer(
        network.observation_mean.numpy(),
        network.observation_std.numpy(),
        np.float32(network.observation_clip),
    )


class MlpPasses:
    """`forward` and `backward` of up to `rows` rows at once, for a gradient written in numpy."""

    def __init__(
        self, network: Any, part: DenseLayers, rows: int, normalizer: Normalizer | None = None
    ) -> None:
        self._mlp, self._order = view_mlp(network, part, max(rows, BLOCK)), np.arange(rows)
        self._first_weights = part.linears[0].weight.detach().numpy()
        first = self._mlp.offsets[0]
        self._own = slice(first, first + sum(each.numel() for each in part.parameters()))
        zeros = np.zeros(self._mlp.sizes[0], np.float32)
        self._normalizer = normalizer or Normalizer(zeros, zeros + 1, np.float32(math.inf))
        self._transpose = specialize(transpose_weights, self._mlp)
        self._forward = specialize(forward, self._mlp, self._normalizer, zeros[None], self._order)
        self._backward = specialize(backward, self._mlp, 1, zeros)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs, which the next call of either pass overwrites."""
        inputs = np.ascontiguousarray(inputs, np.float32)
        self.refresh()
        return self.forward_rows(inputs, self._order[: len(inputs)])

    def refresh(self) -> None:
        """Call this before `forward_rows` whenever the weights have changed."""
        self._transpose(self._mlp)

    def forward_rows(self, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`forward` for those rows of a contiguous float32 array, which may be wider."""
        self._forward(self._mlp, self._normalizer, inputs, rows)
        return self._mlp.outputs[: len(rows)]

    def backward(self, by_outputs: np.ndarray, gradient: np.ndarray) -> None:
        """Fill its part of the flat `gradient`, given that for the last `forward`'s outputs."""
        self._mlp.outputs[: len(by_outputs)], gradient[self._own] = by_outputs, 0
        self.add_gradient(len(by_outputs), gradient)

    def add_gradient(self, rows: int, gradient: np.ndarray) -> None:
        """`backward`, where the caller has overwritten the outputs with their gradient."""
        self._backward(self._mlp, rows, gradient)

    def by_inputs(self, rows: slice, columns: slice) -> np.ndarray:
        """After `backward`, the gradient for that part of the normalised inputs."""
        width = self._mlp.sizes[1]
        by_first_layer = self._mlp.activations[1, rows.start * width : rows.stop * width]
        by_inputs: np.ndarray = by_first_layer.reshape(-1, width) @ self._first_weights[:, columns]
        return by_inputs


def _tanh_fraction(depth: int) -> tuple[tuple[np.float32, ...], tuple[np.float32, ...]]:
    """P and Q with tanh(x) ~ x P(x^2) / Q(x^2): Lambert's 1 + x^2 / (3 + x^2 / (5 + ...))."""
    square = np.polynomial.Polynomial([0, 1])
    above, below = np.polynomial.Polynomial([2 * depth + 1]), np.polynomial.Polynomial([1])
    for level in reversed(range(depth)):
        above, below = (2 * level + 1) * above + square * below, above
    p, q = (tuple(map(np.float32, part.coef / above.coef[0])) for part in (below, above))
    return p, q


_P, _Q = _tanh_fraction(10)
_SATURATED = np.float32(7.7)


@kernel
def tanh(x: np.float32) -> np.float32:
    """Within 1e-6 of the true tanh. Unlike the C library's, this one vectorises."""
    x = _SATURATED if x > _SATURATED else x
    x = -_SATURATED if x < -_SATURATED else x
    s = x * x
    p = _P[0] + s * (_P[1] + s * (_P[2] + s * (_P[3] + s * (_P[4] + s * _P[5]))))
    q = _Q[0] + s * (_Q[1] + s * (_Q[2] + s * (_Q[3] + s * (_Q[4] + s * _Q[5]))))
    return x * p / q


_LOWEST_EXPONENT, _SQUARINGS = np.float32(-32), 5
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in reversed(range(10)))


@kernel
def exp(x: np.float32) -> np.float32:
    """For x <= 0, within 3e-6 of the true exp. Unlike the C library's it vectorises."""
    x = _LOWEST_EXPONENT if x < _LOWEST_EXPONENT else x
    small, result = x * np.float32(0.5**_SQUARINGS), ZERO
    for coefficient in _TAYLOR:
        result = result * small + coefficient
    for _ in range(_SQUARINGS):
        result *= result
    return result


@kernel_inlined
def _transposed(mlp: Mlp, layer: int) -> np.ndarray:
    weights: np.ndarray = matrix(mlp.transposed[layer], 0, mlp.sizes[layer], mlp.sizes[layer + 1])
    return weights


@kernel_inlined
def _multiply(
    mlp: Mlp,
    layer: int,
    out: np.ndarray,
    start: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    has_zeros: bool,
) -> None:
    """`multiply` for a product of that layer. Both ways give the same numbers.

    A gradient that has passed back through a normalisation no longer `has_zeros`.
    """
    fits = mlp.sizes[layer] % _SPARSE_WIDTH == mlp.sizes[layer + 1] % _SPARSE_WIDTH == 0
    is_hidden = 0 < layer < len(mlp.offsets) - 1
    if not (
        has_zeros and fits and is_hidden and _tried_sparse(out, start, left, right, mlp.sparse)
    ):
        multiply(out, start, left, right)


@kernel
def _tried_sparse(
    out: np.ndarray,
    start: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray] | None,
) -> bool:
    """Numba compiles only the branch that the type of `scratch` takes."""
    if scratch is None:
        return False
    if len(out) < _FEW_ROWS:
        return False
    multiply_sparse(out, start, left, right, scratch[0], scratch[1])
    return True


@kernel
def transpose_weights(mlp: Mlp) -> None:
    """Call this before `forward` whenever the weights have changed."""
    for layer in range(len(mlp.offsets)):
        fan_in, width = mlp.sizes[layer], mlp.sizes[layer + 1]
        weights = matrix(mlp.weights, mlp.offsets[layer], width, fan_in)
        transpose(_transposed(mlp, layer), weights)


@kernel_inlined
def inputs_of(mlp: Mlp) -> np.ndarray:
    inputs: np.ndarray = matrix(mlp.activations[0], 0, BLOCK, mlp.sizes[0])
    return inputs


@kernel
def forward(mlp: Mlp, normalizer: Normalizer, observations: np.ndarray, rows: np.ndarray) -> None:
    """Fill the first rows of `mlp.outputs`, for at most BLOCK `rows` of `observations`.

    Any inputs after the observation's are the caller's to fill, through `inputs_of`.
    """
    count, last = len(rows), len(mlp.offsets) - 1
    inputs = matrix(mlp.activations[0], 0, count, mlp.sizes[0])
    mean, std, clip = normalizer
    for row in range(count):
        source = rows[row]
        for i in range(len(mean)):
            inputs[row, i] = min(max((observations[source, i] - mean[i]) / std[i], -clip), clip)
        for i in range(len(mlp.unseen_inputs)):
            inputs[row, mlp.unseen_inputs[i]] = 0
    for layer in range(last + 1):
        fan_in, width, flat = mlp.sizes[layer], mlp.sizes[layer + 1], mlp.activations[layer + 1]
        bias = matrix(mlp.weights, mlp.offsets[layer] + width * fan_in, 1, width)
        outputs = matrix(flat, 0, count, width)
        if width <= _FEW_OUTPUTS:
            weights = matrix(mlp.weights, mlp.offsets[layer], width, fan_in)
            multiply_by_rows(outputs, bias, inputs, weights)
        else:
            _multiply(mlp, layer, outputs, bias, inputs, _transposed(mlp, layer), True)
        if layer < last:
            _normalize(mlp, layer, outputs, mlp.norms)
        if layer < last and mlp.relu:
            for i in range(count * width):
                flat[i] = ZERO if flat[i] < ZERO else flat[i]
        elif layer < last:
            for i in range(count * width):
                flat[i] = tanh(flat[i])
        inputs = outputs


@kernel
def project_weights(mlp: Mlp) -> None:
    """Equals `DenseLayers.project_weights`."""
    for layer in range(len(mlp.offsets) - 1):
        fan_in, width = mlp.sizes[layer], mlp.sizes[layer + 1]
        to_unit_length(matrix(mlp.weights, mlp.offsets[layer], width, fan_in))


@kernel_inlined
def _affine(mlp: Mlp, layer: int, flat: np.ndarray) -> np.ndarray:
    """Where that layer's gains and shifts are in the weights, or in their gradient."""
    fan_in, width = mlp.sizes[layer], mlp.sizes[layer + 1]
    affine: np.ndarray = matrix(flat, mlp.offsets[layer] + width * (fan_in + 1), 2, width)
    return affine


@kernel
def _normalize(mlp: Mlp, layer: int, outputs: np.ndarray, norms: Norms) -> None:
    if norms is not None:
        standardized = matrix(norms[0][layer + 1], 0, len(outputs), outputs.shape[1])
        normalize(outputs, _affine(mlp, layer, mlp.weights), standardized, norms[1][layer + 1])


@kernel
def _normalize_backward(
    mlp: Mlp, layer: int, by_outputs: np.ndarray, gradient: np.ndarray, norms: Norms
) -> None:
    """An empty `gradient` is for a pass that leaves the weights alone."""
    if norms is not None:
        standardized = matrix(norms[0][layer + 1], 0, len(by_outputs), by_outputs.shape[1])
        if len(gradient):
            add_affine_gradient(by_outputs, standardized, _affine(mlp, layer, gradient))
        affine = _affine(mlp, layer, mlp.weights)
        normalize_backward(by_outputs, affine, standardized, norms[1][layer + 1])


@kernel
def backward(mlp: Mlp, count: int, gradient: np.ndarray) -> None:
    """Add the gradient of the last `forward` to `gradient`.

    The caller has overwritten `mlp.outputs` with the loss's gradient with respect to them.
    Each layer's activations are then overwritten with the gradient for its pre-activations.
    """
    for layer in range(len(mlp.offsets) - 1, -1, -1):
        start, fan_in, width = mlp.offsets[layer], mlp.sizes[layer], mlp.sizes[layer + 1]
        by_outputs = matrix(mlp.activations[layer + 1], 0, count, width)
        by_weights = matrix(gradient, start, width, fan_in)
        by_bias = matrix(gradient, start + width * fan_in, 1, width)
        inputs = matrix(mlp.activations[layer], 0, count, fan_in)
        if fan_in <= _FEW_INPUTS:
            flipped = matrix(mlp.spare, 0, fan_in, width)
            multiply(flipped, matrix(mlp.zeros, 0, 1, width), inputs.T, by_outputs)
            for i in range(fan_in):
                for unit in range(width):
                    by_weights[unit, i] += flipped[i, unit]
        else:
            _multiply(mlp, layer, by_weights, by_weights, by_outputs.T, inputs, mlp.norms is None)
        multiply(by_bias, by_bias, matrix(mlp.ones, 0, 1, count), by_outputs)
        if layer > 0:
            _pass_back(mlp, layer, count, gradient)


@kernel
def backward_to_inputs(mlp: Mlp, rows: np.ndarray, by_inputs: np.ndarray) -> None:
    """For some `rows` of the last `forward`, in rising order, whose outputs hold their gradient.

    It fills the first rows of `by_inputs` with the gradient for the last of the inputs.
    """
    count = len(rows)
    for layer in range(1, len(mlp.sizes)):
        _move_to_front(mlp.activations[layer], mlp.sizes[layer], rows)
    _move_norms_to_front(mlp, rows, mlp.norms)
    for layer in range(len(mlp.offsets) - 1, 0, -1):
        _pass_back(mlp, layer, count, mlp.zeros[:0])
    fan_in, width, last = mlp.sizes[0], mlp.sizes[1], by_inputs.shape[1]
    weights = _transposed(mlp, 0)[fan_in - last :]
    by_outputs = matrix(mlp.activations[1], 0, count, width)
    multiply_by_rows(by_inputs[:count], matrix(mlp.zeros, 0, 1, last), by_outputs, weights)


@kernel
def _move_to_front(flat: np.ndarray, width: int, rows: np.ndarray) -> None:
    for place in range(len(rows)):
        if rows[place] != place:
            target, source = flat[place * width :], flat[rows[place] * width :]
            for i in range(width):
                target[i] = source[i]


@kernel
def _move_norms_to_front(mlp: Mlp, rows: np.ndarray, norms: Norms) -> None:
    if norms is not None:
        for layer in range(1, len(mlp.offsets)):
            _move_to_front(norms[0][layer], mlp.sizes[layer], rows)
            for place in range(len(rows)):
                norms[1][layer, place] = norms[1][layer, rows[place]]


@kernel
def _pass_back(mlp: Mlp, layer: int, count: int, gradient: np.ndarray) -> None:
    fan_in, width = mlp.sizes[layer], mlp.sizes[layer + 1]
    flat, by_inputs = mlp.activations[layer], mlp.spare
    by_outputs = matrix(mlp.activations[layer + 1], 0, count, width)
    weights = matrix(mlp.weights, mlp.offsets[layer], width, fan_in)
    out, start = matrix(by_inputs, 0, count, fan_in), matrix(mlp.zeros, 0, 1, fan_in)
    _multiply(mlp, layer, out, start, by_outputs, weights, mlp.norms is None)
    if mlp.relu:
        for i in range(count * fan_in):
            flat[i] = by_inputs[i] if flat[i] > ZERO else ZERO
    else:
        for i in range(count * fan_in):
            flat[i] = by_inputs[i] * (ONE - flat[i] * flat[i])
    _normalize_backward(mlp, layer - 1, matrix(flat, 0, count, fan_in), gradient, mlp.norms)
