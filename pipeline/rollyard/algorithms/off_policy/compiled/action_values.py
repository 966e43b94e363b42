"""The gradient of `dqn_loss`."""

import math
from typing import NamedTuple

import numpy as np

from rollyard.algorithms.off_policy.replay import Minibatch
from rollyard.algorithms.off_policy.variant import Q_MEAN, VALUE_LOSS, Variant
from rollyard.kernels import kernel, kernel_inlined
from rollyard.nn.compiled.mlp import (
    BLOCK,
    Mlp,
    Normalizer,
    backward,
    forward,
    transpose_weights,
)
from rollyard.nn.compiled.value_heads import Head, fill_targets, loss_of, mean_of


class QLearning(NamedTuple):
    """With noisy layers, the two MLPs have weights of their own, made anew for each minibatch."""

    variant: Variant
    online: Mlp
    target: Mlp
    weights: np.ndarray
    target_weights: np.ndarray
    normalizer: Normalizer
    head: Head
    gradient: np.ndarray
    diagnostics: np.ndarray
    best: np.ndarray  # scratch, [BLOCK]


@kernel
def q_learning_gradient(
    model: QLearning, batch: Minibatch, noise: np.ndarray, order: np.ndarray, errors: np.ndarray
) -> None:
    """`order` is 0, 1, ... for each row of the minibatch."""
    variant, online, target, gradient = model.variant, model.online, model.target, model.gradient
    half = len(gradient) // 2  # with noisy layers, where their scales start
    if variant.noisy:
        _to_factors(noise)
        _perturb(
            target, target.weights, model.target_weights, model.target_weights[half:], noise[0]
        )
        _perturb(online, online.weights, model.weights, model.weights[half:], noise[1])
    transpose_weights(online)
    transpose_weights(target)
    gradient[:] = 0
    model.diagnostics[VALUE_LOSS] = model.diagnostics[Q_MEAN] = 0
    for start in range(0, len(order), BLOCK):
        rows, selector = order[start : start + BLOCK], online if variant.double_q else target
        _evaluate(model, target, batch.next_inputs.features, rows)
        if variant.double_q:
            _evaluate(model, online, batch.next_inputs.features, rows)
        for i in range(len(rows)):
            mask = batch.next_inputs.masks[rows[i]]
            model.best[i] = best_action(selector.outputs[i], mask, model.head)
        _evaluate(model, online, batch.inputs.features, rows)
        _differentiate(model, batch, rows, errors)
        backward(online, len(rows), gradient)
    if variant.noisy:
        _perturb(online, gradient[half:], gradient[half:], gradient, noise[1])


@kernel
def join_streams(outputs: np.ndarray, atoms: int) -> None:
    """Turn each row's advantages into action values, in place. The state's value comes last."""
    end = outputs.shape[1] - atoms
    for row in range(len(outputs)):
        for atom in range(atoms):
            total = np.float32(0)
            for i in range(atom, end, atoms):
                total += outputs[row, i]
            shift = outputs[row, end + atom] - total * np.float32(atoms / end)
            for i in range(atom, end, atoms):
                outputs[row, i] += shift


@kernel_inlined
def best_action(outputs: np.ndarray, mask: np.ndarray, head: Head) -> int:
    best, highest, atoms = -1, np.float32(0), len(head.atoms)
    for action in range(len(mask)):
        if mask[action]:
            value = outputs[action]
            if atoms > 1:
                value = mean_of(head, outputs[action * atoms :])
            if best < 0 or value > highest:
                best, highest = action, value
    return max(best, 0)


@kernel_inlined
def _evaluate(model: QLearning, mlp: Mlp, features: np.ndarray, rows: np.ndarray) -> None:
    forward(mlp, model.normalizer, features, rows)
    if model.variant.dueling:
        join_streams(mlp.outputs[: len(rows)], len(model.head.atoms))


@kernel_inlined
def _differentiate(
    model: QLearning, batch: Minibatch, rows: np.ndarray, errors: np.ndarray
) -> None:
    """Overwrite the online outputs with the gradient of the loss with respect to them."""
    outputs, next_outputs, atoms = model.online.outputs, model.target.outputs, len(model.head.atoms)
    by_taken, options, share = model.head.gradient, batch.inputs.masks.shape[1], 1 / len(errors)
    for i in range(len(rows)):
        row, best = rows[i], model.best[i] * atoms
        taken, weight = int(batch.raw_actions[row, 0]) * atoms, batch.weights[row] * share
        reward, discount = batch.rewards[row], batch.discounts[row]
        fill_targets(model.head, model.head.targets, reward, discount, next_outputs[i, best:])
        loss, errors[row], value = loss_of(model.head, outputs[i, taken:], model.head.targets)
        model.diagnostics[VALUE_LOSS] += weight * loss
        model.diagnostics[Q_MEAN] += share * value
        # Through the mean that dueling subtracts, every advantage has a part in the value.
        advantage_weight = np.float32(-weight / options if model.variant.dueling else 0.0)
        for action in range(options):
            for atom in range(atoms):
                outputs[i, action * atoms + atom] = advantage_weight * by_taken[atom]
        for atom in range(atoms):
            outputs[i, taken + atom] += weight * by_taken[atom]
            if model.variant.dueling:
                outputs[i, options * atoms + atom] = weight * by_taken[atom]


@kernel_inlined
def _to_factors(noise: np.ndarray) -> None:
    for row in range(len(noise)):
        for i in range(noise.shape[1]):
            noise[row, i] = math.copysign(math.sqrt(abs(noise[row, i])), noise[row, i])


@kernel
def _perturb(
    mlp: Mlp, out: np.ndarray, start: np.ndarray, scales: np.ndarray, factors: np.ndarray
) -> None:
    """out = start + scales * the noise of each weight. All three are laid out as the MLP is."""
    first = 0
    for layer in range(len(mlp.offsets)):
        fan_in, width, place = mlp.sizes[layer], mlp.sizes[layer + 1], mlp.offsets[layer]
        down, across = factors[first : first + width], factors[first + width :][:fan_in]
        for unit in range(width):
            _add_products(out[place:], start[place:], scales[place:], down[unit], across)
            place += fan_in
        _add_products(out[place:], start[place:], scales[place:], np.float32(1), down)
        first += width + fan_in


@kernel_inlined
def _add_products(
    out: np.ndarray, start: np.ndarray, scales: np.ndarray, factor: np.float32, factors: np.ndarray
) -> None:
    for i in range(len(factors)):
        out[i] = start[i] + scales[i] * factor * factors[i]
