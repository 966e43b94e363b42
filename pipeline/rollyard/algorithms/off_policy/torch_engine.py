"""The gradients of the losses by autograd, on any device. The compiled engine must equal it."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.off_policy import losses
from rollyard.algorithms.off_policy.losses import Agent, MinibatchTensors
from rollyard.algorithms.off_policy.replay import Minibatch
from rollyard.algorithms.off_policy.variant import (
    ACTION_VALUES,
    DETERMINISTIC,
    ENTROPY,
    GAUSSIAN,
    GRAD_NORM,
    LOGITS,
    POLICY_LOSS,
    Q_MEAN,
    VALUE_LOSS,
)
from rollyard.nn.adam import AdamState, adam_step
from rollyard.nn.compiled.patches import use_distinct_patches
from rollyard.nn.network import InputTensors
from rollyard.nn.sets import context_of

_VALUE_LOSSES = {
    ACTION_VALUES: losses.dqn_loss,
    DETERMINISTIC: losses.td3_value_loss,
    GAUSSIAN: losses.sac_value_loss,
    LOGITS: losses.discrete_sac_value_loss,
}
_POLICY_LOSSES = {
    DETERMINISTIC: losses.td3_policy_loss,
    GAUSSIAN: losses.sac_policy_loss,
    LOGITS: losses.discrete_sac_policy_loss,
}


class Optimizers(NamedTuple):
    values: AdamState
    policy: AdamState
    alpha: AdamState

    @classmethod
    def fresh(cls, agent: Agent) -> "Optimizers":
        return cls._make(map(AdamState.fresh, trained_weights(agent)))


def trained_weights(agent: Agent) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of each of the `Optimizers`."""
    weights, count = agent.network.weights, agent.network.num_value_weights
    return weights[:count], weights[count:], agent.log_alpha


class ReplayEngine(Protocol):
    def improve_values(self, batch: Minibatch, noise: np.ndarray, lr: float, limit: float) -> None:
        """One step of Adam, on a gradient whose norm is clipped to `limit`."""

    def improve_policy(self, batch: Minibatch, noise: np.ndarray, lr: float, limit: float) -> None:
        """The same for the actor and SAC's entropy weight, after `improve_values` on that batch."""

    def errors(self) -> np.ndarray:
        """Each row's, in the latest `improve_values`."""

    def diagnostics(self) -> list[float]: ...

    def set_diagnostics(self, values: list[float]) -> None: ...


class TorchReplayEngine:
    """On a GPU, only `errors` and `diagnostics` wait for the device."""

    def __init__(self, agent: Agent, optimizers: Optimizers) -> None:
        self._agent, self._optimizers, network = agent, optimizers, agent.network
        self._weights, self._device = trained_weights(agent), network.weights.device
        if self._device.type == "cpu":
            use_distinct_patches(network)
            use_distinct_patches(agent.target)
        self._policy_parameters = (
            list(network.actor.parameters()) if network.variant.critics else []
        )
        trained = network.trained_parameters()
        self._value_parameters = trained[: len(trained) - len(self._policy_parameters)]
        self._diagnostics = list(network.weights.new_zeros(GRAD_NORM + 1))

    def improve_values(self, batch: Minibatch, noise: np.ndarray, lr: float, limit: float) -> None:
        agent, adam = self._agent, self._optimizers.values
        self._batch, self._noise = self._held(batch), self._sent(noise)
        embedding, _ = agent.network.embed(self._batch.inputs)
        value_loss = _VALUE_LOSSES[agent.network.variant.kind]
        result = value_loss(agent, self._batch, embedding, self._noise)
        loss = (self._batch.weights * result.losses).mean()
        adam.differentiate(loss, self._value_parameters)
        agent.network.rejoin_recurrent_weights()
        agent.target.rejoin_recurrent_weights()
        self._diagnostics[GRAD_NORM] = adam_step(self._weights[0], adam, lr, limit)
        agent.network.project_weights()
        self._diagnostics[VALUE_LOSS] = loss.detach()
        self._diagnostics[Q_MEAN] = result.values.detach().mean()
        # Only the values train the encoder (Yarats et al., 2021, arXiv:1910.01741).
        self._errors, self._embedding = result.errors.detach(), context_of(embedding).detach()

    def improve_policy(self, batch: Minibatch, noise: np.ndarray, lr: float, limit: float) -> None:
        agent, (_, adam, alpha_adam) = self._agent, self._optimizers
        policy_loss = _POLICY_LOSSES[agent.network.variant.kind]
        loss, entropy, excess = policy_loss(agent, self._batch, self._embedding, self._noise)
        adam.differentiate(loss, self._policy_parameters)
        adam_step(self._weights[1], adam, lr, limit)
        if agent.network.variant.kind != DETERMINISTIC:
            alpha_adam.gradient[0] = excess.detach()
            adam_step(agent.log_alpha, alpha_adam, lr, limit)
        self._diagnostics[POLICY_LOSS], self._diagnostics[ENTROPY] = loss.detach(), entropy.detach()

    def errors(self) -> np.ndarray:
        return self._errors.numpy(force=True)

    def diagnostics(self) -> list[float]:
        return torch.stack(self._diagnostics).tolist()

    def set_diagnostics(self, values: list[float]) -> None:
        self._diagnostics = list(self._sent(np.array(values, np.float32)))

    def _held(self, batch: Minibatch) -> MinibatchTensors:
        inputs, next_inputs = (
            InputTensors._make([*map(self._sent, each[:4]), each.items])
            for each in (batch.inputs, batch.next_inputs)
        )
        raw_actions, rewards, discounts = map(self._sent, batch[1:4])
        weights = self._sent(batch.weights)
        return MinibatchTensors(inputs, raw_actions, rewards, discounts, next_inputs, weights)

    def _sent(self, array: np.ndarray) -> Tensor:
        # CUDA has read memory that is not pinned by the time this returns, so it can be refilled.
        return torch.from_numpy(array).to(self._device, non_blocking=True)
