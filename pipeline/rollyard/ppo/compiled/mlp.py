"""The forward and backward pass of one MLP, over a block of rows that stays in cache."""

from typing import NamedTuple

import numpy as np
from torch import nn

from rollyard.kernels import kernel
from rollyard.ppo.networks.actor_critic import ActorCritic

BLOCK = 256

ZERO, ONE = np.float32(0), np.float32(1)


class Mlp(NamedTuple):
    """Layer i has a [sizes[i + 1], sizes[i]] matrix and then a bias, from `offsets[i]` on."""

    weights: np.ndarray  # the whole flat vector of the network
    offsets: np.ndarray
    sizes: np.ndarray
    relu: bool
    activations: np.ndarray  # scratch, [layer, BLOCK * widest]; layer 0 is the input


class Normalizer(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    clip: np.float32


def view_mlp(network: ActorCritic, part: nn.Sequential) -> Mlp:
    """`part` (the actor or the critic) as arrays over the network's own memory."""
    layers = [layer for layer in part if isinstance(layer, nn.Linear)]
    sizes = [layers[0].in_features, *(layer.out_features for layer in layers)]
    return Mlp(
        network.weights.numpy(),
        np.array([layer.weight.storage_offset() for layer in layers]),
        np.array(sizes),
        network.settings.activation == "relu",
        np.zeros((len(sizes), BLOCK * max(sizes)), np.float32),
    )


def view_normalizer(network: ActorCritic) -> Normalizer:
    return Normalizer(
        network.observation_mean.numpy(),
        network.observation_std.numpy(),
        np.float32(network.observation_clip),
    )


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
    """Within 1e-6 of the real one, and unlike the C library's it vectorises."""
    x = _SATURATED if x > _SATURATED else x
    x = -_SATURATED if x < -_SATURATED else x
    s = x * x
    p = _P[0] + s * (_P[1] + s * (_P[2] + s * (_P[3] + s * (_P[4] + s * _P[5]))))
    q = _Q[0] + s * (_Q[1] + s * (_Q[2] + s * (_Q[3] + s * (_Q[4] + s * _Q[5]))))
    return x * p / q


@kernel
def matrix(flat: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return flat[: rows * columns].reshape(rows, columns)


@kernel
def forward(
    mlp: Mlp, normalizer: Normalizer, observations: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """The outputs for at most BLOCK `rows` of `observations`; valid until the next call."""
    count, last = len(rows), len(mlp.offsets) - 1
    inputs = matrix(mlp.activations[0], count, mlp.sizes[0])
    mean, std, clip = normalizer
    for row in range(count):
        source = rows[row]
        for i in range(len(mean)):
            inputs[row, i] = min(max((observations[source, i] - mean[i]) / std[i], -clip), clip)
    for layer in range(last + 1):
        start, fan_in, width = mlp.offsets[layer], mlp.sizes[layer], mlp.sizes[layer + 1]
        bias = mlp.weights[start + width * fan_in :]
        outputs = matrix(mlp.activations[layer + 1], count, width)
        np.dot(inputs, matrix(mlp.weights[start:], width, fan_in).T, outputs)
        for row in range(count):
            for i in range(width):
                outputs[row, i] += bias[i]
        if layer < last:
            flat = mlp.activations[layer + 1]
            if mlp.relu:
                for i in range(count * width):
                    flat[i] = ZERO if flat[i] < ZERO else flat[i]
            else:
                for i in range(count * width):
                    flat[i] = tanh(flat[i])
        inputs = outputs
    return inputs


@kernel
def backward(mlp: Mlp, count: int, gradient: np.ndarray, scratch: np.ndarray) -> None:
    """Add the gradient of the last `forward` to `gradient`.

    The caller has overwritten that pass's outputs with the loss's derivative by them. In turn
    each layer's activations are overwritten with the derivative by its sums.
    """
    for layer in range(len(mlp.offsets) - 1, -1, -1):
        start, fan_in, width = mlp.offsets[layer], mlp.sizes[layer], mlp.sizes[layer + 1]
        flat = mlp.activations[layer]
        slopes = matrix(mlp.activations[layer + 1], count, width)
        inputs = matrix(flat, count, fan_in)
        np.dot(slopes.T, inputs, matrix(scratch, width, fan_in))
        by_weights, by_bias = gradient[start:], gradient[start + width * fan_in :]
        for i in range(width * fan_in):
            by_weights[i] += scratch[i]
        for row in range(count):
            for i in range(width):
                by_bias[i] += slopes[row, i]
        if layer > 0:
            weights = matrix(mlp.weights[start:], width, fan_in)
            np.dot(slopes, weights, matrix(scratch, count, fan_in))
            if mlp.relu:
                for i in range(count * fan_in):
                    flat[i] = scratch[i] if flat[i] > ZERO else ZERO
            else:
                for i in range(count * fan_in):
                    flat[i] = scratch[i] * (ONE - flat[i] * flat[i])
