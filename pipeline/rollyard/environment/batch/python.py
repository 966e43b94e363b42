"""A batch of ordinary Gymnasium envs, stepped one after another."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from rollyard.environment.batch.base import EnvBatch, Raw, Reading, close_env
from rollyard.environment.generators import seeded_reset
from rollyard.environment.loading.old_api import NOTICE, is_adapted
from rollyard.environment.meta import SameTask
from rollyard.environment.report import EnvReport, costs_in, flat_info, plain_copy
from rollyard.environment.spaces.fields import MASK_KEY, ObservationError
from rollyard.environment.spaces.masks import BY_METHOD, IN_INFO, IN_OBSERVATION, write_mask


class PythonBatch(EnvBatch):
    kind = "python"
    _lasting = "_steps_left", "_latest"

    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], reading: Reading | None = None
    ) -> None:
        first, reading = envs[0], reading or Reading()
        spaces = first.observation_space, first.action_space
        super().__init__(*spaces, len(envs), time_limit_of(first), reading)
        self.env, self.envs = first, envs
        self._restarts = reading.restarts
        self._resets = [seeded_reset(env, reading.is_users, not reading.restarts) for env in envs]
        self._cores, self._limits = zip(*map(_inside_standard_wrappers, envs), strict=True)
        self._steps_left = list(self._limits)
        self._rows = [self.inputs.at(index) for index in range(self.size)]
        self._writers = list(map(self.encoder.writer, self._rows))
        self._latest: list[tuple[Any, Any]] = [(None, {})] * self.size
        self._final_infos: list[Any] = [{}] * self.size
        if self.reads_masks and self.mask_source is None and has_mask_method(first):
            self.mask_source = BY_METHOD

    def raw(self, env: int) -> Raw:
        return Raw(*self._latest[env], self.envs[env])

    @property
    def made_envs(self) -> Sequence[Any]:
        return self.envs

    def step_infos(self, keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return [flat_info(info, keys) for info in self._step_infos()]

    def reset_infos(self) -> list[dict[str, Any]]:
        return [flat_info(info, None) for _, info in self._latest]

    def whole_infos(self) -> list[dict[str, Any]]:
        return list(map(plain_copy, self._step_infos()))

    def take_report(self) -> EnvReport:
        if is_adapted(self.envs[0]):
            self.report.note("old API", NOTICE)
        return super().take_report()

    def close(self) -> None:
        for env in self.envs:
            close_env(env)

    def _step_infos(self) -> list[Any]:
        ended = (self.terminated | self.truncated).tolist()
        each = zip(ended, self._final_infos, self._latest, strict=True)
        return [final if has_ended else info for has_ended, final, (_, info) in each]

    def _reset(self, seeds: Sequence[int]) -> None:
        for index, seed in enumerate(seeds):
            observation, info = self._resets[index](seed)
            self._steps_left[index] = self._limits[index]
            self._observe(index, observation, info)

    def _step(self, values: np.ndarray, active: np.ndarray) -> None:
        actions = self.decoder.to_actions(values)
        self.terminated[:] = self.truncated[:] = False
        cores, steps_left, rewards = self._cores, self._steps_left, self.rewards
        for index in active.nonzero()[0].tolist():
            observation, reward, terminated, truncated, info = cores[index].step(actions[index])
            steps_left[index] -= 1
            if steps_left[index] <= 0:
                truncated = True
            try:
                rewards[index] = reward.item() if type(reward) is np.ndarray else reward
            except (TypeError, ValueError):
                raise ObservationError(f"the reward is {reward!r:.200}, not one number") from None
            if self.info_keys:
                self.report.count_info(self.info_keys, info, terminated or truncated)
            if self.cost_keys:
                self.info_values[index] = costs_in(info, self.cost_keys)
            if terminated or truncated:
                (self.terminated if terminated else self.truncated)[index] = True
                self._keep_final(index, observation)
                if self._reads_final_masks and self.mask_source and not terminated:
                    shown = self.envs[index], observation, info
                    self._keep_final_mask(index, partial(mask_from, self.mask_source, *shown))
                self._final_infos[index] = copy.copy(info)  # `reset` may empty that very dict
                if not self._restarts:
                    continue
                observation, info = self.envs[index].reset()
                steps_left[index] = self._limits[index]
            self._observe(index, observation, info)

    def _observe(self, index: int, observation: Any, info: Any) -> None:
        self._writers[index](observation)
        self._latest[index] = observation, info
        # Most envs have no mask, and this is called for every step of each.
        if self.mask_source or (self.reads_masks and isinstance(info, dict) and MASK_KEY in info):
            self._read_mask(index, observation, info)
        if self.decoder.pick is not None:
            if self.mask_source is None:
                self._rows[index].masks[:] = True
            self._allow_only_items(self._rows[index])

    def _read_mask(self, index: int, observation: Any, info: Any) -> None:
        mask = mask_from(self.mask_source, self.envs[index], observation, info)
        row = self._rows[index].masks
        if mask is None and self.mask_source in (None, IN_INFO):
            row[:] = True
        else:
            self.mask_source = self.mask_source or IN_INFO
            write_mask(self.decoder, mask, row, self.mask_source)


def mask_from(source: str | None, env: gymnasium.Env[Any, Any], observation: Any, info: Any) -> Any:
    if source == IN_OBSERVATION:
        return observation[MASK_KEY]
    if source == BY_METHOD:
        # Looked up each time, since a wrapper may change its env between episodes.
        return env.get_wrapper_attr("action_masks")()
    return info.get(MASK_KEY) if isinstance(info, dict) else None


def has_mask_method(env: gymnasium.Env[Any, Any]) -> bool:
    return env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))


def time_limit_of(env: gymnasium.Env[Any, Any]) -> int | None:
    """The tightest among its TimeLimit wrappers and, for a CompiledEnv, its own."""
    limits: list[int | None] = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            limits.append(_limit_of(env))
        if isinstance(env, SameTask):
            limits.append(env.episodes * (time_limit_of(env.env) or 0))
            break
        env = env.env
    limits.append(getattr(env, "_own_time_limit", None))
    return min(filter(None, limits), default=None)


def _inside_standard_wrappers(env: Any) -> tuple[gymnasium.Env[Any, Any], float]:
    """The env within the wrappers that `gymnasium.make` puts outermost, and their time limit.

    They take a seventh of a small env's step, and a batch can count the steps for less.
    """
    limit = math.inf
    while type(env) in (TimeLimit, OrderEnforcing) and "step" not in vars(env):
        if type(env) is TimeLimit:
            limit = min(limit, _limit_of(env))
        env = env.env
    return env, limit


def _limit_of(wrapper: TimeLimit[Any, Any]) -> int:
    # Its public `spec` is None for an env that was not made from an id.
    return wrapper._max_episode_steps
