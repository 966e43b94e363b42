"""Many copies of an env stepped together over arrays, and the checks on what they return."""

import abc
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space

from rollyard.core.errors import (
    RollyardError,
    RunError,
    is_users_failure,
    user_frames,
    user_traceback,
)
from rollyard.environment.episode_order import Trace
from rollyard.environment.loading.watchdog import calls_the_env
from rollyard.environment.report import EnvReport
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import Field, ObservationError
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.marking import NO_MARKS, Marks
from rollyard.environment.spaces.masks import (
    IN_OBSERVATION,
    observes_mask,
    require_an_option,
    write_mask,
)
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.picking import allow_only_items
from rollyard.environment.spaces.structure import bounds_of

_LARGEST = np.finfo(np.float32).max


class BoundsWatch:
    """A value that is not finite is an error; one past a declared bound, a notice."""

    def __init__(self, encoder: ObservationEncoder) -> None:
        self._encoder = encoder
        # Finite, so that one comparison finds both kinds of fault.
        self._low = np.full(encoder.num_features, -_LARGEST, np.float32)
        self._high = -self._low
        for field in encoder.others:
            if not field.one_hot:
                self._low[field.columns], self._high[field.columns] = declared_bounds(field)

    def is_fine(self, features: np.ndarray, rewards: np.ndarray) -> bool:
        inside = (self._low <= features) & (features <= self._high)
        # On small arrays, counting is several times quicker than `all`.
        fine = np.count_nonzero(inside) + np.count_nonzero(np.isfinite(rewards))
        return bool(fine == inside.size + rewards.size)

    def examine(
        self, features: np.ndarray, rewards: np.ndarray, step: int, report: EnvReport
    ) -> None:
        """One step of [envs, features] and [envs]."""
        if self.is_fine(features, rewards):
            return
        self.require_finite(features, rewards, step)
        for env, column in np.argwhere((features < self._low) | (features > self._high)).tolist():
            field, value = self._encoder.field_of(column), features[env, column]
            low, high = self._low[column], self._high[column]
            if not low <= value <= high:
                name = self._encoder.feature_name(column)
                text = f"{past_bound(name, value, low, high)} at the env's step {step:,}."
                report.note(f"bounds of {field.name}", f"{text} It is used as it is.")
                self._low[field.columns], self._high[field.columns] = -_LARGEST, _LARGEST

    def require_finite(self, features: np.ndarray, rewards: np.ndarray, step: int) -> None:
        if not np.isfinite(features).all():
            env, column = np.argwhere(~np.isfinite(features))[0]
            name = self._encoder.feature_name(column)
            raise not_finite(f"{features[env, column]} for {name}", step)
        if not np.isfinite(rewards).all():
            raise not_finite(f"{rewards[~np.isfinite(rewards)][0]} for the reward", step)


def not_finite(what: str, step: int) -> RunError:
    return RunError(
        f"The env returned {what} at its step {step:,}. Nothing can be learned from that: look for "
        "a division by zero or an overflow in the env."
    )


def declared_bounds(field: Field) -> tuple[np.ndarray, np.ndarray]:
    """The flat bounds, rounded to float32 as the values are, so that rounding is never a breach."""
    low, high = (end.clip(-_LARGEST, _LARGEST).astype(np.float32) for end in bounds_of(field.space))
    return low, high


def past_bound(name: str, value: float, low: float, high: float) -> str:
    side, bound = ("below its lower", low) if value < low else ("above its upper", high)
    return f"{name} is {value:.7g}, {side} bound of {bound:.7g},"


@dataclass(frozen=True)
class Reading:
    """How to step an env, and what to read from it beside its observations and rewards."""

    masks: bool = True
    info_keys: Sequence[str] = ()
    final_masks: bool = False  # also the mask that a truncated episode ends with
    restarts: bool = True  # whether a single env is reset when its episode ends
    is_users: bool = False  # the env may then ignore its seed, and count across episodes
    huge_bound: float | None = None  # as for an `ActionDecoder`
    cost_keys: Sequence[str] = ()  # of `info`, whose values training needs at each step
    marks: Marks = NO_MARKS


class Raw(NamedTuple):
    """One env's latest step, as it gave it."""

    observation: Any
    info: Any
    env: Any


class Saver(Protocol):
    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: dict[str, Any], report: EnvReport) -> bool: ...


