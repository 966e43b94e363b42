"""The gradient of the losses by autograd, on any device. The compiled engine must equal it."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.offline import losses
from rollyard.algorithms.offline.losses import Minibatch
from rollyard.algorithms.offline.network import OfflineNetwork
from rollyard.algorithms.offline.params import BCParams, CQLParams, IQLParams, MarwilParams

_JUDGES: dict[type, Any] = {
    BCParams: losses.cloning,
    MarwilParams: losses.marwil,
    IQLParams: losses.iql,
    CQLParams: losses.cql,
}


class OfflineEngine(Protocol):
    def actor_outputs(self, features: np.ndarray) -> np.ndarray: ...

    def differentiate(self, batch: Minibatch) -> None:
        """Fill the gradient, which is laid out as the network's weights are."""

    def diagnostics(self) -> list[float]:
        """The latest minibatch's loss of the actor, loss of the critics, and mean value."""


class TorchEngine:
    """On a GPU, only `actor_outputs` and `diagnostics` wait for the device."""

    def __init__(
        self, network: OfflineNetwork, target: OfflineNetwork, params: BCParams, gradient: Tensor
    ) -> None:
        self._network, self._target, self._params = network, target, params
        self._gradient, self._parameters = gradient, network.trained_parameters()
        self._diagnostics: list[Tensor] = []

    @torch.no_grad()
    def actor_outputs(self, features: np.ndarray) -> np.ndarray:
        outputs: np.ndarray = self._network.actor(self._sent(features)).numpy(force=True)
        return outputs

    def differentiate(self, batch: Minibatch) -> None:
        network, batch = self._network, Minibatch._make(map(self._sent, batch))
        judged = _JUDGES[type(self._params)](network, self._target, batch, self._params)
        actor_loss = losses.actor_loss(network, batch, judged.weights)
        loss = actor_loss + judged.value_loss
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._gradient)
        self._diagnostics = [each.detach() for each in (actor_loss, *judged[1:])]

    def diagnostics(self) -> list[float]:
        return torch.stack(self._diagnostics).tolist()

    def _sent(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._gradient.device, non_blocking=True)
