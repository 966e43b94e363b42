"""The gradients of the losses: by autograd on any device, and by hand around compiled MLPs.

A property test compares the two. `adams` has a state for each policy, and then the central MLP's.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.multi_agent.joint import losses
from rollyard.algorithms.multi_agent.joint.losses import OUTPUT_PENALTY, Networks, TeamBatch
from rollyard.nn.adam import AdamState
from rollyard.nn.compiled.mlp import MlpPasses, view_normalizer
from rollyard.nn.compiled.patches import use_distinct_patches
from rollyard.nn.network import InputTensors, as_tensor
from rollyard.nn.torso import DenseLayers


class JointEngine(Protocol):
    """Each method fills in the gradients of the networks that its loss trains."""

    def team_value_gradients(self, batch: TeamBatch) -> tuple[Any, Any]:
        """Returns the loss and the mean value, which may still be on the device."""

    def critic_gradient(self, batch: TeamBatch) -> tuple[Any, Any]: ...

    def actor_gradients(self, batch: TeamBatch, gumbels: list[np.ndarray]) -> Any: ...


class TorchJointEngine:
    def __init__(self, online: Networks, target: Networks, adams: list[AdamState]) -> None:
        self._online, self._target, self._adams = online, target, adams
        self._device = online.policies[0].weights.device
        self._parameters = [network.trained_parameters() for network in online.policies]
        if online.central is not None:
            self._parameters.append(list(online.central.parameters()))
        if self._device.type == "cpu":
            for network in (*online.policies, *target.policies):
                use_distinct_patches(network)

    def team_value_gradients(self, batch: TeamBatch) -> tuple[Any, Any]:
        loss, value = losses.team_value_loss(self._online, self._target, self._held(batch))
        return self._differentiate(loss, slice(None)), value.detach()

    def critic_gradient(self, batch: TeamBatch) -> tuple[Any, Any]:
        loss, value = losses.critic_loss(self._online, self._target, self._held(batch))
        return self._differentiate(loss, slice(-1, None)), value.detach()

    def actor_gradients(self, batch: TeamBatch, gumbels: list[np.ndarray]) -> Any:
        noise = [as_tensor(each, self._device) for each in gumbels]
        return self._differentiate(
            losses.actor_loss(self._online, self._held(batch), noise), slice(-1)
        )

    def _differentiate(self, loss: Tensor, networks: slice) -> Tensor:
        parameters = self._parameters[networks]
        flat = [parameter for own in parameters for parameter in own]
        gradients = iter(torch.autograd.grad(loss, flat, materialize_grads=True))
        for adam, own in zip(self._adams[networks], parameters, strict=True):
            torch.cat([next(gradients).reshape(-1) for _ in own], out=adam.gradient)
        for network in (*self._online.policies, *self._target.policies):
            network.rejoin_recurrent_weights()
        return loss.detach()

    def _held(self, batch: TeamBatch) -> TeamBatch:
        def sent(part: Any) -> Any:
            if isinstance(part, np.ndarray):
                return torch.from_numpy(part).to(self._device, non_blocking=True)
            return (
                list(map(sent, part)) if isinstance(part, list) else InputTensors(*map(sent, part))
            )

        return TeamBatch._make(map(sent, batch))


class CompiledJointEngine:
    """`agents` has the number of each policy's, and `steps` is the size of a minibatch."""

    def __init__(
        self,
        online: Networks,
        target: Networks,
        adams: list[AdamState],
        agents: Sequence[int],
        steps: int,
    ) -> None:
        self._steps, self._gradients = steps, [adam.gradient.numpy() for adam in adams]
        self._edges = np.cumsum(agents)[:-1]  # between the policies, among the agents
        self._options = [network.decoder.num_options for network in online.policies]
        self._online, self._target = (
            [
                MlpPasses(network, network.actor, steps * count, view_normalizer(network))
                for network, count in zip(each.policies, agents, strict=True)
            ]
            for each in (online, target)
        )
        self._central = self._target_central = None
        if online.central is not None and target.central is not None:
            self._central = MlpPasses(online.central, online.central.layers, steps)
            self._layers = online.central.layers
            self._target_central = MlpPasses(target.central, target.central.layers, steps)

    def team_value_gradients(self, batch: TeamBatch) -> tuple[Any, Any]:
        steps, later, taken, chosen = self._steps, [], [], []
        for index, (network, slow) in enumerate(zip(self._online, self._target, strict=True)):
            reached, rows = batch.next_inputs[index], np.arange(len(batch.raw_actions[index]))
            best = np.where(reached.masks, network.forward(reached.features), -np.inf).argmax(
                axis=1
            )
            later.append(slow.forward(reached.features)[rows, best].reshape(steps, -1))
            chosen.append((rows, batch.raw_actions[index][:, 0].astype(np.int64)))
            values = network.forward(batch.inputs[index].features)
            taken.append(values[chosen[-1]].reshape(steps, -1))
        future = _Mixing(
            np.hstack(later) * batch.next_acting, self._target_central, batch.next_context
        )
        mixing = _Mixing(np.hstack(taken) * batch.acting, self._central, batch.context)
        errors = mixing.total - batch.rewards - batch.discounts * future.total
        by_values = mixing.backward(2 * errors / steps, self._gradients[-1]) * batch.acting
        for index, by_taken in enumerate(np.split(by_values, self._edges, axis=1)):
            by_outputs = np.zeros((by_taken.size, self._options[index]), np.float32)
            by_outputs[chosen[index]] = by_taken.ravel()
            self._online[index].backward(by_outputs, self._gradients[index])
        return errors @ errors / steps, mixing.total.mean()

    def critic_gradient(self, batch: TeamBatch) -> tuple[Any, Any]:
        assert self._central is not None
        assert self._target_central is not None
        greedy = []
        for network, inputs in zip(self._target, batch.next_inputs, strict=True):
            outputs = network.forward(inputs.features)
            greedy.append(
                _one_best(outputs, inputs.masks) if inputs.masks.size else np.tanh(outputs)
            )
        reached = np.hstack([batch.next_context, *self._by_agent(greedy, batch.next_acting)])
        wanted = batch.rewards + batch.discounts[:, None] * self._target_central.forward(reached)
        values = self._central.forward(np.hstack([batch.context, *self._taken(batch)]))
        errors, mean = values - wanted, values.mean()
        self._central.backward(2 * errors / errors.size, self._gradients[-1])
        return np.square(errors).mean(), mean

    def actor_gradients(self, batch: TeamBatch, gumbels: list[np.ndarray]) -> Any:
        assert self._central is not None
        outputs = [
            each.forward(x.features) for each, x in zip(self._online, batch.inputs, strict=True)
        ]
        own = [
            _one_best(scores + gumbel, inputs.masks) if inputs.masks.size else np.tanh(scores)
            for scores, gumbel, inputs in zip(outputs, gumbels, batch.inputs, strict=True)
        ]
        loss, by_actions = _own_values(self._layers, batch, self._by_policy(batch), own)
        for index, by_own in enumerate(by_actions):
            scores, masks = outputs[index], batch.inputs[index].masks
            if masks.size:
                soft = _softmax(np.where(masks, scores + gumbels[index], -np.inf))
                by_scores = soft * (by_own - (soft * by_own).sum(axis=1, keepdims=True))
            else:
                by_scores = by_own * (1 - own[index] ** 2)
            loss += OUTPUT_PENALTY * np.vdot(scores, scores) / scores.size
            by_scores += 2 * OUTPUT_PENALTY / scores.size * scores
            self._online[index].backward(by_scores, self._gradients[index])
        return loss

    def _taken(self, batch: TeamBatch) -> list[np.ndarray]:
        return self._by_agent(self._by_policy(batch), batch.acting)

    def _by_policy(self, batch: TeamBatch) -> list[np.ndarray]:
        return [
            (raw_actions == np.arange(options)).astype(np.float32) if options else raw_actions
            for raw_actions, options in zip(batch.raw_actions, self._options, strict=True)
        ]

    def _by_agent(self, actions: list[np.ndarray], acting: np.ndarray) -> list[np.ndarray]:
        by_agent = (rows.reshape(self._steps, -1, rows.shape[1]).swapaxes(0, 1) for rows in actions)
        each = [own for agents in by_agent for own in agents]
        return [own * acting[:, agent, None] for agent, own in enumerate(each)]


