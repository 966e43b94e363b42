"""The gradients of the losses of DDPG, TD3 and SAC.

Each kernel takes the model, the minibatch, the noise, and `order`: 0, 1, ... for each row.
"""

import math
from typing import NamedTuple

import numpy as np

from rollyard.algorithms.off_policy.replay import Minibatch
from rollyard.algorithms.off_policy.variant import (
    DETERMINISTIC,
    ENTROPY,
    LOGITS,
    POLICY_LOSS,
    Q_MEAN,
    VALUE_LOSS,
    Variant,
)
from rollyard.environment.spaces.scaling import LOG_STD_RANGE
from rollyard.kernels import kernel, kernel_inlined
from rollyard.nn.compiled.matrices import matrix
from rollyard.nn.compiled.mlp import (
    BLOCK,
    Mlp,
    Normalizer,
    backward,
    backward_to_inputs,
    forward,
    inputs_of,
    transpose_weights,
)
from rollyard.nn.compiled.sampling import log_softmax
from rollyard.nn.compiled.value_heads import squared_error
from rollyard.nn.distribution import HALF_LOG_TAU

_LEAST_LOG_STD, _MOST_LOG_STD = LOG_STD_RANGE


class ActorCritics(NamedTuple):
    """A single critic is given twice, so that DDPG compiles to the same code as the others."""

    variant: Variant
    actor: Mlp
    next_actor: Mlp  # the one that chooses the next action: the target's, but SAC's own
    critics: tuple[Mlp, Mlp]
    target_critics: tuple[Mlp, Mlp]
    normalizer: Normalizer
    choices: np.ndarray
    log_alpha: np.ndarray
    value_gradient: np.ndarray
    policy_gradient: np.ndarray  # its offsets are the actor's, whose `weights` start with it
    alpha_gradient: np.ndarray
    diagnostics: np.ndarray
    # Scratch. For a discrete action, `actions` holds the probability of each.
    actions: np.ndarray  # [BLOCK, actions]
    by_actions: np.ndarray  # [BLOCK, actions]
    log_probs: np.ndarray  # [BLOCK]
    lower: np.ndarray  # [BLOCK]: which critic gave each row the lower value
    chosen: np.ndarray  # [BLOCK]: the rows of one critic


@kernel
def value_gradient(
    model: ActorCritics, batch: Minibatch, noise: np.ndarray, order: np.ndarray, errors: np.ndarray
) -> None:
    count, is_discrete = model.variant.critics, model.variant.kind == LOGITS
    targets = errors  # until the critics have been compared with them
    _find_targets(model, batch, noise[0], order, targets)
    model.value_gradient[:] = 0
    loss = total = 0.0
    share = 1 / (count * len(order))
    for index in range(count):
        transpose_weights(model.critics[index])
    for start in range(0, len(order), BLOCK):
        rows, sizes = order[start : start + BLOCK], model.log_probs
        sizes[:] = 0
        for index in range(count):
            critic = model.critics[index]
            _evaluate(model, critic, batch.inputs.features, rows, batch.raw_actions[start:])
            for i in range(len(rows)):
                taken = int(batch.raw_actions[rows[i], 0]) if is_discrete else 0
                value, weight = critic.outputs[i, taken], batch.weights[rows[i]] * share
                row_loss, gradient = squared_error(value, targets[rows[i]])
                loss, total = loss + weight * row_loss, total + share * value
                sizes[i] += abs(gradient) / (2 * count)
                critic.outputs[i] = 0
                critic.outputs[i, taken] = weight * gradient
            backward(critic, len(rows), model.value_gradient)
        for i in range(len(rows)):
            errors[rows[i]] = sizes[i]
    model.diagnostics[VALUE_LOSS], model.diagnostics[Q_MEAN] = loss, total


@kernel
def policy_gradient(
    model: ActorCritics, batch: Minibatch, noise: np.ndarray, order: np.ndarray
) -> None:
    variant, actor, features = model.variant, model.actor, batch.inputs.features
    count = 1 if variant.kind == DETERMINISTIC else variant.critics
    draws = matrix(noise[1], 0, len(order), model.actions.shape[1])
    transpose_weights(actor)
    for index in range(count):
        transpose_weights(model.critics[index])
    model.policy_gradient[:] = 0
    total = entropy = wanted = 0.0
    for start in range(0, len(order), BLOCK):
        rows = order[start : start + BLOCK]
        _choose(model, actor, features, batch.inputs.masks, rows, draws[start:], 0.0)
        for index in range(count):
            _evaluate(model, model.critics[index], features, rows, model.actions)
        for i in range(len(rows)):
            total += _soft_value(model, model.critics, count, i)
            entropy -= model.log_probs[i]
            if variant.kind == LOGITS:
                allowed = 0
                for is_allowed in batch.inputs.masks[rows[i]]:
                    allowed += is_allowed
                wanted += variant.target_entropy * math.log(allowed)
            else:
                wanted += variant.target_entropy
        if variant.kind == LOGITS:
            _differentiate_logits(model, len(rows), 1 / len(order))
        else:
            _differentiate_actions(model, count, draws[start : start + len(rows)], 1 / len(order))
        backward(actor, len(rows), model.policy_gradient)
    model.diagnostics[POLICY_LOSS] = -total / len(order)
    model.diagnostics[ENTROPY] = entropy / len(order)
    model.alpha_gradient[0] = (entropy - wanted) / len(order)


