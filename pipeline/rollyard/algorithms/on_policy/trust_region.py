"""TRPO's update (Schulman et al., 2015, arXiv:1502.05477), on PPO's rollouts and advantages.

The policy takes one natural gradient step on the whole batch, as long as its mean KL divergence
from the old policy may be. The encoder belongs to the policy, so the critic's steps cannot move it.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.on_policy.engine import MAX_LOG_RATIO, Batch, Coefficients, Diagnostics
from rollyard.algorithms.on_policy.torch_engine import TorchEngine, rows_at_once
from rollyard.nn.actor_critic import AnyActorCritic
from rollyard.nn.adam import AdamState, adam_step
from rollyard.nn.distribution import ActionDistribution
from rollyard.nn.network import InputTensors, as_tensor
from rollyard.nn.sets import Embedding, context_of

# The line search tries this many steps, each this share of the one before.
_TRIES, _SHRINK = 10, 0.8
# The length of the step in a finite difference. Rounding in float32 would swamp a much shorter one.
_PROBE = 1e-2
_GAIN, _KL = 0, 1  # places among the objectives


class _Part(NamedTuple):
    """As many rows of the batch as go through the network at once."""

    share: float
    inputs: InputTensors
    sequence_starts: np.ndarray
    raw_actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    old_policy: ActionDistribution


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, iterations: int) -> Tensor:
    """Solve `product(x) = b` approximately, for a symmetric positive definite `product`."""
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(iterations):
        squares = residual @ residual
        if squares <= 1e-10 * (b @ b):
            break
        image = product(direction)
        if (curvature := direction @ image) <= 0:  # by rounding
            break
        x, residual = x + squares / curvature * direction, residual - squares / curvature * image
        direction = residual + (residual @ residual) / squares * direction
    return x


class TrustRegionEngine(TorchEngine):
    def __init__(
        self, network: AnyActorCritic, adam: AdamState, iterations: int, damping: float
    ) -> None:
        super().__init__(network, adam)
        self._iterations, self._damping = iterations, damping

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        parts = self._parts(batch, order[0])
        gain, kl, entropy = self._improve_policy(parts, coefficients)
        with torch.no_grad():
            embedded = torch.cat([context_of(self._embed(part)) for part in parts])
        embeddings = embedded.new_zeros(len(batch.advantages), embedded.shape[1])
        embeddings[as_tensor(order[0], self.device)] = embedded
        targets, steps = as_tensor(batch.value_targets, self.device), []
        for shuffled in as_tensor(order, self.device):
            for start, stop in pairwise(bounds.tolist()):
                rows = shuffled[start:stop]
                outputs = self.network.value_outputs(embeddings[rows])
                loss = self.network.value_head.losses(outputs, targets[rows]).mean()
                self._differentiate(loss)
                limit = coefficients.max_grad_norm
                norm = adam_step(self.network.weights, self.adam, coefficients.lr, limit)
                steps.append(torch.stack([loss.detach(), norm]))
        value_loss, grad_norm = torch.stack(steps).mean(0).tolist()
        return Diagnostics(-gain, value_loss, entropy, kl, 0.0, grad_norm, len(order))

    def _improve_policy(self, parts: list[_Part], coefficients: Coefficients) -> list[float]:
        """Returns `_measure` for the new policy, which is the old one if no step improves on it."""
        start, entropy_coef = self.network.weights.clone(), coefficients.entropy_coef

        def fisher_times(vector: Tensor) -> Tensor:
            """The Fisher matrix is the KL's Hessian, and at `start` the KL's gradient is zero.

            A finite difference needs no second derivatives, which not every network has.
            """
            length = _PROBE / vector.norm()
            self._set_weights(start + length * vector)
            return self._gradient(parts, _KL, entropy_coef) / length + self._damping * vector

        before = self._measure(parts, entropy_coef)
        gradient = self._gradient(parts, _GAIN, entropy_coef)
        direction = conjugate_gradient(fisher_times, gradient, self._iterations)
        # To second order the KL is step @ Fisher @ step / 2, and Fisher @ direction = gradient.
        if (curvature := float(direction @ gradient)) > 0:
            step = math.sqrt(2 * coefficients.target_kl / curvature) * direction
            for attempt in range(_TRIES):
                self._set_weights(start + _SHRINK**attempt * step)
                gain, kl, _ = after = self._measure(parts, entropy_coef)
                if kl <= coefficients.target_kl and gain > before[0]:
                    return after
        self._set_weights(start)
        return before

    def _set_weights(self, weights: Tensor) -> None:
        self.network.rejoin_recurrent_weights()
        self.network.weights.copy_(weights)

    def _objectives(self, part: _Part, entropy_coef: float) -> Tensor:
        """This part's share of the surrogate objective, of the mean KL and of the entropy."""
        policy = self.network.distribution(self._embed(part), part.inputs.masks)
        ratio = (policy.log_prob(part.raw_actions) - part.log_probs).clamp(max=MAX_LOG_RATIO).exp()
        entropy = policy.mean_entropy()
        gain = (ratio * part.advantages).mean() + entropy_coef * entropy
        return part.share * torch.stack([gain, part.old_policy.kl_to(policy).mean(), entropy])

    @torch.no_grad()
    def _measure(self, parts: list[_Part], entropy_coef: float) -> list[float]:
        totals = torch.stack([self._objectives(part, entropy_coef) for part in parts]).sum(0)
        return totals.tolist()

    def _gradient(self, parts: list[_Part], objective: int, entropy_coef: float) -> Tensor:
        total = torch.zeros_like(self.adam.gradient)
        for part in parts:
            self._differentiate(self._objectives(part, entropy_coef)[objective])
            total += self.adam.gradient
        return total

    def _embed(self, part: _Part) -> Embedding:
        embedding: Embedding = self.network.embed(part.inputs, part.sequence_starts)[0]
        return embedding

    @torch.no_grad()
    def _parts(self, batch: Batch, order: np.ndarray) -> list[_Part]:
        network, parts = self.network, []
        columns = [as_tensor(column, self.device) for column in batch[2:5]]
        for rows in np.array_split(order, math.ceil(len(order) / rows_at_once(batch.inputs))):
            on_device, starts = as_tensor(rows, self.device), batch.sequence_starts[rows]
            starts[0] = True  # the part before may have cut a sequence in two
            inputs = batch.inputs.at(on_device)
            outputs, log_std = network.outputs(network.embed(inputs, starts)[0])
            choices = network.decoder.choices.tolist()
            old_policy = ActionDistribution(outputs, log_std.clone(), choices, inputs.masks)
            raw_actions, log_probs, advantages = (column[on_device] for column in columns)
            share = len(rows) / len(order)
            parts.append(
                _Part(share, inputs, starts, raw_actions, log_probs, advantages, old_policy)
            )
        return parts
