"""All the epochs and minibatches of an update in one compiled call. Equals `TorchEngine`."""

import math
from typing import NamedTuple

import numpy as np

from rollyard.environment.inputs import Inputs
from rollyard.kernels import kernel, specialize
from rollyard.ppo.compiled.loss import APPROX_KL, EPOCHS, GRAD_NORM, policy_slopes, value_slopes
from rollyard.ppo.compiled.matrices import matrix
from rollyard.ppo.compiled.mlp import (
    BLOCK,
    ZERO,
    Mlp,
    Normalizer,
    backward,
    forward,
    transpose_weights,
    view_mlp,
    view_normalizer,
)
from rollyard.ppo.engine import (
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPSILON,
    AdamState,
    Batch,
    Coefficients,
    Diagnostics,
)
from rollyard.ppo.networks.actor_critic import ActorCritic
from rollyard.ppo.networks.base import Network

# A dead unit's moments would decay into subnormal numbers, on which a CPU is many times slower.
_NEGLIGIBLE = np.float32(1e-30)


class _Model(NamedTuple):
    actor: Mlp
    critic: Mlp
    normalizer: Normalizer
    choices: np.ndarray
    log_std: np.ndarray
    gradient: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray


class CompiledEngine:
    def __init__(self, network: Network, adam: AdamState) -> None:
        assert isinstance(network, ActorCritic)
        self.adam = adam
        actor, critic = view_mlp(network, network.actor), view_mlp(network, network.critic)
        self._model = model = _Model(
            actor,
            critic,
            view_normalizer(network),
            network.decoder.choices,
            network.log_std.detach().numpy(),
            adam.gradient.numpy(),
            adam.first_moment.numpy(),
            adam.second_moment.numpy(),
        )
        table, column = np.zeros((1, 1), np.float32), np.zeros(1, np.float32)
        indices = np.zeros(1, np.int64)
        self._values = specialize(_values, critic, model.normalizer, table, indices, column)
        self._update = specialize(
            _update,
            model,
            Batch(network.encoder.blank(1, 1), np.ones(1, bool), table, column, column, column),
            indices[None],
            indices,
            Coefficients._make([1.0] * 6),
            0,
            np.zeros(1),
        )

    def values(self, inputs: Inputs) -> np.ndarray:
        model, features = self._model, _floats(inputs.features)
        values = np.empty(len(features), np.float32)
        self._values(model.critic, model.normalizer, features, np.arange(len(values)), values)
        return values

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        inputs = batch.inputs.map(np.ascontiguousarray)
        batch = Batch(inputs, batch.sequence_starts, *map(_floats, batch[2:]))
        diagnostics = np.zeros(len(Diagnostics._fields))
        self.adam.steps = self._update(
            self._model, batch, order, bounds, coefficients, self.adam.steps, diagnostics
        )
        return Diagnostics._make(diagnostics.tolist())


def _floats(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float32)


@kernel
def _values(
    critic: Mlp,
    normalizer: Normalizer,
    observations: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
) -> None:
    transpose_weights(critic)
    for start in range(0, len(rows), BLOCK):
        outputs = forward(critic, normalizer, observations, rows[start : start + BLOCK])
        for row in range(len(outputs)):
            values[start + row] = outputs[row, 0]


@kernel
def _update(
    model: _Model,
    batch: Batch,
    order: np.ndarray,
    bounds: np.ndarray,
    coefficients: Coefficients,
    adam_steps: int,
    diagnostics: np.ndarray,
) -> int:
    actor, critic, normalizer, choices, log_std, gradient, _, _ = model
    minibatches = len(bounds) - 1
    for epoch in range(len(order)):
        kl_before = diagnostics[APPROX_KL]
        for minibatch in range(minibatches):
            first, stop = bounds[minibatch], bounds[minibatch + 1]
            share = 1 / (stop - first)
            gradient[:] = 0
            transpose_weights(actor)
            transpose_weights(critic)
            for start in range(first, stop, BLOCK):
                rows = order[epoch][start : min(start + BLOCK, stop)]
                outputs = forward(actor, normalizer, batch.inputs.features, rows)
                policy_slopes(
                    outputs,
                    matrix(actor.spare, *outputs.shape),
                    choices,
                    log_std,
                    batch,
                    rows,
                    share,
                    coefficients,
                    gradient,
                    diagnostics,
                )
                backward(actor, len(rows), gradient)
                values = forward(critic, normalizer, batch.inputs.features, rows)
                value_slopes(
                    values, batch.value_targets, rows, share, coefficients.value_coef, diagnostics
                )
                backward(critic, len(rows), gradient)
            adam_steps += 1
            diagnostics[GRAD_NORM] += _descend(model, coefficients, adam_steps)
        diagnostics[EPOCHS] += 1
        if (diagnostics[APPROX_KL] - kl_before) / minibatches > coefficients.target_kl:
            break
    for index in range(EPOCHS):
        diagnostics[index] /= diagnostics[EPOCHS] * minibatches
    return adam_steps


@kernel
def _descend(model: _Model, coefficients: Coefficients, steps: int) -> float:
    weights, gradient = model.actor.weights, model.gradient
    first, second = model.first_moment, model.second_moment
    squares = np.float32(0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
    norm = math.sqrt(squares)
    shrink = np.float32(min(coefficients.max_grad_norm / (norm + 1e-6), 1.0))
    step_size = np.float32(coefficients.lr / (1 - ADAM_BETA1 ** float(steps)))
    unbias = np.float32(1 / (1 - ADAM_BETA2 ** float(steps)))
    for i in range(len(gradient)):
        slope = gradient[i] * shrink
        mean = first[i] + np.float32(1 - ADAM_BETA1) * (slope - first[i])
        square = second[i] + np.float32(1 - ADAM_BETA2) * (slope * slope - second[i])
        first[i] = mean = ZERO if abs(mean) < _NEGLIGIBLE else mean
        second[i] = square = ZERO if square < _NEGLIGIBLE else square
        weights[i] -= step_size * mean / (np.sqrt(square * unbias) + np.float32(ADAM_EPSILON))
    return norm
