"""Compiled sampling: one step for any env, or the whole rollout for a compiled one."""

from typing import Any, NamedTuple

import numpy as np

from rollyard.environment.batch.compiled import World, advance
from rollyard.environment.spaces.inputs import Inputs
from rollyard.kernels import kernel, kernel_that_allocates, specialize
from rollyard.nn.actor_critic import ActorCritic
from rollyard.nn.compiled.mlp import (
    BLOCK,
    Mlp,
    Normalizer,
    forward,
    transpose_weights,
    view_mlp,
    view_normalizer,
)
from rollyard.nn.compiled.sampling import ActionSampler, sample
from rollyard.nn.network import Network
from rollyard.sampling.compiled_play import record_step
from rollyard.sampling.rollout import Rollout


class _Acting(NamedTuple):
    actor: Mlp
    normalizer: Normalizer
    log_std: np.ndarray  # one row
    sampler: ActionSampler


class CompiledActor:
    """Equals `TorchActor`."""

    def __init__(self, network: Network, num_envs: int) -> None:
        assert isinstance(network, ActorCritic)
        self.acting = _Acting(
            view_mlp(network, network.actor),
            view_normalizer(network),
            network.log_std.detach().numpy()[None],
            ActionSampler.of(network.decoder, num_envs),
        )
        table = np.zeros((1, 1), np.float32)
        self._act = specialize(_act, self.acting, table, table > 0, table, table, table[0])
        self._transpose = specialize(transpose_weights, self.acting.actor)
        self.network, self.compiled_play = network, (_play, self.acting)
        self._transpose(self.acting.actor)

    def start_rollout(self, rng: np.random.Generator, env_steps: int) -> None:
        self._transpose(self.acting.actor)

    def take_inputs_on_gpu(self, last: Inputs) -> None:
        return None

    def act(
        self, inputs: Inputs, noise: np.ndarray, raw_actions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        self._act(self.acting, inputs.features, inputs.masks, noise, raw_actions, log_probs)
        return self.acting.sampler.values


@kernel
def _act(
    acting: _Acting,
    features: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    raw_actions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    actor, normalizer, log_std, sampler = acting
    for first in range(0, len(features), BLOCK):
        rows = sampler.rows[first : min(first + BLOCK, len(features))]
        forward(actor, normalizer, features, rows)
        sample(
            sampler,
            first,
            actor.outputs[: len(rows)],
            log_std,
            masks,
            noise,
            raw_actions,
            log_probs,
        )


@kernel_that_allocates
def _play(
    held: Any,
    world: World,
    rng: np.random.Generator,
    everyone: np.ndarray,
    acting: _Acting,
    rollout: Rollout,
    noise: np.ndarray,
) -> int:
    reset, step, truncations = held[0][0], held[1][0], 0
    for t in range(len(noise)):
        features, masks = rollout.inputs.features[t], rollout.inputs.masks[t]
        _act(acting, features, masks, noise[t], rollout.raw_actions[t], rollout.log_probs[t])
        advance(reset, step, world, rng, acting.sampler.values, everyone)
        truncations = record_step(world, rollout, t, truncations)
    return truncations
