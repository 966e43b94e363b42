"""Playing a given list of episodes to their ends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.seeds import Draws, generator
from rollyard.policy.player import Player
from rollyard.policy.policy import Policy

# For an env that declares no time limit.
DEFAULT_MAX_STEPS = 10_000

# From whether this is the first step, and which envs are still playing, to action values.
Decide = Callable[[bool, np.ndarray], np.ndarray]


class Played(NamedTuple):
    """One entry per episode. `cut` marks those that the step bound stopped."""

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray


def acting(policy: Policy, envs: EnvBatch, rng: np.random.Generator | None = None) -> Decide:
    """Greedy, or with `rng` sampling."""
    player = Player(policy._network, envs.decoder, envs.inputs)
    return lambda is_first_step, running: player.decide(is_first_step, rng)


def acting_as_deployed(policy: Policy, envs: EnvBatch, seed: int) -> Decide:
    """In the policy's own default way. The seed makes sampled actions repeat."""
    return acting(policy, envs, generator(seed, Draws.SCORED_ACTIONS) if policy.sampled else None)


def at_random(envs: EnvBatch, seed: int) -> Decide:
    rng = np.random.default_rng(seed)
    return lambda is_first_step, running: envs.random_values(rng)


def play(
    envs: EnvBatch,
    decide: Decide,
    seeds: Sequence[int],
    max_steps: int | None = None,
    on_step: Callable[[], None] | None = None,
    after_step: Callable[[np.ndarray], None] | None = None,
) -> Played:
    """One episode per seed, in waves. Taking the first that finish would favour short ones."""
    max_steps = max_steps or envs.time_limit or DEFAULT_MAX_STEPS
    waves = []
    for first in range(0, len(seeds), envs.size):
        wave = seeds[first : first + envs.size]
        envs.reset(wave)
        running = np.arange(envs.size) < len(wave)
        returns, lengths = np.zeros(envs.size), np.zeros(envs.size, np.int64)
        for step in range(max_steps):
            if on_step is not None:
                on_step()
            envs.step(decide(step == 0, running), running)
            if after_step is not None:
                after_step(running)
            returns += envs.rewards * running
            lengths += running
            running &= ~(envs.terminated | envs.truncated)
            if not running.any():
                break
        waves.append([part[: len(wave)] for part in (returns, lengths, running)])
    return Played._make(np.concatenate(part) for part in zip(*waves, strict=True))
