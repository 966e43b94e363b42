"""Playing a batch of games at random, as `environment/batch/tracing.py` plays one agent's envs."""

import zlib

import numpy as np

from rollyard.environment.episode_order import Trace
from rollyard.environment.multi_agent.batch import GameBatch


def trace_game(envs: GameBatch, seed: int, action_seed: int, steps: int, row: int = 0) -> Trace:
    """The `Tracer` of one copy of a batch."""
    rng, active = np.random.default_rng(action_seed), np.arange(envs.size) == row
    own = slice(row, None, envs.size)  # that copy's rows in a group
    envs.reset([seed] * (row + 1))
    seen = [_shown(envs, row)]
    for _ in range(steps):
        for _, _, decoder, inputs, _, values in envs.groups:
            values[own] = decoder.to_values(decoder.random_decisions(rng, inputs.masks[own]))
        envs.step(active)
        if envs.ended[row]:
            return [*seen, envs.rewards[:, row].copy()]
        seen.append(_shown(envs, row))
    return seen


def _shown(envs: GameBatch, row: int) -> np.ndarray:
    numbers, others = [envs.rewards[:, row], envs.acting[:, row]], 0
    for group in envs.groups:
        features, pixels, masks, _ = group.inputs.at(slice(row, None, envs.size))
        numbers.append(features.ravel())
        others = zlib.crc32(pixels.tobytes() + masks.tobytes(), others)
    return np.concatenate([*numbers, [others / 2**60]])


def step_games_at_random(
    envs: GameBatch, rng: np.random.Generator, running: np.ndarray
) -> np.ndarray:
    """Returns the copies whose episodes have ended."""
    envs.decide_at_random(rng)
    envs.step(running)
    return envs.ended
