"""The random numbers that a policy explores with."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from rollyard.environment.spaces.actions import ActionDecoder

# In steps. Equal parts on evenly spaced time scales add up to a spectrum of 1 / frequency.
_TIME_SCALES = np.array([0.5, 2, 8, 32, 128, 512])


def draw_noise(rng: np.random.Generator, decoder: ActionDecoder, *shape: int) -> np.ndarray:
    """[*shape, actions]: uniform for each choice, standard normal for each continuous dimension.

    The noise is sampled outside the network, so both engines turn one seed into the same actions.
    """
    uniform = rng.random((*shape, len(decoder.choices)), np.float32)
    normal = rng.standard_normal((*shape, decoder.num_continuous), np.float32)
    return np.concatenate([uniform, normal], axis=-1)


def start_pink_noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """The state of `pink_noise` for numbers of that shape."""
    return rng.standard_normal((*shape, len(_TIME_SCALES)))


def pink_noise(rng: np.random.Generator, state: np.ndarray, steps: int) -> np.ndarray:
    """[steps, ...] standard normal numbers that are correlated over time. It advances `state`.

    Such noise keeps pushing one way for a while, where white noise cancels itself out (Eberhard
    et al., 2023, "Pink Noise Is All You Need"). Each part is an Ornstein-Uhlenbeck process.
    """
    kept = np.exp(-1 / _TIME_SCALES)
    parts = np.sqrt(1 - kept**2) * rng.standard_normal((steps, *state.shape))
    for part in parts:
        part += kept * state
        state[:] = part
    noise: np.ndarray = parts.sum(axis=-1) / np.sqrt(len(kept))
    return noise
