"""Compiled sampling: one step for any env, or the whole rollout for a compiled one."""

import math
from typing import Any, NamedTuple

import numpy as np

from rollyard.environment.actions import Scaling
from rollyard.environment.batch import user_traceback
from rollyard.environment.compiled import RESET, STEP
from rollyard.environment.compiled_batch import CompiledBatch, World, advance
from rollyard.errors import RunError
from rollyard.kernels import kernel, specialize
from rollyard.ppo.compiled.loss import log_softmax
from rollyard.ppo.compiled.mlp import BLOCK, Mlp, Normalizer, forward, view_mlp, view_normalizer
from rollyard.ppo.distribution import HALF_LOG_TAU
from rollyard.ppo.network import ActorCritic
from rollyard.ppo.rollout import Rollout


class _Acting(NamedTuple):
    actor: Mlp
    normalizer: Normalizer
    choices: np.ndarray
    log_std: np.ndarray
    scaling: Scaling
    rows: np.ndarray  # 0, 1, ... for each env
    values: np.ndarray  # [envs, actions]: what the envs are given


class CompiledActor:
    """Equals `TorchActor`."""

    def __init__(self, network: ActorCritic, num_envs: int) -> None:
        self.acting = _Acting(
            view_mlp(network, network.actor),
            view_normalizer(network),
            network.decoder.choices,
            network.log_std.detach().numpy(),
            network.decoder.scaling,
            np.arange(num_envs),
            np.zeros((num_envs, network.decoder.size)),
        )
        table = np.zeros((1, 1), np.float32)
        self._act = specialize(_act, self.acting, table, table, table, table[0])

    def act(
        self,
        observations: np.ndarray,
        noise: np.ndarray,
        decisions: np.ndarray,
        log_probs: np.ndarray,
    ) -> np.ndarray:
        self._act(self.acting, observations, noise, decisions, log_probs)
        return self.acting.values


class CompiledPlay:
    """Equals `Collector._play_step_by_step`."""

    def __init__(self, actor: CompiledActor, envs: CompiledBatch) -> None:
        self.acting, self.envs = actor.acting, envs
        rollout = Rollout.blank(envs, 1)
        examples = (envs.world, envs.rng, envs.everyone, self.acting, rollout, rollout.decisions)
        self._play = specialize(_play, RESET, STEP, *examples)

    def play(self, rollout: Rollout, noise: np.ndarray) -> int:
        envs = self.envs
        try:
            truncations: int = self._play(
                *envs.functions, envs.world, envs.rng, envs.everyone, self.acting, rollout, noise
            )
        except Exception as error:
            raise RunError(f"The compiled env failed:\n{user_traceback(error)}") from error
        if not (np.isfinite(rollout.observations).all() and np.isfinite(rollout.rewards).all()):
            for t, rewards in enumerate(rollout.rewards, start=1):
                envs.require_finite(rollout.observations[t], rewards, envs.steps_taken + t)
        envs.steps_taken += len(noise)
        return truncations


@kernel
def _act(
    acting: _Acting,
    observations: np.ndarray,
    noise: np.ndarray,
    decisions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    actor, normalizer, choices, log_std, scaling, rows, values = acting
    for first in range(0, len(rows), BLOCK):
        outputs = forward(actor, normalizer, observations, rows[first : first + BLOCK])
        log_softmax(outputs, choices)
        for row in range(len(outputs)):
            env, log_prob, start = first + row, 0.0, 0
            for choice in range(len(choices)):
                pick, below = 0, math.exp(outputs[row, start])
                while pick < choices[choice] - 1 and below <= noise[env, choice]:
                    pick += 1
                    below += math.exp(outputs[row, start + pick])
                decisions[env, choice] = pick
                log_prob += outputs[row, start + pick]
                start += choices[choice]
            for i in range(len(log_std)):
                z = noise[env, len(choices) + i]
                decisions[env, len(choices) + i] = (
                    outputs[row, start + i] + math.exp(log_std[i]) * z
                )
                log_prob -= 0.5 * z * z + log_std[i] + HALF_LOG_TAU
            log_probs[env] = log_prob
    offset, scale, low, high, whole = scaling
    for env in range(len(rows)):
        for i in range(len(offset)):
            value = min(max(offset[i] + scale[i] * decisions[env, i], low[i]), high[i])
            values[env, i] = np.rint(value) if whole[i] else value


@kernel
def _play(
    reset: Any,
    step: Any,
    world: World,
    rng: np.random.Generator,
    everyone: np.ndarray,
    acting: _Acting,
    rollout: Rollout,
    noise: np.ndarray,
) -> int:
    envs, features = world.observations.shape
    truncations = 0
    for t in range(len(noise)):
        _act(acting, world.observations, noise[t], rollout.decisions[t], rollout.log_probs[t])
        advance(reset, step, world, rng, acting.values, everyone)
        for env in range(envs):
            for i in range(features):
                rollout.observations[t + 1, env, i] = world.observations[env, i]
            rollout.rewards[t, env] = world.rewards[env]
            rollout.terminated[t, env] = world.terminated[env]
            rollout.truncated[t, env] = world.truncated[env]
            if world.truncated[env]:
                for i in range(features):
                    rollout.final_observations[truncations, i] = world.final_observations[env, i]
                truncations += 1
    return truncations
