"""All the epochs and minibatches of an update in one compiled call. Equals `TorchEngine`.

The gradients of `ppo_loss` are derived analytically. A property test compares the two engines.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from rollyard.algorithms.on_policy.compiled.policy_loss import (
    APPROX_KL,
    EPOCHS,
    GRAD_NORM,
    VALUE_LOSS,
    differentiate_policy_loss,
)
from rollyard.algorithms.on_policy.engine import Batch, Coefficients, Diagnostics
from rollyard.environment.spaces.inputs import Inputs
from rollyard.kernels import kernel, kernel_inlined, specialize
from rollyard.nn.actor_critic import ActorCritic
from rollyard.nn.adam import AdamState, compiled_adam_step
from rollyard.nn.compiled.matrices import matrix
from rollyard.nn.compiled.mlp import (
    BLOCK,
    Mlp,
    Normalizer,
    backward,
    forward,
    inputs_of,
    transpose_weights,
    view_mlp,
    view_normalizer,
)
from rollyard.nn.compiled.second_core import (
    CLOSED,
    SecondCore,
    cancel_or_await_job,
    claim_job,
    finish_job,
    post_job,
)
from rollyard.nn.compiled.value_heads import squared_error
from rollyard.nn.network import Network


class _Model(NamedTuple):
    actor: Mlp
    critic: Mlp
    normalizer: Normalizer
    choices: np.ndarray
    log_std: np.ndarray
    precision: np.ndarray  # scratch: 1 / std
    gradient: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray


class CompiledEngine:
    def __init__(self, network: Network, adam: AdamState, has_second_core: bool = False) -> None:
        assert isinstance(network, ActorCritic)
        self.adam, self._second_core = adam, SecondCore(has_second_core)
        actor, critic = view_mlp(network, network.actor), view_mlp(network, network.critic)
        self._model = model = _Model(
            actor,
            critic,
            view_normalizer(network),
            network.decoder.choices,
            network.log_std.detach().numpy(),
            np.zeros(network.decoder.num_continuous),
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
            indices,
            False,
        )

    def hold(self, inputs: Inputs) -> Inputs:
        return inputs.map(np.ascontiguousarray)

    def values(self, inputs: Inputs) -> np.ndarray:
        model, features = self._model, _floats(inputs.features)
        values = np.empty(len(features), np.float32)
        self._values(model.critic, model.normalizer, features, np.arange(len(values)), values)
        return values

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        batch = Batch(batch.inputs, batch.sequence_starts, *map(_floats, batch[2:]))
        diagnostics = np.zeros(len(Diagnostics._fields))
        arguments = self._model, batch, order, bounds, coefficients, self.adam.steps, diagnostics
        self.adam.steps = self._second_core.run(functools.partial(self._update, *arguments))
        return Diagnostics._make(diagnostics.tolist())


def _floats(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float32)


@kernel_inlined
def _forward_critic(
    critic: Mlp, normalizer: Normalizer, features: np.ndarray, rows: np.ndarray
) -> None:
    """A central critic also takes the columns after the observation's, as they are."""
    inputs = inputs_of(critic)
    for row in range(len(rows)):
        for i in range(len(normalizer.mean), features.shape[1]):
            inputs[row, i] = features[rows[row], i]
    forward(critic, normalizer, features, rows)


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
        _forward_critic(critic, normalizer, observations, rows[start : start + BLOCK])
        for row in range(min(BLOCK, len(rows) - start)):
            values[start + row] = critic.outputs[row, 0]


@kernel
def _update(
    model: _Model,
    batch: Batch,
    order: np.ndarray,
    bounds: np.ndarray,
    coefficients: Coefficients,
    adam_steps: int,
    diagnostics: np.ndarray,
    job_slot: np.ndarray,
    is_helper: bool,
) -> int:
    """Returns Adam's count of steps. A helper thread may find the critic's gradients meanwhile."""
    minibatches = len(bounds) - 1
    if is_helper:
        job = claim_job(job_slot)
        while job != CLOSED:
            epoch, minibatch = divmod(job, minibatches)
            rows = order[epoch][bounds[minibatch] : bounds[minibatch + 1]]
            _critic_gradient(model, batch, rows, coefficients.value_coef, diagnostics)
            finish_job(job_slot)
            job = claim_job(job_slot)
        return adam_steps
    for epoch in range(len(order)):
        kl_before = diagnostics[APPROX_KL]
        for minibatch in range(minibatches):
            rows = order[epoch][bounds[minibatch] : bounds[minibatch + 1]]
            job = epoch * minibatches + minibatch
            post_job(job_slot, job)
            _actor_gradient(model, batch, rows, coefficients, diagnostics)
            if cancel_or_await_job(job_slot, job):
                _critic_gradient(model, batch, rows, coefficients.value_coef, diagnostics)
            adam_steps += 1
            diagnostics[GRAD_NORM] += compiled_adam_step(
                model.actor.weights,
                model.gradient,
                model.first_moment,
                model.second_moment,
                coefficients.lr,
                coefficients.max_grad_norm,
                adam_steps,
            )
        diagnostics[EPOCHS] += 1
        if (diagnostics[APPROX_KL] - kl_before) / minibatches > coefficients.target_kl:
            break
    for index in range(EPOCHS):
        diagnostics[index] /= diagnostics[EPOCHS] * minibatches
    return adam_steps


@kernel_inlined
def _critic_gradient(
    model: _Model, batch: Batch, minibatch: np.ndarray, value_coef: float, diagnostics: np.ndarray
) -> None:
    """Fill the critic's part of the gradient, which is the end of the flat vector."""
    critic, share, loss = model.critic, 1 / len(minibatch), 0.0
    model.gradient[critic.offsets[0] :] = 0
    transpose_weights(critic)
    for start in range(0, len(minibatch), BLOCK):
        rows = minibatch[start : start + BLOCK]
        _forward_critic(critic, model.normalizer, batch.inputs.features, rows)
        for row in range(len(rows)):
            target = batch.value_targets[rows[row]]
            row_loss, gradient = squared_error(critic.outputs[row, 0], target)
            loss += row_loss * share
            critic.outputs[row, 0] = value_coef * share * gradient
        backward(critic, len(rows), model.gradient)
    diagnostics[VALUE_LOSS] += loss


@kernel_inlined
def _actor_gradient(
    model: _Model,
    batch: Batch,
    minibatch: np.ndarray,
    coefficients: Coefficients,
    diagnostics: np.ndarray,
) -> None:
    """Fill the rest of the gradient: that of `log_std`, and then the actor's."""
    actor = model.actor
    model.gradient[: model.critic.offsets[0]] = 0
    transpose_weights(actor)
    for i in range(len(model.log_std)):
        model.precision[i] = math.exp(-model.log_std[i])
    for start in range(0, len(minibatch), BLOCK):
        rows = minibatch[start : start + BLOCK]
        forward(actor, model.normalizer, batch.inputs.features, rows)
        outputs, share = actor.outputs[: len(rows)], 1 / len(minibatch)
        scratch = matrix(actor.spare, 0, len(rows), outputs.shape[1])
        differentiate_policy_loss(
            model, outputs, scratch, batch, rows, share, coefficients, diagnostics
        )
        backward(actor, len(rows), model.gradient)
