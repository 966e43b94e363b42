"""Compiled sampling: one step for any env, or the whole rollout for a compiled one."""

from typing import Any, NamedTuple

import numpy as np

from rollyard.algorithms.ppo.rollout import Rollout
from rollyard.environment.batch.compiled import CompiledBatch, World, advance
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
from rollyard.nn.compiled.sampling import Sampler, sample
from rollyard.nn.network import Network


class _Acting(NamedTuple):
    actor: Mlp
    normalizer: Normalizer
    log_std: np.ndarray  # one row
    sampler: Sampler


class CompiledActor:
    """Equals `TorchActor`."""

    def __init__(self, network: Network, num_envs: int) -> None:
        assert isinstance(network, ActorCritic)
        self.acting = _Acting(
            view_mlp(network, network.actor),
            view_normalizer(network),
            network.log_std.detach().numpy()[None],
            Sampler.of(network.decoder, num_envs),
        )
        table = np.zeros((1, 1), np.float32)
        self._act = specialize(_act, self.acting, table, table > 0, table, table, table[0])
        self._transpose = specialize(transpose_weights, self.acting.actor)
        self.take_weights()

    def take_weights(self) -> None:
        self._transpose(self.acting.actor)

    def act(
        self, inputs: Inputs, noise: np.ndarray, decisions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        self._act(self.acting, inputs.features, inputs.masks, noise, decisions, log_probs)
        return self.acting.sampler.values


class CompiledPlay:
    """`Collector._play_step_by_step`, compiled. A compiled env has no masks and no images."""

    def __init__(self, actor: CompiledActor, envs: CompiledBatch, inputs: Inputs) -> None:
        self.acting, self.envs, self.inputs = actor.acting, envs, inputs
        rollout = Rollout.blank(inputs, envs.decoder.size, 1)
        examples = (envs.world, envs.rng, envs.everyone, self.acting, rollout, rollout.decisions)
        self._play = specialize(_play, envs.held, *examples)

    def play(self, rollout: Rollout, noise: np.ndarray) -> int:
        envs, features = self.envs, rollout.inputs.features
        rollout.inputs.masks[:] = True
        truncations: int = envs.run_steps(
            self._play, envs.held, envs.world, envs.rng, envs.everyone, self.acting, rollout, noise
        )
        self.inputs.features[:] = features[-1]
        rollout.final_inputs.masks[:truncations] = True
        newest = slice(-envs.encoder.num_features, None)
        finals = rollout.final_inputs.features[:truncations, newest]
        if not (
            envs.watch.is_fine(features[..., newest], rollout.rewards) and np.isfinite(finals).all()
        ):
            times = rollout.truncated.nonzero()[0]
            for t, rewards in enumerate(rollout.rewards):
                step = envs.steps_taken + t + 1
                envs.watch.require_finite(finals[times == t], rewards, step)
                envs.watch.examine(features[t + 1, :, newest], rewards, step, envs.report)
        envs.steps_taken += len(noise)
        return truncations


@kernel
def _act(
    acting: _Acting,
    features: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    decisions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    actor, normalizer, log_std, sampler = acting
    for first in range(0, len(sampler.rows), BLOCK):
        rows = sampler.rows[first : first + BLOCK]
        forward(actor, normalizer, features, rows)
        sample(
            sampler, first, actor.outputs[: len(rows)], log_std, masks, noise, decisions, log_probs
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
    reset, step = held[0][0], held[1][0]
    (envs, width), truncations = world.observations.shape, 0
    stacks, finals = rollout.inputs.features, rollout.final_inputs.features
    older = stacks.shape[2] - width  # the columns of the frames before the newest
    for t in range(len(noise)):
        masks = rollout.inputs.masks[t]
        _act(acting, stacks[t], masks, noise[t], rollout.decisions[t], rollout.log_probs[t])
        advance(reset, step, world, rng, acting.sampler.values, everyone)
        for env in range(envs):
            ended = world.terminated[env] or world.truncated[env]
            for i in range(older):
                stacks[t + 1, env, i] = (
                    world.observations[env, i % width] if ended else stacks[t, env, i + width]
                )
            for i in range(width):
                stacks[t + 1, env, older + i] = world.observations[env, i]
            rollout.rewards[t, env] = world.rewards[env]
            rollout.terminated[t, env] = world.terminated[env]
            rollout.truncated[t, env] = world.truncated[env]
            if world.truncated[env]:
                for i in range(older):
                    finals[truncations, i] = stacks[t, env, i + width]
                for i in range(width):
                    finals[truncations, older + i] = world.final_observations[env, i]
                truncations += 1
    return truncations
