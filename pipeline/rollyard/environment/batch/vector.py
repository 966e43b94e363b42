"""A Gymnasium vector env as a batch, in any of the three autoreset modes, in numpy or tensors."""

import copy
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from rollyard.core.errors import RunError
from rollyard.environment.batch.base import EnvBatch, Raw, Reading, close_env
from rollyard.environment.generators import seeded_reset
from rollyard.environment.loading.vector_adapters import BatchedEnv
from rollyard.environment.report import costs_in, flat_info
from rollyard.environment.spaces.fields import MASK_KEY, ObservationError
from rollyard.environment.spaces.masks import BY_METHOD, IN_INFO, IN_OBSERVATION, write_mask
from rollyard.environment.tensors import Tensors, on_host

_UNDECLARED = "The vector env declares no metadata['autoreset_mode']"
NEVER_RESETS = (
    "a copy was truncated in two steps in a row, so the env does not reset its copies. A batched "
    "env must do that in an episode's last step. For ManiSkill, return a ManiSkillVectorEnv"
)


def final_observations_in(infos: dict[str, Any]) -> Any:
    """As a simulator names them, or None."""
    return infos.get("final_obs", infos.get("final_observation"))


class VectorBatch(EnvBatch):
    """All the envs are always reset and stepped together, from the first seed."""

    kind = "vector"
    _lasting = "_observations", "_infos", "tensors", "mode", "_is_guess"
    tensors: Tensors | None = None  # known from the first reset on

    def __init__(self, env: VectorEnv[Any, Any, Any], reading: Reading | None = None) -> None:
        if isinstance(env, gymnasium.wrappers.vector.DictInfoToList):
            env = env.env  # infos are read in the usual form
        spaces = env.single_observation_space, env.single_action_space
        limit = getattr(env.unwrapped, "max_episode_steps", None)
        self.env, reading = env, reading or Reading()
        super().__init__(*spaces, env.num_envs, limit, reading)
        self._seeded_reset = seeded_reset(env, reading.is_users, not reading.restarts)
        # SyncVectorEnv writes its mode into `metadata` that all envs of a class share.
        declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self.mode, self._is_guess = AutoresetMode(declared or AutoresetMode.NEXT_STEP), not declared
        core = env.unwrapped
        if self.mode is AutoresetMode.SAME_STEP and isinstance(core, SyncVectorEnv):
            core.envs = [_CopyLastStep(each) for each in core.envs]
        self._mask_method = _mask_method(env) if self.reads_masks else None
        if self.mask_source is None and self._mask_method is not None:
            self.mask_source = BY_METHOD
        self._observations: Any = None
        self._infos: list[dict[str, Any]] = [{}] * self.size  # the batch that has each env's own
        self._step_infos: dict[str, Any] = {}
        self._was_truncated = np.zeros(self.size, bool)

    @property
    def is_simulator(self) -> bool:
        """Whether it follows the conventions of Isaac Lab and ManiSkill."""
        return self.tensors is not None or isinstance(self.env.unwrapped, BatchedEnv)

    @property
    def device(self) -> str:
        """Where the env says that its tensors are."""
        return str(getattr(self.env.unwrapped, "device", None) or "cpu")

    def raw(self, env: int) -> Raw:
        each = iterate(self.env.observation_space, self._observations)
        return Raw(next(itertools.islice(each, env, None)), _row(self._infos[env], env), self.env)

    def step_infos(self, keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return [flat_info(self._step_info_of(env), keys) for env in range(self.size)]

    def reset_infos(self) -> list[dict[str, Any]]:
        return [flat_info(_row(infos, env), None) for env, infos in enumerate(self._infos)]

    def close(self) -> None:
        close_env(self.env)

    def _guarded(self, call: Any, *arguments: Any) -> None:
        if not isinstance(self.env.unwrapped, AsyncVectorEnv):
            super()._guarded(call, *arguments)
            return
        # The traceback from a worker process arrives only as a warning.
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                super()._guarded(call, *arguments)
            except RunError as error:
                texts = (re.sub(r"\x1b\[\d+m", "", str(each.message)) for each in caught)
                text = "\n".join([str(error), *dict.fromkeys(texts)])
                raise RunError(text) from error.__cause__

    def _reset(self, seeds: Sequence[int]) -> None:
        self.terminated[:] = self.truncated[:] = False
        observations, infos = self._seeded_reset(seeds[0])
        self.tensors, self._was_truncated[:] = Tensors.of(observations), False
        if self.tensors:
            observations, infos = on_host((observations, infos))
        if self._is_guess and self.tensors:
            self.mode, self._is_guess = AutoresetMode.SAME_STEP, False
        elif self._is_guess:
            self.report.note("autoreset", f"{_UNDECLARED}, so it is taken to be NEXT_STEP.")
        self._infos = [infos] * self.size
        self._observe(observations, self.everyone)

    def _step(self, values: np.ndarray, active: np.ndarray) -> None:
        next_step = self.mode is AutoresetMode.NEXT_STEP
        if next_step:
            self.is_transition[:] = ~(self.terminated | self.truncated)
        actions = self.decoder.to_batched_action(values)
        if self.tensors:
            results = on_host(tuple(self.env.step(self.tensors.from_host(actions))))
        else:
            results = self.env.step(actions)
        observations, rewards, terminated, truncated, infos = results
        self._observations, self._infos = observations, [infos] * self.size
        if not isinstance(infos, dict):
            raise ObservationError(f"info is a {type(infos).__name__}; a vector env's is one dict")
        if self._is_guess and np.ravel(rewards)[~self.is_transition].any():
            raise ObservationError(
                f"the step after an episode's end had a reward, so it was no reset. {_UNDECLARED}. "
                "If it resets within the last step, declare SAME_STEP and give info['final_obs']"
            )
        self.rewards[:] = np.where(self.is_transition, np.ravel(rewards), 0)
        self.terminated[:] = np.logical_and(np.ravel(terminated), self.is_transition)
        self.truncated[:] = np.logical_and(
            np.ravel(truncated), self.is_transition & ~self.terminated
        )
        ended = self.terminated | self.truncated
        self._record_step(infos, ended)
        if self.mode is AutoresetMode.DISABLED and ended.any():
            observations, infos = on_host(self.env.reset(options={"reset_mask": ended.copy()}))
            for env in ended.nonzero()[0].tolist():
                self._infos[env] = infos
        self._observe(observations, ~ended if next_step else self.everyone)

    def _record_step(self, infos: dict[str, Any], ended: np.ndarray) -> None:
        self._step_infos = infos
        if ended.any():
            self._keep_finals(self._last_observations(infos), ended.nonzero()[0])
        self._was_truncated[:] = self.truncated
        self._read_infos(ended)

    def _last_observations(self, infos: dict[str, Any]) -> Any:
        """A batch that has those of the episodes that have ended, or None if the env gives none."""
        same_step = self.mode is AutoresetMode.SAME_STEP
        if same_step and self.is_simulator:
            return final_observations_in(infos)
        if same_step != ("final_obs" in infos) or "final_observation" in infos:
            raise RunError(
                f"The vector env's autoreset mode is taken to be {self.mode.name}, but its "
                f"info has the keys {sorted(infos)}. Declare metadata['autoreset_mode'], and "
                "give info['final_obs'] if and only if that is SAME_STEP."
            )
        return infos["final_obs"] if same_step else self._observations

    def _keep_finals(self, last: Any, envs: np.ndarray) -> None:
        if last is None:
            if (self._was_truncated & self.truncated).any():
                raise ObservationError(NEVER_RESETS)
            # A time limit is no termination, so the value of the step before stands in.
            self.final_inputs.put(envs, self.inputs.at(envs))
            return
        if not self._keep_all_finals(last, envs):
            for env in envs.tolist():
                self._keep_final(env, _row(last, env))
        if self._reads_final_masks and self.mask_source:
            for env in self.truncated.nonzero()[0].tolist():
                self._keep_final_mask(env, partial(self._final_mask, env, last))

    def _keep_all_finals(self, last: Any, envs: np.ndarray) -> bool:
        """At once, which many copies need. False unless `last` is a batch like any other."""
        if len(envs) == 1 or isinstance(last, list) or self.encoder.sets:
            return False
        try:
            self.encoder.write_batch(last, self.final_inputs, envs)
        except ObservationError:
            return False
        features, rewards = self.final_inputs.features[envs], self.rewards[envs]
        self.watch.require_finite(features, rewards, self.steps_taken)
        return True

    def _read_infos(self, ended: np.ndarray) -> None:
        """A key whose numbers come as one array is read at once, which many copies need."""
        moved = self.is_transition
        for key in self.info_keys:
            if (column := self._column(key)) is not None:
                self.report.count_column(key, column[moved], ended[moved])
                continue
            for env in moved.nonzero()[0].tolist():
                self.report.count_info([key], self._step_info_of(env), ended[env])
        for index, key in enumerate(self.cost_keys):
            if (column := self._column(key)) is None:
                infos = map(self._step_info_of, range(self.size))
                column = np.array([costs_in(info, [key])[0] for info in infos])
            self.info_values[:, index] = column

    def _column(self, key: str) -> np.ndarray | None:
        infos = self._step_infos
        column = self._numbers_in(infos, key)
        if column is None or "final_info" not in infos:
            return column
        last = self._numbers_in(infos["final_info"], key)
        return None if last is None else np.where(self.terminated | self.truncated, last, column)

    def _numbers_in(self, infos: Any, key: str) -> np.ndarray | None:
        if not isinstance(infos, dict) or f"_{key}" in infos:
            return None
        column = infos.get(key)
        is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "fiub"
        return np.ravel(infos[key]) if is_numeric and np.size(infos[key]) == self.size else None

    def _final_mask(self, env: int, observations: Any) -> Any:
        if self.mask_source == IN_OBSERVATION:
            return _row(observations, env)[MASK_KEY]
        if self.mask_source == IN_INFO:
            return self._step_info_of(env).get(MASK_KEY)
        # After a reset within the step, the method would describe the next episode.
        return None if self.mode is AutoresetMode.SAME_STEP else _row(self._masks_by_method(), env)

    def _step_info_of(self, env: int) -> Any:
        infos, has_ended = self._step_infos, self.terminated[env] or self.truncated[env]
        return _row(infos.get("final_info", infos) if has_ended else infos, env)

    def _observe(self, observations: Any, acting: np.ndarray) -> None:
        """Envs that are not `acting` are about to be reset, and their actions are ignored."""
        self._observations, envs = observations, acting.nonzero()[0]
        self.encoder.write_batch(observations, self.inputs, envs)
        if self.reads_masks and self.mask_source is None and _has_mask(self._infos):
            self.mask_source = IN_INFO
        if self.mask_source is not None:
            self._read_masks(self.mask_source, observations, envs)
        elif self.decoder.pick is not None:
            self.inputs.masks[:] = True
        for env in envs.tolist() if self.decoder.pick else ():
            self._allow_only_items(self.inputs.at(env))

    def _read_masks(self, source: str, observations: Any, envs: np.ndarray) -> None:
        if source == IN_INFO:
            masks = [_row(infos, env).get(MASK_KEY) for env, infos in enumerate(self._infos)]
        else:
            batch = observations[MASK_KEY] if source == IN_OBSERVATION else self._masks_by_method()
            masks = [_row(batch, env) for env in range(self.size)]
        self.inputs.masks[:] = True
        for env in envs.tolist():
            if masks[env] is not None:
                write_mask(self.decoder, masks[env], self.inputs.masks[env], source)

    def _masks_by_method(self) -> Any:
        assert self._mask_method is not None
        masks = self._mask_method()
        # As `call` gives them: a tuple with one mask for each env, not one array for each action.
        return list(masks) if isinstance(masks, tuple) and len(masks) == self.size else masks


class _CopyLastStep(gymnasium.Wrapper[Any, Any, Any, Any]):
    """SyncVectorEnv keeps `final_obs` uncopied, and an env that reuses its array then resets it."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


def _has_mask(infos: list[dict[str, Any]]) -> bool:
    return any(MASK_KEY in batch for batch in infos)


def _mask_method(env: VectorEnv[Any, Any, Any]) -> Callable[[], Any] | None:
    core = env.unwrapped
    for owner in (env, core):
        if callable(method := getattr(owner, "action_masks", None)):
            own: Callable[[], Any] = method
            return own
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv) and all(
        core.call("has_wrapper_attr", "action_masks")
    ):
        return lambda: core.call("action_masks")
    return None


def _row(batch: Any, env: int) -> Any:
    """One env's part of nested arrays. In an info, `_key` says which envs have `key`."""
    if isinstance(batch, dict):
        return {
            key: _row(value, env)
            for key, value in batch.items()
            if not (str(key).startswith("_") and key[1:] in batch)
            and (f"_{key}" not in batch or batch[f"_{key}"][env])
        }
    if isinstance(batch, tuple) and not all(isinstance(part, str) for part in batch):
        return tuple(_row(part, env) for part in batch)
    is_column = isinstance(batch, list | tuple) or np.ndim(batch) > 0
    return batch[env] if is_column and env < len(batch) else batch
