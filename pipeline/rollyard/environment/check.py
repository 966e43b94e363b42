"""A few steps of the env before anything slow is started."""

import gymnasium
import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.images import picture_layout
from rollyard.environment.spaces import Leaf, all_fields, field_name
from rollyard.errors import InputError, RunError

_STEPS = 3
# They keep running statistics, which a saved policy would not have.
_ADAPTIVE_WRAPPERS = {
    "NormalizeObservation": "params.normalize_observations does this, and ships with the policy",
    "NormalizeReward": "params.normalize_rewards does this, and leaves reported returns true",
}


def quick_check(envs: EnvBatch) -> dict[str, str]:
    """Raise if the envs cannot be stepped; return notices, by subject, of what is merely odd."""
    rng = np.random.default_rng(0)
    try:
        envs.reset(range(envs.size))
        for _ in range(_STEPS):
            envs.step(envs.random_values(rng))
    except RunError as error:
        raise InputError(str(error)) from error
    return design_notices(envs) | envs.take_report().notices


def design_notices(envs: EnvBatch) -> dict[str, str]:
    notices = {
        name: f"{name} is not bounded, so the policy starts by exploring a range of about 2. "
        "Declare bounds if the env needs another scale."
        for name in envs.decoder.unbounded_fields()
    }
    for path, space in all_fields(envs.encoder.space):
        name = field_name("observation", path)
        if not isinstance(space, Leaf):
            notices[name] = (
                f"{name} is a {type(space).__name__} space, which has no array form. It is left "
                "out, and the policy does not see it."
            )
        elif space.dtype != np.uint8 and len(space.shape or ()) > 2 and picture_layout(space):
            notices[name] = (
                f"{name} is shaped like an image but is {space.dtype}, so it is read as plain "
                "numbers. For a CNN, give it as uint8 or set policy.custom."
            )
    env = envs.env
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if instead := _ADAPTIVE_WRAPPERS.get(name := type(env).__name__):
            notices[name] = f"Remove the wrapper {name}: its statistics are not saved. {instead}."
        env = env.env
    return notices