def _own_values(
    critic: DenseLayers, batch: TeamBatch, taken: list[np.ndarray], own: list[np.ndarray]
) -> tuple[Any, list[np.ndarray]]:
    """The critic's part of `actor_loss`, and its gradient for each policy's `own` actions."""
    (weight, bias), *later = [[part.detach().numpy() for part in each] for each in critic.terms]
    (steps, agents), first = batch.acting.shape, batch.context.shape[1]
    before = batch.context @ weight[:, :first].T + bias
    changes, parts, place = [], [], 0
    for old, new in zip(taken, own, strict=True):
        count, width = len(old) // steps, old.shape[1]
        acting = batch.acting[:, place : (place := place + count), None]
        columns = weight[:, first : (first := first + count * width)]
        before += (old.reshape(steps, count, width) * acting).reshape(steps, -1) @ columns.T
        change = ((new - old).reshape(steps, count, width) * acting).swapaxes(0, 1)
        parts.append(columns.reshape(-1, count, width).swapaxes(0, 1))  # [agents, hidden, width]
        changes.append(change @ parts[-1].swapaxes(1, 2))
    x, hidden = (np.concatenate(changes) + before).reshape(agents * steps, -1), []
    for index, (weight, bias) in enumerate(later):
        hidden.append(np.tanh(x) if critic.activation == "tanh" else np.maximum(x, 0))
        x = hidden[-1] @ weight.T + bias if index < len(later) - 1 else hidden[-1]
    last, last_bias = later[-1] if later else (np.eye(agents, dtype=np.float32), np.zeros(agents))
    by_values = batch.acting.T / np.float32(-agents * steps)
    by_x = (by_values[:, :, None] * last[:, None]).reshape(x.shape)
    loss = np.vdot(by_x, x) + last_bias @ by_values.sum(axis=1)
    for index, each in reversed(list(enumerate(hidden))):
        by_x *= 1 - each**2 if critic.activation == "tanh" else each > 0
        by_x = by_x @ later[index - 1][0] if index else by_x
    by_policy = np.split(by_x.reshape(agents, steps, -1), np.cumsum(list(map(len, parts)))[:-1])
    return loss, [
        (rows @ part).swapaxes(0, 1).reshape(-1, part.shape[2])
        for rows, part in zip(by_policy, parts, strict=True)
    ]


