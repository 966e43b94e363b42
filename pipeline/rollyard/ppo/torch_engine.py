"""The torch engine: any device, and the reference that the compiled engine must equal."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch.optim.adam import adam as adam_step

from rollyard.environment.inputs import Inputs
from rollyard.kernels import specialize
from rollyard.ppo.engine import (
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPSILON,
    AdamState,
    Batch,
    Coefficients,
    Diagnostics,
)
from rollyard.ppo.loss import ppo_loss
from rollyard.ppo.networks.base import InputTensors, Network, as_tensor
from rollyard.ppo.sampling import Sampler, sample
from rollyard.ppo.team import ALONE, Team

_KL = Diagnostics._fields.index("approx_kl")
# Bounds the memory that the critic's pass over a whole rollout takes.
_NUMBERS_AT_ONCE = 2**22


class TorchActor:
    def __init__(self, network: Network, num_envs: int) -> None:
        self.network, self._sampler = network, Sampler.of(network.decoder, num_envs)
        table = np.zeros((1, 1), np.float32)
        examples = table, table, table > 0, table, table, table[0]
        self._sample = specialize(sample, self._sampler, 0, *examples)
        self._inputs: Inputs | None = None

    def take_weights(self) -> None:
        """It reads the network's own."""

    def act(
        self, inputs: Inputs, noise: np.ndarray, decisions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        if inputs is not self._inputs:  # a collector writes each step into the same arrays
            self._inputs, self._tensors = inputs, InputTensors._make(map(torch.from_numpy, inputs))
        with torch.set_grad_enabled(False):
            embedding, memory = self.network.embed(self._tensors)
            scores, log_deviations = self.network.outputs(embedding)
            outputs = np.array(scores.numpy(), np.float32, order="C")
            log_std = np.array(log_deviations.numpy(), np.float32, order="C", ndmin=2)
        self._sample(self._sampler, 0, outputs, log_std, inputs.masks, noise, decisions, log_probs)
        if inputs.memory.size:
            inputs.memory[:] = memory.numpy()
        return self._sampler.values


class TorchEngine:
    def __init__(self, network: Network, adam: AdamState, team: Team = ALONE) -> None:
        self.network, self.adam, self.team = network, adam, team
        self.device = network.weights.device
        self._parameters = network.trained_parameters()

    @torch.no_grad()
    def values(self, inputs: Inputs) -> np.ndarray:
        values = np.empty(len(inputs.features), np.float32)
        block = max(1, _NUMBERS_AT_ONCE // max(sum(part.shape[1] for part in inputs), 256))
        for start in range(0, len(values), block):
            rows = slice(start, start + block)
            embedding, _ = self.network.embed(InputTensors.of(inputs.at(rows), self.device))
            values[rows] = self.network.value(embedding).cpu().numpy()
        return values

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        # Images stay bytes here too, and become floats one minibatch at a time.
        inputs = InputTensors.of(batch.inputs, self.device)
        columns = [as_tensor(column, self.device) for column in batch[2:]]
        # What a learner with no row in a minibatch brings to it, with a weight of zero.
        diagnostics = self.adam.gradient.new_zeros(Diagnostics._fields.index("grad_norm"))
        epochs = []
        for shuffled, on_device in zip(order, as_tensor(order, self.device), strict=True):
            minibatches, in_order = [], [column[on_device] for column in columns]
            for start, stop in pairwise(bounds.tolist()):
                if stop > start:
                    rows, starts = (
                        on_device[start:stop],
                        batch.sequence_starts[shuffled[start:stop]],
                    )
                    starts[0] = True  # the minibatch before may have cut a sequence in two
                    decisions, log_probs, advantages, targets = (
                        column[start:stop] for column in in_order
                    )
                    loss, diagnostics = ppo_loss(
                        self.network,
                        inputs.at(rows),
                        starts,
                        decisions,
                        log_probs,
                        advantages,
                        targets,
                        coefficients,
                    )
                    self._differentiate(loss)
                if self.team.size > 1:
                    diagnostics = self._average(diagnostics, stop - start)
                minibatches.append(torch.cat([diagnostics, self._descend(coefficients)[None]]))
            epochs.append(torch.stack(minibatches).mean(0))
            # Reading the KL waits for the device, so it is read only when there is a target.
            if coefficients.target_kl < math.inf and epochs[-1][_KL] > coefficients.target_kl:
                break
        return Diagnostics._make([*torch.stack(epochs).mean(0).tolist(), len(epochs)])

    def _differentiate(self, loss: torch.Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.adam.gradient)

    def _average(self, diagnostics: torch.Tensor, rows: int) -> torch.Tensor:
        """The gradient and the diagnostics of the whole minibatch, in one exchange."""
        gradient = self.adam.gradient
        mean = self.team.average(torch.cat([gradient, diagnostics]), rows)
        gradient.copy_(mean[: len(gradient)])
        return mean[len(gradient) :]

    def _descend(self, coefficients: Coefficients) -> torch.Tensor:
        """One fused step of Adam on the clipped gradient; returns the norm before clipping.

        On the flat tensors, which the compiled engine shares. An `Optimizer` would keep its own,
        and add seconds of imports to every start.
        """
        adam = self.adam
        norm: torch.Tensor = torch.linalg.vector_norm(adam.gradient)
        gradient = adam.gradient * (coefficients.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        adam_step(
            params=[self.network.weights],
            grads=[gradient],
            exp_avgs=[adam.first_moment],
            exp_avg_sqs=[adam.second_moment],
            max_exp_avg_sqs=[],
            state_steps=[norm.new_full((), adam.steps)],
            fused=True,
            lr=coefficients.lr,
            beta1=ADAM_BETA1,
            beta2=ADAM_BETA2,
            eps=ADAM_EPSILON,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        adam.steps += 1
        return norm
