"""Independent random streams, all derived from the one seed of a run."""

import contextlib
import enum
import pickle
import random
import zlib
from collections.abc import Iterator

import numpy as np

_BITS = 29


class Episodes(enum.IntEnum):
    """What an episode is for. Two purposes never share a seed."""

    TRAINING = 0
    SELECTION = 1
    REPORT = 2
    RECORDING = 3


class Draws(enum.IntEnum):
    WEIGHTS = 10
    ACTIONS = 11
    MINIBATCHES = 12
    GLOBAL_GENERATORS = 13
    TRUNK = 14
    FRESH_SEEDS = 15
    SEARCH = 16
    TORCH_GENERATOR = 17
    SCALES = 18
    SCORED_ACTIONS = 19
    BONUS = 20
    OPPONENTS = 21
    TOKENS = 22
    DISCRIMINATOR = 23


def episode_seeds(seed: int, purpose: Episodes, indices: range, env_steps: int = 0) -> list[int]:
    """One distinct 31-bit seed per index.

    They count up from a hashed start, so that seed 1 does not replay the envs of seed 0 shifted
    by one. `env_steps` gives envs that are restarted during a run fresh episodes.
    """
    start = int(np.random.SeedSequence(seed, spawn_key=(purpose, env_steps)).generate_state(1)[0])
    return [purpose << _BITS | (start + index) % 2**_BITS for index in indices]


def next_episode_seed(seed: int) -> int:
    """The seed after this one for the same env and purpose, from a congruential generator."""
    return seed >> _BITS << _BITS | (1_664_525 * seed + 1_013_904_223) % 2**_BITS


def generator(seed: int, purpose: Draws, *position: int) -> np.random.Generator:
    """A stream that depends only on where in the run it is asked for, and so needs no saving."""
    key = purpose.value, *position  # a plain number, so that a pickled generator is plain data
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def seed_global_generators(seed: int, purpose: Episodes, worker: int = 0) -> None:
    """Seed `random` and `np.random`, for envs that use them instead of their own generator."""
    rng = generator(seed, Draws.GLOBAL_GENERATORS, purpose, worker)
    random.seed(int(rng.integers(2**63)))
    np.random.seed(rng.integers(2**32))  # noqa: NPY002


def generators_of(holder: object) -> list[str]:
    """The names of its own attributes that are random generators."""
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [name for name, value in vars(holder).items() if isinstance(value, kinds)]


def global_generators_mark() -> int:
    """A number that changes with any draw from them."""
    return zlib.crc32(pickle.dumps([random.getstate(), np.random.get_state()]))  # noqa: NPY002


@contextlib.contextmanager
def global_generators_seeded(seed: int, purpose: Episodes) -> Iterator[None]:
    """The global generators are seeded inside the block, and restored afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    seed_global_generators(seed, purpose)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
