"""A few steps of the env before anything slow is started."""

import contextlib
import copy
import itertools
import json
import math
import time
from typing import Any

import gymnasium
import numpy as np

from rollyard.core.errors import failures_as_bad_input
from rollyard.core.records import Refusal
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.batch.tracing import failures_left_for_later
from rollyard.environment.spaces.fields import picture_layout
from rollyard.environment.spaces.marking import suggestion_for
from rollyard.environment.spaces.marks import Flags, SetSpace
from rollyard.environment.spaces.masks import observes_mask
from rollyard.environment.spaces.structure import Leaf, all_fields, field_name, pick

_READ = Leaf | SetSpace | Flags
_STEPS = 3
_LONGER_LOOK_EPISODES, _LONGER_LOOK_STEPS, _LONGER_LOOK_SECONDS = 30, 10, 1.0
_LARGE = 1e4  # below this, float32 keeps three decimals


class Stopwatch(gymnasium.Wrapper[Any, Any, Any, Any]):
    quickest_step = math.inf  # seconds

    def step(self, action: Any) -> Any:
        started = time.perf_counter()
        result = self.env.step(action)
        self.quickest_step = min(self.quickest_step, time.perf_counter() - started)
        return result


def quick_check(envs: EnvBatch) -> dict[str, str]:
    """Raise if a plain batch cannot be stepped; return notices, by subject, of what is odd."""
    first_steps(envs)
    notices = design_notices(envs) | envs.take_report().notices
    # Most envs can lose nothing, and are spared the longer look.
    has_other_fields = not all(
        isinstance(each, _READ) for _, each in all_fields(envs.encoder.space)
    )
    if has_other_fields or np.abs(envs.inputs.features).max(initial=0) > _LARGE:
        episodes = _first_observations(envs)
        notices |= _left_out(envs, episodes) | _lost_in_rounding(envs, episodes)
    return notices


def first_steps(envs: EnvBatch) -> None:
    """A reset and a few random steps. A failure so early counts as bad input."""
    rng = np.random.default_rng(0)
    with failures_as_bad_input():
        envs.reset(range(envs.size))
        for _ in range(_STEPS):
            envs.step_at_random(rng)


def own_time_limit(envs: EnvBatch, most_steps: int) -> int | None:
    """The step at which the env truncates a random episode, or `most_steps` if that lasts longer.

    None if the episode terminates first.
    """
    rng = np.random.default_rng(0)
    with failures_left_for_later():
        envs.reset(range(envs.size))
        for step in range(1, most_steps):
            if envs.step_at_random(rng)[0]:
                return None if envs.terminated[0] else step
        return most_steps
    return None


def terminates_soon(envs: EnvBatch, episodes: int, most_steps: int) -> bool:
    """Whether one of a few random episodes terminates within `most_steps`."""
    rng = np.random.default_rng(0)
    with failures_left_for_later():
        for episode in range(episodes):
            envs.reset(range(episode * envs.size, (episode + 1) * envs.size))
            has_ended = any(envs.step_at_random(rng)[0] for _ in range(most_steps))
            if has_ended and envs.terminated[0]:
                return True
        return False
    return True


def design_notices(envs: EnvBatch) -> dict[str, str]:
    notices = {
        name: f"{name} is not bounded, so the policy starts by exploring a range of about 2. "
        "Declare bounds if the env needs another scale."
        for name in envs.decoder.unbounded_fields()
    }
    for path, space in all_fields(envs.encoder.space):
        name = field_name("observation", path)
        is_array = isinstance(space, Leaf) and len(space.shape or ()) > 2
        if is_array and space.dtype != np.uint8 and picture_layout(space):
            notices[name] = (
                f"{name} is shaped like an image but is {space.dtype}, so it is read as plain "
                "numbers. For a CNN, give it as uint8 or set policy.custom."
            )
    if suggestion := suggestion_for(envs.encoder.space, envs.decoder.space):
        notices["padded rows"] = suggestion
    attribute = "single_observation_space" if envs.kind == "vector" else "observation_space"
    had_mask = observes_mask(getattr(envs.env.unwrapped, attribute, None))
    is_lost = had_mask and envs.reads_masks and envs.mask_source is None
    if is_lost and not observes_mask(envs.encoder.space):
        notices["lost mask"] = Refusal(
            "wrappers: one hides the env's observation['action_mask'], so no mask is applied. "
            "Remove the wrapper, give the env an `action_masks` method, or set action_masks=false."
        )
    return notices


def _first_observations(envs: EnvBatch) -> list[list[Any]]:
    """The first copy's, as the env gave them, from the first steps of several episodes."""
    rng, deadline = np.random.default_rng(0), time.monotonic() + _LONGER_LOOK_SECONDS
    episodes: list[list[Any]] = []
    with failures_left_for_later():
        for seed in range(_LONGER_LOOK_EPISODES):
            envs.reset([seed * envs.size])
            episodes.append([copy.deepcopy(envs.raw(0).observation)])
            for _ in range(_LONGER_LOOK_STEPS):
                if envs.step_at_random(rng)[0]:
                    break
                episodes[-1].append(copy.deepcopy(envs.raw(0).observation))
            if seed and time.monotonic() > deadline:
                break
    return episodes


def _left_out(envs: EnvBatch, episodes: list[list[Any]]) -> dict[str, str]:
    """A field that has no array form loses the policy nothing only if it never changes."""
    notices, fields = {}, list(all_fields(envs.encoder.space))
    for path, space in fields:
        if isinstance(space, _READ):
            continue
        name, observations = field_name("observation", path), itertools.chain(*episodes)
        values = dict.fromkeys(f"{_part_of(each, path)!r:.200}" for each in observations)
        text = f"{name} is a {type(space).__name__} space, which a policy cannot read"
        if len(values) < 2:
            notices[name] = f"{text}. It was not seen to change, and is left out."
            continue
        first, second, *_ = values
        kept = list(dict.fromkeys(other[0] for other, each in fields if isinstance(each, _READ)))
        notices[name] = Refusal(
            f"{text}, and it changes: from {first:.60} to {second:.60}. Give it as a Discrete or "
            "as numbers. If the policy does not need it, leave it out with the wrapper "
            f"{{FilterObservation: {{filter_keys: {json.dumps(kept):.200}}}}}."
        )
    return notices


def _part_of(observation: Any, path: tuple[Any, ...]) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        return pick(observation, path)
    return None


def _lost_in_rounding(envs: EnvBatch, episodes: list[list[Any]]) -> dict[str, str]:
    """Large numbers whose usual change is about one step of float32, or less."""
    notices: dict[str, str] = {}
    for field in envs.encoder.others if episodes else ():
        if field.one_hot:
            continue
        runs = [np.array([field.read(each).ravel() for each in run], float) for run in episodes]
        values = np.concatenate(runs)
        # Within episodes, unless those have only one step.
        changes = np.concatenate([np.diff(run, axis=0) for run in runs])
        changes = np.abs(changes if len(changes) else np.diff(values, axis=0))
        for element in np.flatnonzero(np.abs(values).min(axis=0) > _LARGE).tolist():
            size, moves = np.abs(values[:, element]).max(), changes[:, element]
            resolution = np.spacing(np.float32(size))
            if moves.any() and (usual := np.median(moves[moves > 0])) < 2 * resolution:
                notices[f"precision of {field.name}"] = Refusal(
                    f"{field.element_name(element)} is about {size:.3g} and changes by only "
                    f"{usual:.3g}, which is mostly lost in float32. Subtract a fixed value from it "
                    "in the env, and do so before any cast to float32."
                )
    return notices