class _Mixing:
    """Equals `mixed`, and keeps what its gradient needs."""

    def __init__(self, values: np.ndarray, central: MlpPasses | None, context: np.ndarray) -> None:
        self._values, self._central = values, central
        if central is None:
            self.total = values.sum(axis=1)
            return
        made = central.forward(context)
        self._rows = made[:, :-1].reshape(len(values), values.shape[1] + 2, -1)
        self._weights = weights = np.abs(self._rows)
        summed = (values[:, None] @ weights[:, :-2])[:, 0] + self._rows[:, -2]
        self._elu_gradients = np.exp(np.minimum(summed, 0))
        self._hidden = np.maximum(summed, 0) + self._elu_gradients - 1
        self.total = np.einsum("ij,ij->i", self._hidden, weights[:, -1]) + made[:, -1]

    def backward(self, by_total: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Fill in any hypernetwork's `gradient`, and return that for the agents' values."""
        if self._central is None:
            return by_total[:, None]
        by_summed = by_total[:, None] * self._weights[:, -1] * self._elu_gradients
        by_rows = np.sign(self._rows)
        by_rows[:, :-2] *= self._values[:, :, None] * by_summed[:, None]
        by_rows[:, -2] = by_summed
        by_rows[:, -1] *= by_total[:, None] * self._hidden
        by_made = np.hstack([by_rows.reshape(len(by_total), -1), by_total[:, None]])
        self._central.backward(by_made, gradient)
        by_values: np.ndarray = (self._weights[:, :-2] @ by_summed[:, :, None])[:, :, 0]
        return by_values


def _one_best(scores: np.ndarray, masks: np.ndarray) -> np.ndarray:
    best = np.where(masks, scores, -np.inf).argmax(axis=1)
    one_hot: np.ndarray = (best[:, None] == np.arange(scores.shape[1])).astype(np.float32)
    return one_hot


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities: np.ndarray = powers / powers.sum(axis=1, keepdims=True)
    return probabilities
