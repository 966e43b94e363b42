"""Many copies of an env, stepped together over arrays."""

import abc
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from rollyard.environment.actions import ActionDecoder
from rollyard.environment.bounds import BoundsWatch
from rollyard.environment.masks import IN_OBSERVATION, observes_mask, require_an_option
from rollyard.environment.observations import ObservationEncoder, ObservationError
from rollyard.environment.report import EnvReport
from rollyard.errors import RollyardError, RunError
from rollyard.tracebacks import is_users_failure, user_traceback


@dataclass(frozen=True)
class Reading:
    """What to read from an env beside its observations and rewards."""

    masks: bool = True
    info_keys: Sequence[str] = ()


class Raw(NamedTuple):
    """One env's latest step, as it gave it."""

    observation: Any
    info: Any
    env: Any


class EnvBatch(abc.ABC):
    """`size` envs whose latest step is held in arrays that the next step overwrites.

    An env whose episode ends is reset in the same step: `inputs` then starts the next episode,
    and `final_inputs` holds the last of a truncated one. `truncated` is set only where
    `terminated` is not. Some vector envs spend a step of their own on the reset, which is the
    only kind of step that is not `real`.
    """

    kind: str
    processes = 1  # that step its copies
    env: Any = None  # the first copy or the vector env, in its wrappers

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        size: int,
        time_limit: int | None,
        reading: Reading | None = None,
    ) -> None:
        self.size, self.time_limit = size, time_limit
        self.encoder = ObservationEncoder(observation_space)
        self.decoder = ActionDecoder(action_space)
        self.inputs = self.encoder.blank(size, self.decoder.num_options)
        self.final_inputs = self.encoder.blank(size, self.decoder.num_options)
        self.rewards = np.zeros(size)
        self.terminated = np.zeros(size, bool)
        self.truncated = np.zeros(size, bool)
        self.real = np.ones(size, bool)
        self.everyone = np.ones(size, bool)
        self.steps_taken = 0
        self.report = EnvReport()
        self.watch = BoundsWatch(self.encoder)
        reading = reading or Reading()
        self._info_keys = reading.info_keys
        self._reads_masks = reading.masks and self.decoder.num_options > 0
        # Where the masks come from, once that is known.
        self.mask_source: str | None = None
        if self._reads_masks and observes_mask(observation_space):
            self.mask_source = IN_OBSERVATION

    def reset(self, seeds: Sequence[int]) -> None:
        """Start an episode in at least the first `len(seeds)` envs."""
        self.rewards[:] = 0
        self._guarded(self._reset, seeds)

    def step(self, values: np.ndarray, active: np.ndarray | None = None) -> None:
        """Apply [size, actions] float64 `values` to at least the `active` envs, or to all."""
        self.steps_taken += 1
        self._guarded(self._step, values, self.everyone if active is None else active)

    def random_values(self, rng: np.random.Generator) -> np.ndarray:
        """A legal action for each env."""
        return self.decoder.to_values(self.decoder.random_decisions(rng, self.inputs.masks))

    def take_report(self) -> EnvReport:
        """What has been found since the last call."""
        report, self.report = self.report, EnvReport()
        report.masked = self.mask_source is not None
        return report

    def raw(self, env: int) -> Raw:
        raise TypeError(f"a {type(self).__name__} keeps no observations in their own form")

    def get_state(self) -> dict[str, Any] | None:
        """What it takes to continue the episodes in flight, where that can be known."""
        return None

    def set_state(self, state: dict[str, Any]) -> bool:
        """Continue the episodes of `get_state`. False if that is not possible."""
        return False

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _reset(self, seeds: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def _step(self, values: np.ndarray, active: np.ndarray) -> None: ...

    def _keep_final(self, env: int, observation: Any) -> None:
        """The last observation of an episode. After a termination nothing is learned from it."""
        try:
            self.encoder.write(observation, self.final_inputs.at(env))
        except ObservationError as error:
            if not self.terminated[env]:
                raise
            text = f"At the env's step {self.steps_taken:,}, which ends an episode, {error}."
            self.report.note("last observation", f"{text} Training does not need it.")
        self.watch.require_finite(self.final_inputs.features, self.rewards, self.steps_taken)

    def _guarded(self, call: Any, *arguments: Any) -> None:
        try:
            call(*arguments)
            if self.mask_source is not None:
                require_an_option(self.decoder, self.inputs.masks, self.mask_source)
        except ObservationError as error:
            raise RunError(f"At the env's step {self.steps_taken:,}, {error}.") from None
        except RollyardError:
            raise
        except BaseException as error:
            if not is_users_failure(error):
                raise
            raise RunError(
                f"The env failed at its step {self.steps_taken:,}:\n{user_traceback(error)}"
                + (_SIGNATURES if _is_unpacked_by_a_library(error) else "")
            ) from error
        self.watch.examine(self.inputs.features, self.rewards, self.steps_taken, self.report)


def close_env(env: Any) -> None:
    """The work is done by then, and is not lost over this."""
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


def _is_unpacked_by_a_library(error: BaseException) -> bool:
    return "unpack" in str(error) and "Traceback" not in user_traceback(error)
