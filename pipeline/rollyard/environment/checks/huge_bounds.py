"""Whether a huge bound on an action is a real amount, or stands for no bound.

A policy explores on the scale of the bounds, so the wrong answer leaves it unable to learn. The
env's rewards tell: they react to actions of about 1 only if that is the scale that it is made for.
"""

import math

import numpy as np

from rollyard.core.errors import InputError, failures_as_bad_input
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.spaces.actions import AS_GOOD_AS_INFINITE, HUGE_BOUND, ActionDecoder
from rollyard.environment.spaces.structure import field_name

_EPISODES, _STEPS = 8, 40
_REACTION = 0.01  # the share by which rewards change once an action matters
_REAL_SHARE = 1e-3  # of a real range, below which an action does not matter


def find_huge_bound(envs: EnvBatch) -> tuple[float, str]:
    """`policy.huge_bound` and a notice, for a batch that takes every bound as real."""
    narrow, widths = ActionDecoder(envs.decoder.space, HUGE_BOUND), envs.decoder.scaling.scale
    is_huge = narrow.scaling.scale != widths

    def rewards_at(size: float, width: float) -> np.ndarray:
        return _rewards(envs, narrow, np.where(is_huge, size * (widths == width), 1))

    still = rewards_at(0, 0)

    def reacts(size: float, width: float, share: float = _REACTION) -> bool:
        change = np.abs(rewards_at(size, width) - still).sum()
        return bool(change > share * np.abs(still).sum())

    # Rewards that are zero at rest have no scale of their own, and noise would pass for a reaction.
    if still.any() and not reacts(0, 0, _REACTION / 10):
        names, kinds = _names(envs.decoder), np.unique(widths[is_huge]).tolist()
        if all(reacts(1, width) for width in kinds):
            return HUGE_BOUND, (
                f"The huge bound of {names} is taken to stand for none, since the rewards react to "
                "actions of about 1."
            )
        if all(not reacts(_REAL_SHARE * each, each) and reacts(each / 2, each) for each in kinds):
            return AS_GOOD_AS_INFINITE, (
                f"The huge bound of {names} is taken as real, since the rewards react only to "
                "actions of that size."
            )
    raise _undecided(envs.decoder)


def require_decided(decoder: ActionDecoder) -> None:
    if decoder.huge_bound is None and decoder.has_huge_bounds:
        raise _undecided(decoder)


def _rewards(envs: EnvBatch, narrow: ActionDecoder, sizes: np.ndarray) -> np.ndarray:
    """[episodes, steps] rewards. Each call draws the same decisions, and scales them by `sizes`."""
    rounds = math.ceil(_EPISODES / envs.size)
    rewards = np.zeros((rounds, envs.size, _STEPS))
    with failures_as_bad_input():
        for index in range(rounds):
            rng, running = np.random.default_rng(index), np.ones(envs.size, bool)
            envs.reset(range(index * envs.size, (index + 1) * envs.size))
            for step in range(_STEPS):
                envs.step(narrow.to_values(sizes * narrow.random_decisions(rng, envs.inputs.masks)))
                rewards[index, :, step] = envs.rewards * running
                running &= ~(envs.terminated | envs.truncated)
                if not running.any():
                    break
    return rewards.reshape(-1, _STEPS)


def _names(decoder: ActionDecoder) -> str:
    is_huge = ActionDecoder(decoder.space, HUGE_BOUND).scaling.scale != decoder.scaling.scale
    fields = [field for field in decoder.fields if is_huge[field.columns].any()]
    return ", ".join(field_name("action", field.path) for field in fields)


def _undecided(decoder: ActionDecoder) -> InputError:
    return InputError(
        f"policy.huge_bound: {_names(decoder):.200} has a bound of a million or more, and nothing "
        "shows whether that is a real amount or stands for none. A policy explores on the scale of "
        "its bounds, so declare the range that the env needs. Or set policy.huge_bound=1e6 if it "
        "stands for none, and policy.huge_bound=1e30 if it is real."
    )
