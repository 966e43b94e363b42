"""A whole rollout of a compiled env in one compiled call."""

from typing import Any

import numpy as np

from rollyard.environment.batch.compiled import CompiledBatch, World
from rollyard.environment.spaces.inputs import Inputs
from rollyard.kernels import kernel_inlined, specialize
from rollyard.sampling.rollout import Rollout


class CompiledPlay:
    """`Collector._play_step_by_step`, compiled. A compiled env has no masks and no images.

    `play` is an actor's kernel that acts, advances the envs and calls `record_step` for each step.
    `acting` is what that kernel needs of the actor.
    """

    def __init__(self, play: Any, acting: Any, envs: CompiledBatch, inputs: Inputs) -> None:
        self.acting, self.envs, self.inputs = acting, envs, inputs
        rollout = Rollout.blank(inputs, envs.decoder.size, 1)
        examples = (envs.world, envs.rng, envs.everyone, self.acting, rollout, rollout.raw_actions)
        self._play = specialize(play, envs.held, *examples)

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
        envs.count_infos(rollout.info_values, rollout.terminated | rollout.truncated)
        return truncations


@kernel_inlined
def record_step(world: World, rollout: Rollout, t: int, truncations: int) -> int:
    """Copy the envs' latest step into row `t`. Returns the count of truncations so far."""
    envs, width = world.observations.shape
    stacks, finals = rollout.inputs.features, rollout.final_inputs.features
    older = stacks.shape[2] - width  # the columns of the frames before the newest
    for env in range(envs):
        ended = world.terminated[env] or world.truncated[env]
        for i in range(older):
            stacks[t + 1, env, i] = (
                world.observations[env, i % width] if ended else stacks[t, env, i + width]
            )
        for i in range(width):
            stacks[t + 1, env, older + i] = world.observations[env, i]
        rollout.rewards[t, env] = world.rewards[env]
        for i in range(world.info_values.shape[1]):
            rollout.info_values[t, env, i] = world.info_values[env, i]
        rollout.terminated[t, env] = world.terminated[env]
        rollout.truncated[t, env] = world.truncated[env]
        if world.truncated[env]:
            for i in range(older):
                finals[truncations, i] = stacks[t, env, i + width]
            for i in range(width):
                finals[truncations, older + i] = world.final_observations[env, i]
            truncations += 1
    return truncations