@kernel_inlined
def _find_targets(
    model: ActorCritics, batch: Minibatch, noise: np.ndarray, order: np.ndarray, targets: np.ndarray
) -> None:
    variant, (features, _, masks, _) = model.variant, batch.next_inputs
    draws = matrix(noise, 0, len(order), model.actions.shape[1])
    transpose_weights(model.next_actor)
    for index in range(variant.critics):
        transpose_weights(model.target_critics[index])
    for start in range(0, len(order), BLOCK):
        rows = order[start : start + BLOCK]
        _choose(model, model.next_actor, features, masks, rows, draws[start:], variant.target_noise)
        for index in range(variant.critics):
            _evaluate(model, model.target_critics[index], features, rows, model.actions)
        for i in range(len(rows)):
            next_value = _soft_value(model, model.target_critics, variant.critics, i)
            targets[rows[i]] = batch.rewards[rows[i]] + batch.discounts[rows[i]] * next_value


@kernel_inlined
def _choose(
    model: ActorCritics,
    actor: Mlp,
    features: np.ndarray,
    masks: np.ndarray,
    rows: np.ndarray,
    draws: np.ndarray,
    smoothing: float,
) -> None:
    """Fill `actions` and `log_probs`. For a discrete action that is the expected log-prob."""
    forward(actor, model.normalizer, features, rows)
    outputs, actions, kind = actor.outputs[: len(rows)], model.actions, model.variant.kind
    width, limit = actions.shape[1], model.variant.target_noise_clip
    if kind == LOGITS:
        log_softmax(outputs, actions, model.choices, masks, rows)
    for i in range(len(rows)):
        log_prob = 0.0
        for j in range(width):
            if kind == LOGITS:
                log_prob += actions[i, j] * outputs[i, j]
            elif kind == DETERMINISTIC:
                shift = min(max(smoothing * draws[i, j], -limit), limit)
                actions[i, j] = min(max(math.tanh(outputs[i, j]) + shift, -1.0), 1.0)
            else:
                z, log_std = draws[i, j], _clamped(outputs[i, width + j])
                x = outputs[i, j] + math.exp(log_std) * z
                decay = math.exp(-2 * abs(x))
                actions[i, j] = math.copysign((1 - decay) / (1 + decay), x)  # tanh
                log_jacobian = 2 * (math.log(2 / (1 + decay)) - abs(x))
                log_prob -= 0.5 * z * z + log_std + HALF_LOG_TAU + log_jacobian
        model.log_probs[i] = log_prob


@kernel_inlined
def _evaluate(
    model: ActorCritics, critic: Mlp, features: np.ndarray, rows: np.ndarray, actions: np.ndarray
) -> None:
    inputs, first = inputs_of(critic), features.shape[1]
    for i in range(len(rows)):
        for j in range(inputs.shape[1] - first):
            inputs[i, first + j] = actions[i, j]
    forward(critic, model.normalizer, features, rows)


@kernel_inlined
def _soft_value(model: ActorCritics, critics: tuple[Mlp, Mlp], count: int, i: int) -> float:
    """The lower of the critics' values for what `_choose` gave, and the bonus for its entropy."""
    first, last = critics[0].outputs, critics[count - 1].outputs
    value: float = -math.exp(model.log_alpha[0]) * model.log_probs[i]
    for j in range(first.shape[1]):
        probability = model.actions[i, j] if model.variant.kind == LOGITS else 1.0
        value += probability * min(first[i, j], last[i, j])
    return value


@kernel_inlined
def _differentiate_logits(model: ActorCritics, rows: int, share: float) -> None:
    """Overwrite the actor's log-probs with the gradient of the loss for its logits."""
    outputs, alpha = model.actor.outputs, math.exp(model.log_alpha[0])
    first, last = model.critics[0].outputs, model.critics[1].outputs
    for i in range(rows):
        mean = _soft_value(model, model.critics, 2, i)
        for j in range(outputs.shape[1]):
            value = min(first[i, j], last[i, j]) - alpha * outputs[i, j]
            outputs[i, j] = share * model.actions[i, j] * (mean - value)


@kernel_inlined
def _differentiate_actions(
    model: ActorCritics, count: int, draws: np.ndarray, share: float
) -> None:
    """Overwrite the actor's outputs with the gradient of the loss, through the lower critic."""
    rows = len(draws)
    first, last = model.critics[0].outputs, model.critics[count - 1].outputs
    for i in range(rows):
        model.lower[i] = first[i, 0] > last[i, 0]
    for index in range(count):
        size = 0
        for i in range(rows):
            model.chosen[size] = i
            size += model.lower[i] == index
        backward_to_inputs(model.critics[index], model.chosen[:size], model.by_actions)
        _through_tanh(model, model.chosen[:size], draws, share)


@kernel_inlined
def _through_tanh(model: ActorCritics, rows: np.ndarray, draws: np.ndarray, share: float) -> None:
    outputs, width = model.actor.outputs, draws.shape[1]
    weight = share * math.exp(model.log_alpha[0])  # of a log-prob in the loss
    for place in range(len(rows)):
        i = rows[place]
        for j in range(width):
            action = model.actions[i, j]
            by_mean = -share * model.by_actions[place, j] * (1 - action * action)
            if model.variant.kind != DETERMINISTIC:
                by_mean += 2 * weight * action
                log_std = outputs[i, width + j]
                is_free = log_std == _clamped(log_std)
                by_log_std = by_mean * math.exp(log_std) * draws[i, j] - weight
                outputs[i, width + j] = by_log_std if is_free else 0.0
            outputs[i, j] = by_mean


@kernel_inlined
def _clamped(log_std: float) -> float:
    return min(max(log_std, _LEAST_LOG_STD), _MOST_LOG_STD)
