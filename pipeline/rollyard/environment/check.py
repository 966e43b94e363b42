"""A few steps of the env before anything slow is started."""

import contextlib

import numpy as np

from rollyard.environment.source import EnvSource
from rollyard.errors import InputError, RunError

_STEPS = 3


def quick_check(source: EnvSource) -> list[str]:
    """Raise if the env cannot be made or stepped; return notices about what is merely odd."""
    with contextlib.closing(source.plain_batch(1)) as envs:
        rng = np.random.default_rng(0)
        try:
            envs.reset([0])
            for _ in range(_STEPS):
                envs.step(envs.decoder.to_values(envs.decoder.random_decisions(rng, 1)))
        except RunError as error:
            raise InputError(str(error)) from error
    return [
        f"{field} is not bounded, so the policy starts by exploring a range of about 2. "
        "Declare bounds if the env needs another scale."
        for field in envs.decoder.unbounded_fields()
    ]
