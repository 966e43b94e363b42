"""The torch engine: any device, and the reference that the compiled engine must equal."""

import math
from itertools import pairwise

import numpy as np
import torch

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
from rollyard.ppo.network import ActorCritic

_KL = Diagnostics._fields.index("approx_kl")


class TorchActor:
    def __init__(self, network: ActorCritic) -> None:
        self.network = network

    @torch.no_grad()
    def act(
        self,
        observations: np.ndarray,
        noise: np.ndarray,
        decisions: np.ndarray,
        log_probs: np.ndarray,
    ) -> np.ndarray:
        network = self.network
        distribution = network.distribution(network.normalize(torch.from_numpy(observations)))
        sampled = distribution.sample(torch.from_numpy(noise))
        decisions[:] = sampled.numpy()
        log_probs[:] = distribution.log_prob(sampled).numpy()
        return network.decoder.to_values(decisions)


class TorchEngine:
    def __init__(self, network: ActorCritic, adam: AdamState) -> None:
        self.network, self.adam = network, adam
        self.device = network.weights.device
        self._parameters = list(network.parameters())

    @torch.no_grad()
    def values(self, observations: np.ndarray) -> np.ndarray:
        features = self.network.normalize(self._tensor(observations))
        return self.network.value(features).cpu().numpy()

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        observations, *others = map(self._tensor, batch)
        columns = [self.network.normalize(observations), *others]
        epochs = []
        for shuffled in self._tensor(order):
            minibatches = []
            for start, stop in pairwise(bounds.tolist()):
                features, decisions, log_probs, advantages, targets = (
                    column[shuffled[start:stop]] for column in columns
                )
                loss, diagnostics = ppo_loss(
                    self.network, features, decisions, log_probs, advantages, targets, coefficients
                )
                grad_norm = self._descend(loss, coefficients)
                minibatches.append(torch.cat([diagnostics, grad_norm[None]]))
            epochs.append(torch.stack(minibatches).mean(0))
            # Reading the KL waits for the device, so it is read only when there is a target.
            if coefficients.target_kl < math.inf and epochs[-1][_KL] > coefficients.target_kl:
                break
        return Diagnostics._make([*torch.stack(epochs).mean(0).tolist(), len(epochs)])

    def _descend(self, loss: torch.Tensor, coefficients: Coefficients) -> torch.Tensor:
        """One step of Adam on the clipped gradient; returns the norm before clipping.

        Written out on the flat tensors, which the compiled engine shares. `torch.optim` would
        also add seconds of imports to every start.
        """
        adam = self.adam
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            torch.cat([gradient.reshape(-1) for gradient in gradients], out=adam.gradient)
            norm: torch.Tensor = torch.linalg.vector_norm(adam.gradient)
            gradient = adam.gradient * (coefficients.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            adam.steps += 1
            adam.first_moment.lerp_(gradient, 1 - ADAM_BETA1)
            adam.second_moment.lerp_(gradient.square(), 1 - ADAM_BETA2)
            spread = (adam.second_moment / (1 - ADAM_BETA2**adam.steps)).sqrt_().add_(ADAM_EPSILON)
            step_size = coefficients.lr / (1 - ADAM_BETA1**adam.steps)
            self.network.weights.addcdiv_(adam.first_moment, spread, value=-step_size)
        return norm

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        # Arrays from Ray's object store are read-only, which torch does not take.
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device)
