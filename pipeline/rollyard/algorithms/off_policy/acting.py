"""How each algorithm explores. Both engines turn their actor's outputs into actions here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rollyard.algorithms.off_policy.compiled.action_values import best_action, join_streams
from rollyard.algorithms.off_policy.compiled.engine import view_actor
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.variant import ACTION_VALUES, DETERMINISTIC, LOGITS, Variant
from rollyard.environment.batch.compiled import World, advance
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.scaling import LOG_STD_RANGE
from rollyard.kernels import kernel, kernel_inlined, kernel_that_allocates, specialize
from rollyard.nn.compiled.mlp import (
    BLOCK,
    Mlp,
    Normalizer,
    forward,
    transpose_weights,
    view_normalizer,
)
from rollyard.nn.compiled.patches import use_distinct_patches
from rollyard.nn.compiled.sampling import ActionSampler, fill_values, log_softmax
from rollyard.nn.compiled.value_heads import Head
from rollyard.nn.network import InputTensors, as_tensor
from rollyard.sampling.compiled_play import record_step
from rollyard.sampling.rollout import Rollout


class _Explorer(NamedTuple):
    variant: Variant
    sampler: ActionSampler
    head: Head
    epsilon: np.ndarray  # [1]: the share of uniformly random actions; for continuous ones, 0 or 1


class _Exploring(NamedTuple):
    actor: Mlp
    normalizer: Normalizer
    explorer: _Explorer


class TorchExplorer:
    """`epsilon_at` takes the env steps so far. Noisy layers are drawn once for each rollout."""

    compiled_play: tuple[Any, Any] | None = None

    def __init__(
        self, network: ReplayNetwork, num_envs: int, epsilon_at: Callable[[int], float]
    ) -> None:
        self.network, self._epsilon_at, self._device = network, epsilon_at, network.weights.device
        atoms, sampler = (
            network.atoms.numpy(force=True),
            ActionSampler.of(network.decoder, num_envs),
        )
        self._explorer = _Explorer(network.variant, sampler, Head.over(atoms), np.ones(1))
        self._terms = network.actor.terms
        if self._device.type == "cpu":
            use_distinct_patches(network)

    def start_rollout(self, rng: np.random.Generator, env_steps: int) -> None:
        self._explorer.epsilon[0] = self._epsilon_at(env_steps)
        if self.network.variant.noisy:
            noise = rng.standard_normal(self.network.noise_width, np.float32)
            with torch.no_grad():
                self._terms = self.network.noisy_terms(as_tensor(noise, self._device))

    def act(
        self, inputs: Inputs, noise: np.ndarray, raw_actions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        with torch.set_grad_enabled(False):
            embedding, _ = self.network.embed(InputTensors.of(inputs, self._device))
            outputs = self.network.actor_outputs(embedding, self._terms).numpy(force=True)
        _explore(self._explorer, 0, outputs, inputs.masks, noise, raw_actions)
        return self._explorer.sampler.values

    def take_inputs_on_gpu(self, last: Inputs) -> None:
        """The replay buffer is on the CPU, so no inputs are kept on a GPU."""


class CompiledExplorer(TorchExplorer):
    def __init__(
        self, network: ReplayNetwork, num_envs: int, epsilon_at: Callable[[int], float]
    ) -> None:
        super().__init__(network, num_envs, epsilon_at)
        self._acting = acting = _Exploring(
            view_actor(network), view_normalizer(network), self._explorer
        )
        table = np.zeros((1, 1), np.float32)
        self._act = specialize(_act, acting, table, table > 0, table, table)
        self._transpose = specialize(transpose_weights, acting.actor)
        self.compiled_play = _play, acting

    def start_rollout(self, rng: np.random.Generator, env_steps: int) -> None:
        super().start_rollout(rng, env_steps)
        if self.network.variant.noisy:
            noisy = torch.cat([part.ravel() for term in self._terms for part in term])
            self._acting.actor.weights[: len(noisy)] = noisy.numpy()
        self._transpose(self._acting.actor)

    def act(
        self, inputs: Inputs, noise: np.ndarray, raw_actions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        self._act(self._acting, inputs.features, inputs.masks, noise, raw_actions)
        return self._explorer.sampler.values


@kernel
def _explore(
    explorer: _Explorer,
    first_env: int,
    outputs: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    raw_actions: np.ndarray,
) -> None:
    """Decide for the envs from `first_env` on. Overwrites `outputs`."""
    variant, sampler = explorer.variant, explorer.sampler
    if variant.dueling:
        join_streams(outputs, variant.atoms)
    if variant.kind == LOGITS:
        rows = sampler.rows[first_env:]
        log_softmax(outputs, sampler.probabilities, sampler.choices, masks, rows)
    for row in range(len(outputs)):
        env, probabilities = first_env + row, sampler.probabilities[row]
        if variant.kind == ACTION_VALUES:
            best = best_action(outputs[row], masks[env], explorer.head)
            probabilities[:] = 0
            probabilities[best] = 1
        if len(probabilities):
            raw_actions[env, 0] = _pick(
                probabilities, masks[env], explorer.epsilon[0], noise[env, 0]
            )
        else:
            _add_noise(explorer, outputs[row], noise[env], raw_actions[env])
        fill_values(sampler, raw_actions, env)


@kernel_inlined
def _pick(probabilities: np.ndarray, mask: np.ndarray, epsilon: float, uniform: float) -> int:
    """An allowed option: by `probabilities`, but any of them with probability `epsilon`."""
    allowed = pick = 0
    for is_allowed in mask:
        allowed += is_allowed
    below = 0.0
    for option in range(len(mask)):
        if mask[option] and below <= uniform:
            pick = option
            below += epsilon / allowed + (1 - epsilon) * probabilities[option]
    return pick


@kernel_inlined
def _add_noise(
    explorer: _Explorer, outputs: np.ndarray, noise: np.ndarray, decision: np.ndarray
) -> None:
    for i in range(len(noise)):
        if explorer.epsilon[0] == 1:  # uniform, and as correlated over time as the noise is
            action = math.erf(noise[i] / math.sqrt(2))
        elif explorer.variant.kind == DETERMINISTIC:
            action = math.tanh(outputs[i]) + explorer.variant.noise_std * noise[i]
        else:
            log_std = min(max(outputs[len(noise) + i], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
            action = math.tanh(outputs[i] + math.exp(log_std) * noise[i])
        # The env is spared the NaN of a network that has diverged, which the next update reports.
        decision[i] = 0.0 if math.isnan(action) else min(max(action, -1.0), 1.0)


@kernel
def _act(
    acting: _Exploring,
    features: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    raw_actions: np.ndarray,
) -> None:
    actor, normalizer, explorer = acting
    for first in range(0, len(features), BLOCK):
        rows = explorer.sampler.rows[first : min(first + BLOCK, len(features))]
        forward(actor, normalizer, features, rows)
        _explore(explorer, first, actor.outputs[: len(rows)], masks, noise, raw_actions)


@kernel_that_allocates
def _play(
    held: Any,
    world: World,
    rng: np.random.Generator,
    everyone: np.ndarray,
    acting: _Exploring,
    rollout: Rollout,
    noise: np.ndarray,
) -> int:
    reset, step, truncations = held[0][0], held[1][0], 0
    for t in range(len(noise)):
        features, masks = rollout.inputs.features[t], rollout.inputs.masks[t]
        _act(acting, features, masks, noise[t], rollout.raw_actions[t])
        advance(reset, step, world, rng, acting.explorer.sampler.values, everyone)
        truncations = record_step(world, rollout, t, truncations)
    return truncations
