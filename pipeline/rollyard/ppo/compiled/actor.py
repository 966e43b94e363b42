"""Compiled sampling: one step for any env, or the whole rollout for a compiled one."""

import math
from typing import Any, NamedTuple

import numpy as np

from rollyard.environment.actions import Scaling
from rollyard.environment.compiled import RESET, STEP
from rollyard.environment.compiled_batch import CompiledBatch, World, advance
from rollyard.environment.inputs import Inputs
from rollyard.errors import RunError
from rollyard.kernels import kernel, specialize
from rollyard.ppo.compiled.loss import log_softmax
from rollyard.ppo.compiled.mlp import BLOCK, Mlp, Normalizer, forward, view_mlp, view_normalizer
from rollyard.ppo.distribution import HALF_LOG_TAU
from rollyard.ppo.networks.actor_critic import ActorCritic
from rollyard.ppo.networks.base import Network
from rollyard.ppo.rollout import Rollout
from rollyard.tracebacks import user_traceback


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

    def __init__(self, network: Network, num_envs: int) -> None:
        assert isinstance(network, ActorCritic)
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
        self._act = specialize(_act, self.acting, table, table > 0, table, table, table[0])

    def act(
        self, inputs: Inputs, noise: np.ndarray, decisions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        self._act(self.acting, inputs.features, inputs.masks, noise, decisions, log_probs)
        return self.acting.values


class CompiledPlay:
    """Equals `Collector._play_step_by_step`. A compiled env has no masks and no images."""

    def __init__(self, actor: CompiledActor, envs: CompiledBatch, inputs: Inputs) -> None:
        self.acting, self.envs, self.inputs = actor.acting, envs, inputs
        rollout = Rollout.blank(inputs, envs.decoder.size, 1)
        examples = (envs.world, envs.rng, envs.everyone, self.acting, rollout, rollout.decisions)
        self._play = specialize(_play, RESET, STEP, *examples)

    def play(self, rollout: Rollout, noise: np.ndarray) -> int:
        envs, features = self.envs, rollout.inputs.features
        rollout.inputs.masks[:] = True
        try:
            truncations: int = self._play(
                *envs.functions, envs.world, envs.rng, envs.everyone, self.acting, rollout, noise
            )
        except Exception as error:
            raise RunError(f"The compiled env failed:\n{user_traceback(error)}") from error
        self.inputs.features[:] = features[-1]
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
    actor, normalizer, choices, log_std, scaling, rows, values = acting
    for first in range(0, len(rows), BLOCK):
        block = rows[first : first + BLOCK]
        outputs = forward(actor, normalizer, features, block)
        log_softmax(outputs, choices, masks, block)
        for row in range(len(outputs)):
            env, log_prob, start = first + row, 0.0, 0
            for choice in range(len(choices)):
                pick, below = 0, 0.0
                for option in range(choices[choice]):
                    if masks[env, start + option] and below <= noise[env, choice]:
                        pick = option
                        below += math.exp(outputs[row, start + option])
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
    (envs, width), truncations = world.observations.shape, 0
    stacks, finals = rollout.inputs.features, rollout.final_inputs.features
    older = stacks.shape[2] - width  # the columns of the frames before the newest
    for t in range(len(noise)):
        masks = rollout.inputs.masks[t]
        _act(acting, stacks[t], masks, noise[t], rollout.decisions[t], rollout.log_probs[t])
        advance(reset, step, world, rng, acting.values, everyone)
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
