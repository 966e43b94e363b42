"""Equals `TorchEngine`, on the same weights and Adam state. A property test compares the two."""

import numpy as np

from rollyard.algorithms.off_policy.compiled.action_values import QLearning, q_learning_gradient
from rollyard.algorithms.off_policy.compiled.actor_critic import (
    ActorCritics,
    policy_gradient,
    value_gradient,
)
from rollyard.algorithms.off_policy.losses import Agent
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.replay import Minibatch
from rollyard.algorithms.off_policy.torch_engine import Optimizers, trained_weights
from rollyard.algorithms.off_policy.variant import ACTION_VALUES, DETERMINISTIC, GRAD_NORM
from rollyard.kernels import specialize
from rollyard.nn.adam import CompiledAdam
from rollyard.nn.compiled.mlp import BLOCK, Mlp, project_weights, view_mlp, view_normalizer
from rollyard.nn.compiled.value_heads import Head


class CompiledReplayEngine:
    """`batch` is an example of the minibatches, which are all of its size."""

    def __init__(self, agent: Agent, optimizers: Optimizers, batch: Minibatch) -> None:
        self._kind, size = agent.network.variant.kind, len(batch.rows)
        self._values, self._policy, self._alpha = map(
            CompiledAdam, trained_weights(agent), optimizers
        )
        self._order, self._errors = np.arange(size), np.zeros(size, np.float32)
        self._diagnostics = np.zeros(GRAD_NORM + 1)
        examples = batch, np.zeros((2, 1), np.float32), self._order
        self.model: QLearning | ActorCritics
        self._projected: tuple[Mlp, ...] = ()
        if self._kind == ACTION_VALUES:
            self.model = model = _q_learning(agent, optimizers, self._diagnostics)
            self._value_gradient = specialize(q_learning_gradient, model, *examples, self._errors)
        else:
            self.model = _actor_critics(agent, optimizers, self._diagnostics, size)
            if agent.network.variant.unit_weights:
                self._projected = self.model.critics[: agent.network.variant.critics]
                self._project = specialize(project_weights, self._projected[0])
            self._value_gradient = specialize(value_gradient, self.model, *examples, self._errors)
            self._policy_gradient = specialize(policy_gradient, self.model, *examples)

    def improve_values(self, batch: Minibatch, noise: np.ndarray, lr: float, limit: float) -> None:
        self._value_gradient(self.model, batch, noise, self._order, self._errors)
        self._diagnostics[GRAD_NORM] = self._values.step(lr, limit)
        for critic in self._projected:
            self._project(critic)

    def improve_policy(self, batch: Minibatch, noise: np.ndarray, lr: float, limit: float) -> None:
        self._policy_gradient(self.model, batch, noise, self._order)
        self._policy.step(lr, limit)
        if self._kind != DETERMINISTIC:
            self._alpha.step(lr, limit)

    def errors(self) -> np.ndarray:
        return self._errors

    def diagnostics(self) -> list[float]:
        values: list[float] = self._diagnostics.tolist()
        return values

    def set_diagnostics(self, values: list[float]) -> None:
        self._diagnostics[:] = values


def view_actor(network: ReplayNetwork) -> Mlp:
    """With noisy layers it has weights of its own, which its user fills."""
    actor = view_mlp(network, network.actor)
    return actor._replace(weights=actor.weights.copy()) if network.variant.noisy else actor


def _q_learning(agent: Agent, optimizers: Optimizers, diagnostics: np.ndarray) -> QLearning:
    network, target, *_ = agent
    return QLearning(
        network.variant,
        view_actor(network),
        view_actor(target),
        network.weights.numpy(),
        target.weights.numpy(),
        view_normalizer(network),
        Head.over(network.atoms.numpy()),
        optimizers.values.gradient.numpy(),
        diagnostics,
        np.zeros(BLOCK, np.int64),
    )


def _actor_critics(
    agent: Agent, optimizers: Optimizers, diagnostics: np.ndarray, rows: int
) -> ActorCritics:
    network, target, log_alpha, is_pessimistic = agent

    def critics_of(owner: ReplayNetwork) -> tuple[Mlp, Mlp]:
        views = [view_mlp(owner, each) for each in owner.critic_layers]
        return views[0], views[-1]

    actor, first = view_actor(network), network.num_value_weights
    actor = actor._replace(weights=actor.weights[first:], offsets=actor.offsets - first)
    width = network.decoder.num_outputs
    values, policy, alpha = (adam.gradient.numpy() for adam in optimizers)
    return ActorCritics(
        network.variant,
        actor,
        view_actor(target) if network.variant.kind == DETERMINISTIC else actor,
        critics_of(network),
        critics_of(target),
        view_normalizer(network),
        Head.over(network.atoms.numpy()),
        network.decoder.choices,
        log_alpha.numpy(),
        is_pessimistic,
        values,
        policy,
        alpha,
        diagnostics,
        np.zeros((BLOCK, width), np.float32),
        np.zeros((BLOCK, width), np.float32),
        np.zeros(BLOCK),
        np.zeros(BLOCK, np.int64),
        np.zeros((rows, network.variant.atoms), np.float32),
        np.zeros(BLOCK, np.int64),
    )
