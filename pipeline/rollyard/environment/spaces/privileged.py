"""The part of an observation that only training has: `policy.critic_only`, and the draws."""

from collections.abc import Collection
from typing import Any

from gymnasium import Space, spaces

from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.observations import DRAWS, ObservationEncoder

WHOLE = "(observation)"  # the field beside the draws, where the env's own observation is no Dict


def with_draws(space: Space[Any], count: int) -> spaces.Dict:
    own = list(space.items()) if isinstance(space, spaces.Dict) else [(WHOLE, space)]
    return spaces.Dict([*own, (DRAWS, spaces.Box(0.0, 1.0, (count,)))])


def seen_by_policy(space: Space[Any], critic_only: Collection[str]) -> Space[Any]:
    if not isinstance(space, spaces.Dict) or not space.keys() & {DRAWS, *critic_only}:
        return space
    if WHOLE in space.keys():  # noqa: SIM118  (`in` asks a space whether that is a member)
        return space[WHOLE]
    return spaces.Dict([each for each in space.items() if each[0] not in (DRAWS, *critic_only)])


def check_critic_only(encoder: ObservationEncoder, critic_only: Collection[str]) -> None:
    space = encoder.space
    keys = list(map(str, space.keys())) if isinstance(space, spaces.Dict) else []
    paths = [each.path for each in encoder.images] + [each.path for each in encoder.sets]
    not_numbers = {path[0] for path in paths if path}
    for key in critic_only:
        if not keys:
            reason = (
                f"this names fields of a Dict, and the observation is a {type(space).__name__}."
            )
        elif key not in keys:
            reason = (
                f"the observation has no field {key}.{did_you_mean(key, keys)} It has "
                f"{', '.join(keys):.300}."
            )
        elif key == MASK_KEY or key in not_numbers:
            reason = f"{key} is an image, a set or the action mask, and this takes other numbers."
        else:
            continue
        raise InputError(f"policy.critic_only: {reason}")
    if not (encoder.images or encoder.sets or encoder.seen_by_policy(critic_only).any()):
        raise InputError("policy.critic_only: that leaves the policy nothing to observe.")
