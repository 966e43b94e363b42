"""Playing a given list of episodes to their ends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.policy.policy import Policy

# For an env that declares no time limit.
DEFAULT_MAX_STEPS = 10_000

Decide = Callable[[np.ndarray], np.ndarray]


class Played(NamedTuple):
    """One entry per episode. `cut` marks those that the step bound stopped."""

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray


def acting(policy: Policy, sample: bool = False) -> Decide:
    return lambda features: policy._decide(features, sample)


def at_random(envs: EnvBatch, seed: int) -> Decide:
    rng = np.random.default_rng(seed)
    return lambda features: envs.decoder.random_decisions(rng, len(features))


def play(
    envs: EnvBatch,
    decide: Decide,
    seeds: Sequence[int],
    max_steps: int | None = None,
    on_step: Callable[[], None] | None = None,
) -> Played:
    """One episode per seed, in waves. Taking the first that finish would favour short ones."""
    max_steps = max_steps or envs.time_limit or DEFAULT_MAX_STEPS
    waves = []
    for first in range(0, len(seeds), envs.size):
        wave = seeds[first : first + envs.size]
        envs.reset(wave)
        running = np.arange(envs.size) < len(wave)
        returns, lengths = np.zeros(envs.size), np.zeros(envs.size, np.int64)
        for _ in range(max_steps):
            if on_step is not None:
                on_step()
            envs.step(envs.decoder.to_values(decide(envs.observations)), running)
            returns += envs.rewards * running
            lengths += running
            running &= ~(envs.terminated | envs.truncated)
            if not running.any():
                break
        waves.append([part[: len(wave)] for part in (returns, lengths, running)])
    return Played._make(np.concatenate(part) for part in zip(*waves, strict=True))
