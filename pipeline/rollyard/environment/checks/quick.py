"""A few steps of the env before anything slow is started."""

import math
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rollyard.core.errors import InputError, RunError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.spaces.masks import observes_mask
from rollyard.environment.spaces.observations import Field, picture_layout
from rollyard.environment.spaces.structure import Leaf, all_fields, field_name

_STEPS = 3


class Stopwatch(gymnasium.Wrapper[Any, Any, Any, Any]):
    quickest_step = math.inf  # seconds

    def step(self, action: Any) -> Any:
        started = time.perf_counter()
        result = self.env.step(action)
        self.quickest_step = min(self.quickest_step, time.perf_counter() - started)
        return result


def quick_check(envs: EnvBatch) -> dict[str, str]:
    """Raise if a plain batch cannot be stepped; return notices, by subject, of what is odd."""
    seen: list[dict[Field, np.ndarray]] = []
    first_steps(envs, lambda: seen.append(_exact_fields(envs)))
    return design_notices(envs) | _lost_in_rounding(seen) | envs.take_report().notices


def first_steps(envs: EnvBatch, after_each: Callable[[], None] = lambda: None) -> None:
    """A reset and a few random steps. A failure so early counts as bad input."""
    rng = np.random.default_rng(0)
    try:
        envs.reset(range(envs.size))
        after_each()
        for _ in range(_STEPS):
            envs.step(envs.random_values(rng))
            after_each()
    except RunError as error:
        raise InputError(str(error)) from error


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
    return notices | _wrapper_notices(envs)


def _wrapper_notices(envs: EnvBatch) -> dict[str, str]:
    notices, env = {}, envs.env
    attribute = "single_observation_space" if envs.kind == "vector" else "observation_space"
    had_mask = observes_mask(getattr(env.unwrapped, attribute, None))
    if had_mask and envs.mask_source is None and not observes_mask(envs.encoder.space):
        notices["lost mask"] = (
            "A wrapper hides the env's observation['action_mask'], so no mask is applied. Remove "
            "the wrapper, or give the env an `action_masks` method."
        )
    return notices


def _exact_fields(envs: EnvBatch) -> dict[Field, np.ndarray]:
    """The first env's Box fields, before they are rounded to float32."""
    if envs.kind == "vector" and envs.terminated[0]:  # it may hold an episode's last observation
        return {}
    observation = envs.raw(0).observation
    fields = (field for field in envs.encoder.others if not field.one_hot)
    return {field: field.read(observation).astype(float).ravel() for field in fields}


def _lost_in_rounding(seen: list[dict[Field, np.ndarray]]) -> dict[str, str]:
    notices = {}
    for field in seen[0]:
        values = np.array([step[field] for step in seen if step])
        size, change = np.abs(values).max(axis=0), np.ptp(values, axis=0)
        # Under about ten steps of float32 in all, at a size where that is no rounding noise.
        is_lost = (size > 1e4) & (change > 0) & (change < 1e-6 * size)
        if is_lost.any():
            element = int(is_lost.argmax())
            notices[f"precision of {field.name}"] = (
                f"{field.element_name(element)} is about {size[element]:.3g} and changed by only "
                f"{change[element]:.3g}, which is mostly lost in float32. Subtract a fixed value "
                "from it in the env."
            )
    return notices
