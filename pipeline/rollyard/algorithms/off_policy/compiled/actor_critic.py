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
from rollyard.nn.compiled.value_heads import (
    Head,
    differentiate_value,
    fill_targets,
    loss_of,
    value_of,
)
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
    head: Head  # the scalar one, for a discrete action
    choices: np.ndarray
    log_alpha: np.ndarray
    is_pessimistic: np.ndarray
    value_gradient: np.ndarray
    policy_gradient: np.ndarray  # its offsets are the actor's, whose `weights` start with it
    alpha_gradient: np.ndarray
    diagnostics: np.ndarray
    # Scratch. For a discrete action, `actions` holds the probability of each.
    actions: np.ndarray  # [BLOCK, actions]
    by_actions: np.ndarray  # [BLOCK, actions]
    log_probs: np.ndarray  # [BLOCK]
    trusted: np.ndarray  # [BLOCK]: the critic that values each row's continuous action
    targets: np.ndarray  # [rows of the minibatch, atoms]
    chosen: np.ndarray  # [BLOCK]: the rows of one critic


@kernel
def value_gradient(
    model: ActorCritics, batch: Minibatch, noise: np.ndarray, order: np.ndarray, errors: np.ndarray
) -> None:
    count, is_discrete = model.variant.critics, model.variant.kind == LOGITS
    head, atoms = model.head, len(model.head.atoms)
    _find_targets(model, batch, noise[0], order)
    model.value_gradient[:] = errors[:] = 0
    loss = total = 0.0
    share = 1 / (count * len(order))
    for index in range(count):
        transpose_weights(model.critics[index])
    for start in range(0, len(order), BLOCK):
        rows = order[start : start + BLOCK]
        for index in range(count):
            critic = model.critics[index]
            _evaluate(model, critic, batch.inputs.features, rows, batch.raw_actions[start:])
            for i in range(len(rows)):
                row, outputs = rows[i], critic.outputs[i]
                taken = int(batch.raw_actions[row, 0]) if is_discrete else 0
                row_loss, error, value = loss_of(head, outputs[taken:], model.targets[row])
                weight = batch.weights[row] * np.float32(share)
                loss, total = loss + weight * row_loss, total + share * value
                errors[row] += error / count
                outputs[:] = 0
                by_taken = outputs[taken:]
                for atom in range(atoms):
                    by_taken[atom] = weight * head.gradient[atom]
            backward(critic, len(rows), model.value_gradient)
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
            for j in range(actor.outputs.shape[1] if variant.kind == DETERMINISTIC else 0):
                total -= variant.saturation_cost * actor.outputs[i, j] * actor.outputs[i, j]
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
    model: ActorCritics, batch: Minibatch, noise: np.ndarray, order: np.ndarray
) -> None:
    variant, (features, _, masks, _, _) = model.variant, batch.next_inputs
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
            reward, discount = batch.rewards[rows[i]], batch.discounts[rows[i]]
            next_value = _soft_value(model, model.target_critics, variant.critics, i)
            if len(model.head.atoms) == 1:
                model.targets[rows[i], 0] = reward + discount * next_value
            else:
                soft_reward = reward + discount * np.float32(_entropy_bonus(model, i))
                outputs = model.target_critics[model.trusted[i]].outputs[i]
                fill_targets(model.head, model.targets[rows[i]], soft_reward, discount, outputs)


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


@kernel
def _soft_value(model: ActorCritics, critics: tuple[Mlp, Mlp], count: int, i: int) -> float:
    """The trusted critic's value for what `_choose` gave, and the bonus for its entropy."""
    first, last = critics[0].outputs, critics[count - 1].outputs
    value = _entropy_bonus(model, i)
    if model.variant.kind == LOGITS:
        for j in range(first.shape[1]):
            value += model.actions[i, j] * min(first[i, j], last[i, j])
        return value
    model.trusted[i] = i % count
    own = value_of(model.head, critics[i % count].outputs[i])
    if count > 1 and model.is_pessimistic[0]:
        other = value_of(model.head, critics[1 - i % 2].outputs[i])
        if other < own:
            model.trusted[i], own = 1 - i % 2, other
    return value + float(own)


@kernel_inlined
def _entropy_bonus(model: ActorCritics, i: int) -> float:
    bonus: float = -math.exp(model.log_alpha[0]) * model.log_probs[i]
    return bonus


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
    """Overwrite the actor's outputs with the gradient of the loss, through the trusted critic."""
    rows = len(draws)
    for i in range(rows):
        differentiate_value(model.head, model.critics[model.trusted[i]].outputs[i])
    for index in range(count):
        size = 0
        for i in range(rows):
            model.chosen[size] = i
            size += model.trusted[i] == index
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
            if model.variant.kind == DETERMINISTIC:
                by_mean += 2 * share * model.variant.saturation_cost * outputs[i, j]
            else:
                by_mean += 2 * weight * action
                log_std = outputs[i, width + j]
                is_free = log_std == _clamped(log_std)
                by_log_std = by_mean * math.exp(log_std) * draws[i, j] - weight
                outputs[i, width + j] = by_log_std if is_free else 0.0
            outputs[i, j] = by_mean


@kernel_inlined
def _clamped(log_std: float) -> float:
    return min(max(log_std, _LEAST_LOG_STD), _MOST_LOG_STD)