class Batch(abc.ABC):
    """`size` copies of an env, with one agent or with several, that are stepped together."""

    kind: str
    env: Any = None  # the first copy or the vector env, in its wrappers
    before_reset: Callable[[Sequence[int]], None] | None = None  # it is given the seeds

    def __init__(self, size: int, time_limit: int | None) -> None:
        self.size, self.time_limit = size, time_limit
        self.everyone = np.ones(size, bool)
        self.steps_taken, self.report = 0, EnvReport()

    def take_report(self) -> EnvReport:
        """What has been found since the last call."""
        report, self.report = self.report, EnvReport()
        return report

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> None:
        """Start an episode in at least the first `len(seeds)` envs."""

    @abc.abstractmethod
    def step_at_random(
        self, rng: np.random.Generator, active: np.ndarray | None = None
    ) -> np.ndarray:
        """Step with legal random actions. Returns the copies whose episodes have ended."""

    @abc.abstractmethod
    def trace(self, seed: int, action_seed: int, steps: int, row: int = 0) -> Trace:
        """The `Tracer` of the copy in that row."""

    @abc.abstractmethod
    def step_as_bytes(self) -> list[bytes]:
        """The latest inputs of all copies, and then their rewards."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _reset(self, seeds: Sequence[int]) -> None: ...


class EnvBatch(Batch):
    """`size` envs whose latest step is held in arrays that the next step overwrites.

    An env whose episode ends is reset in the same step: `inputs` then starts the next episode,
    and `final_inputs` holds the last of a truncated one. `truncated` is set only where
    `terminated` is not. Some vector envs spend a step of their own on the reset, which is the
    only kind of step that is no transition.
    """

    processes = 1  # how many processes step the copies
    saver: Saver | None = None
    _forbids_items = False  # whether a mask has said more than which items are there
    # Beside the arrays, the attributes that the next step depends on.
    _lasting: tuple[str, ...] = ()

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        size: int,
        time_limit: int | None,
        reading: Reading,
    ) -> None:
        super().__init__(size, time_limit)
        observation_space, action_space = reading.marks.on(observation_space, action_space)
        self.encoder = ObservationEncoder(observation_space)
        self.decoder = ActionDecoder(action_space, reading.huge_bound)
        self.inputs = self.encoder.blank(size, self.decoder.num_options)
        self.final_inputs = self.encoder.blank(size, self.decoder.num_options)
        self.rewards = np.zeros(size)
        self.terminated = np.zeros(size, bool)
        self.truncated = np.zeros(size, bool)
        self.is_transition = np.ones(size, bool)
        self.watch = BoundsWatch(self.encoder)
        self.info_keys, self.cost_keys = reading.info_keys, reading.cost_keys
        # [envs, keys], and zero where a step's info lacks a key. The `cost_keys` come first.
        self.info_values = np.zeros((size, len(reading.cost_keys)))
        self.reads_masks = reading.masks and self.decoder.num_options > 0
        self._reads_final_masks = reading.final_masks
        # Where the masks come from, once that is known.
        self.mask_source: str | None = None
        if self.reads_masks and observes_mask(observation_space):
            self.mask_source = IN_OBSERVATION

    def reset(self, seeds: Sequence[int]) -> None:
        if self.before_reset is not None:
            self.before_reset(seeds)
        self.rewards[:] = 0
        self._guarded(self._reset, seeds)

    def step(self, values: np.ndarray, active: np.ndarray | None = None) -> None:
        """Apply [size, actions] float64 `values` to at least the `active` envs, or to all."""
        self.steps_taken += 1
        self._guarded(self._step, values, self.everyone if active is None else active)

    def random_values(self, rng: np.random.Generator) -> np.ndarray:
        """A legal action for each env."""
        return self.decoder.to_values(self.decoder.random_decisions(rng, self.inputs.masks))

    def step_at_random(
        self, rng: np.random.Generator, active: np.ndarray | None = None
    ) -> np.ndarray:
        self.step(self.random_values(rng), active)
        ended: np.ndarray = self.terminated | self.truncated
        return ended

    def trace(self, seed: int, action_seed: int, steps: int, row: int = 0) -> Trace:
        rng, active = np.random.default_rng(action_seed), np.arange(self.size) == row
        decoder, masks = self.decoder, self.inputs.masks
        self.reset([seed] * (row + 1))
        seen = [self._numbers_of(row)]
        for _ in range(steps):
            raw_actions = decoder.random_decisions(rng, masks[row : row + 1]).repeat(self.size, 0)
            if self.kind == "vector" and self.mask_source:  # it steps the other copies too
                others = decoder.best_decisions(np.zeros((self.size, decoder.num_outputs)), masks)
                raw_actions[~active] = others[~active]
            self.step(decoder.to_values(raw_actions), active)
            if self.terminated[row] or self.truncated[row]:
                return [*seen, np.append(self.rewards[row], self.terminated[row])]
            seen.append(self._numbers_of(row))
        return seen

    def step_as_bytes(self) -> list[bytes]:
        return [*self.inputs.as_bytes(), self.rewards.tobytes()]

    def take_report(self) -> EnvReport:
        self.report.masked = self.mask_source is not None
        if self.decoder.pick is not None and self.mask_source != IN_OBSERVATION:
            self.report.masked = self._forbids_items
        return super().take_report()

    def raw(self, env: int) -> Raw:
        raise TypeError(f"a {type(self).__name__} keeps no observations in their own form")

    def step_infos(self, keys: Sequence[str] | None) -> list[dict[str, Any]]:
        """Each env's `flat_info` of the latest step, also where that step ended an episode."""
        return [{} for _ in range(self.size)]

    def reset_infos(self) -> list[dict[str, Any]]:
        """Right after `reset`, each env's `flat_info` of that."""
        return [{} for _ in range(self.size)]

    def whole_infos(self) -> list[dict[str, Any]]:
        """`step_infos`, as `plain_copy` gives them."""
        return [{} for _ in range(self.size)]

    def get_state(self) -> dict[str, Any] | None:
        """What it takes to continue the episodes in flight, where that can be known."""
        return None if self.saver is None else self.saver.get_state()

    def set_state(self, state: dict[str, Any]) -> bool:
        """Continue the episodes of `get_state`. False if that is not possible."""
        return self.saver is not None and self.saver.set_state(state, self.report)

    @property
    def made_envs(self) -> Sequence[Any]:
        return [self.env]

    def latest_step(self) -> dict[str, Any]:
        names = "steps_taken", "mask_source", *self._lasting
        return {name: getattr(self, name) for name in names} | {"arrays": self._arrays()}

    def set_latest_step(self, step: dict[str, Any]) -> None:
        for array, saved in zip(self._arrays(), step.pop("arrays"), strict=True):
            array[:] = saved
        vars(self).update(step)

    def _arrays(self) -> list[np.ndarray]:
        return [*self.inputs, self.rewards, self.terminated, self.truncated, self.is_transition]

    def _numbers_of(self, row: int) -> np.ndarray:
        features = self.inputs.features
        others = zlib.crc32(b"".join(self.inputs.at(row).as_bytes()[1:]))
        # As a small number, so that it does not drown the features in a sum of their changes.
        return np.append(features[row], [self.rewards[row], others / 2**60])

    @abc.abstractmethod
    def _step(self, values: np.ndarray, active: np.ndarray) -> None: ...

    def _keep_final(self, env: int, observation: Any) -> None:
        """The last observation of an episode. After a termination nothing is learned from it."""
        try:
            self.encoder.write(observation, row := self.final_inputs.at(env))
            if self.decoder.pick is not None:
                row.masks[:] = True
                self._allow_only_items(row)
        except ObservationError as error:
            if not self.terminated[env]:
                raise
            text = f"At the env's step {self.steps_taken:,}, which ends an episode, {error}."
            self.report.note("last observation", f"{text} Training does not need it.")
        rows = slice(env, env + 1)
        features, rewards = self.final_inputs.features[rows], self.rewards[rows]
        self.watch.require_finite(features, rewards, self.steps_taken)

    def _keep_final_mask(self, env: int, read_mask: Callable[[], Any]) -> None:
        """At its time limit an env may allow nothing, or have no mask. Then all is allowed."""
        row = self.final_inputs.at(env)
        everything = row.masks.copy() if self.decoder.pick else True
        try:
            write_mask(self.decoder, read_mask(), row.masks, str(self.mask_source))
            if self.decoder.pick is not None:
                allow_only_items(self.encoder, self.decoder, row)
        except Exception:  # as from a table of masks that ends with the episode
            row.masks[:] = everything
        if not row.masks.any():
            row.masks[:] = everything

    def _allow_only_items(self, row: Inputs) -> None:
        self._forbids_items |= allow_only_items(self.encoder, self.decoder, row)

    @calls_the_env
    def _guarded(self, call: Any, *arguments: Any) -> None:
        try:
            call(*arguments)
            if self.mask_source is not None:
                require_an_option(self.decoder, self.inputs.masks, self.mask_source)
        except BaseException as error:
            raise as_run_error(error, self.steps_taken, _SIGNATURES) from error
        self.watch.examine(self.inputs.features, self.rewards, self.steps_taken, self.report)


def as_run_error(error: BaseException, step: int, signatures: str = "") -> RunError:
    """For the handler of an error beneath an env's method. It raises one that is not the env's."""
    if isinstance(error, ObservationError):
        return RunError(f"At the env's step {step:,}, {error}.")
    if isinstance(error, RollyardError) or not is_users_failure(error):
        raise error
    text = f"The env failed at its step {step:,}:\n{user_traceback(error)}"
    if isinstance(error, ValueError | TypeError) and user_frames(error) is None:
        text += signatures  # a library could not take what the env returned
    return RunError(text)


@calls_the_env
def close_env(env: Any) -> None:
    """An error here is only a warning, since the work is already done."""
    try:
        env.close()
    except BaseException as error:
        if not is_users_failure(error):
            raise
        warnings.warn(f"The env failed to close:\n{user_traceback(error)}", stacklevel=2)


_SIGNATURES = """
The two methods must be:
    reset(self, *, seed=None, options=None) -> (observation, info)
    step(self, action) -> (observation, reward, terminated, truncated, info)"""
