"""Whether the last observation of a Stable-Baselines3 model is raw, judged by playing its env.

The model does not record whether VecNormalize changed its observations.
"""

import time

import numpy as np
from scipy.spatial import KDTree

from rollyard.environment.batch.base import EnvBatch
from rollyard.policy.player import Player
from rollyard.policy.policy import SingleAgentPolicy

# Each kind of sample stops at its count or after these seconds, but not before the fewest.
_STEPS, _RESETS, _SECONDS, _FEWEST = 1500, 2000, 2, 10
_GAPS, _MARGIN = 500, 1.5  # how many are measured, and by what factor a wide one may be passed
_STANDARD_ERRORS, _LEAST_SPREAD = 3, 1e-4
_CHANCE = 0.005  # with which a normalised observation may pass for a raw one
_EPSILONS = np.array([[1e-8], [1e-6], [1e-5], [1e-4], [1e-3], [1e-2], [1e-1]])  # of VecNormalize


def is_a_step_of_the_env(
    raw: np.ndarray,
    seen: np.ndarray,
    columns: np.ndarray,
    steps: int,
    envs: EnvBatch,
    policy: SingleAgentPolicy,
) -> bool:
    """`raw` and `seen` are [envs, features], from a model that took that many `steps`.

    The env is played, and only the `columns` that may have been normalised are compared.
    """
    raw, seen = raw[:, columns], seen[:, columns]
    starts = _starts(envs)[:, columns]
    own, own_changes = (each[:, columns] for each in _played(envs, policy))
    random, random_changes = (each[:, columns] for each in _played(envs, None))
    if any(_is_normalized(raw, seen, each, steps) for each in _mixtures(own, random, 11)):
        return False
    known = np.vstack([own, random, starts])
    # The model may have reached places that these steps have not.
    is_in_place = _are_among(seen, known) | ~_are_among(raw, known)
    follows = is_in_place & _are_among(seen - raw, np.vstack([own_changes, random_changes]))
    return bool((follows | _are_among(seen, starts)).all())


def is_seen_only_raw(
    seen: np.ndarray, columns: np.ndarray, envs: EnvBatch, policy: SingleAgentPolicy
) -> bool:
    """Whether `seen` lies among the env's observations, where normalised ones hardly ever do."""
    seen = seen[:, columns]
    own, random = (_played(envs, each)[0][:, columns] for each in (policy, None))
    known = np.vstack([own, random])
    if _may_be_clipped(seen) or len(known) < _STEPS or not _are_among(seen, known).all():
        return False
    normalized = [
        (each - each.mean(axis=0))[::3] / np.sqrt(each.var(axis=0) + _EPSILONS)[:, None]
        for each in _mixtures(own, random, 3)
    ]
    return all(
        _are_among(each.reshape(-1, len(columns)), known).reshape(len(each), -1).mean(1).max()
        < _CHANCE
        for each in normalized
    )


def _mixtures(own: np.ndarray, random: np.ndarray, count: int) -> list[np.ndarray]:
    """Training went from random actions to the policy's, so its statistics are of a mixture."""
    return [
        np.vstack([own[: int(share * len(own))], random[int(share * len(random)) :]])
        for share in np.linspace(0, 1, count)
    ]


def _may_be_clipped(seen: np.ndarray) -> bool:
    """Whether its largest value is as round as a `clip_obs`."""
    largest = np.abs(seen).max()
    return bool(largest == np.float32(round(largest, 2)))


def _starts(envs: EnvBatch) -> np.ndarray:
    starts, deadline = list[np.ndarray](), time.monotonic() + _SECONDS
    while len(starts) < (_RESETS if time.monotonic() < deadline else _FEWEST):
        envs.reset(range(len(starts), len(starts) + envs.size))
        starts += list(envs.inputs.features.astype(float))
    return np.array(starts)


def _played(envs: EnvBatch, policy: SingleAgentPolicy | None) -> tuple[np.ndarray, np.ndarray]:
    """Observations, and their changes within episodes. Without a policy it acts at random."""
    player = policy and Player(policy._network, policy._decoder, envs.inputs)
    observed, changes = list[np.ndarray](), [np.zeros(envs.encoder.num_features)]
    rng, deadline = np.random.default_rng(int(policy is None)), time.monotonic() + _SECONDS
    envs.reset(rng.integers(2**31, size=envs.size).tolist())
    while len(observed) < (_STEPS if time.monotonic() < deadline else _FEWEST):
        before = envs.inputs.features.astype(float)
        envs.step(player.decide(False, rng) if player else envs.random_values(rng))
        goes_on = envs.is_transition & ~(envs.terminated | envs.truncated)
        changes += list((envs.inputs.features - before)[goes_on])
        observed += list(before)
    return np.array(observed), np.array(changes)


def _is_normalized(raw: np.ndarray, seen: np.ndarray, observed: np.ndarray, steps: int) -> bool:
    """Whether the mean and the deviation of `observed`, within their errors, give `seen`."""
    # [epsilons, envs, features]
    variance = (observed.var(axis=0) + _EPSILONS)[:, None]
    expected = (raw - observed.mean(axis=0)) / np.sqrt(variance)
    if _may_be_clipped(seen):
        largest = np.abs(seen).max()
        expected = np.vstack([expected, expected.clip(-largest, largest)])
        variance = np.vstack([variance, variance])
    spread = np.maximum(observed.var(axis=0) / variance, _LEAST_SPREAD)
    error = np.sqrt((1 / max(steps, 1) + 1 / len(observed)) * (spread + expected**2 / 2))
    misfits = np.mean(((seen - expected) / error) ** 2, axis=(1, 2))
    # Where a step explains it better, as in a pendulum that balances at 1, the fit is chance.
    step_misfits = np.mean(((seen - raw) / error) ** 2, axis=(1, 2))
    return bool((misfits < np.minimum(_STANDARD_ERRORS**2, step_misfits)).any())


def _are_among(points: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Whether each is about as near to a sample as the samples are to each other."""
    scale = samples.std(axis=0) + 1e-6
    tree = KDTree(samples / scale)
    gaps, _ = tree.query(tree.data[:: 1 + len(samples) // _GAPS], k=[min(2, len(samples))])
    distances, _ = tree.query(points / scale)
    is_near: np.ndarray = distances <= _MARGIN * np.quantile(gaps, 0.98)
    return is_near
