"""A batch of one CompiledEnv, stepped in machine code."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
from numba import typed

from rollyard.core.errors import InputError, RunError, user_traceback
from rollyard.environment.batch.base import EnvBatch, Reading, close_env
from rollyard.environment.batch.python import time_limit_of
from rollyard.environment.compiled import RESET, STEP, CompiledEnv
from rollyard.environment.loading.watchdog import calls_the_env
from rollyard.kernels import kernel, kernel_inlined, kernel_that_allocates, specialize


class Variants(NamedTuple):
    """The versions of an env, of which each episode plays one. Without `randomize` there is one."""

    parameters: np.ndarray  # [variants, parameters]
    draws: np.ndarray  # [variants, draws]: the last features of an observation


class World(NamedTuple):
    """Everything that stepping reads and writes. Arrays are [envs] or [envs, ...]."""

    variants: Variants
    info_places: np.ndarray  # [keys], in a state
    variant: np.ndarray
    info_values: np.ndarray
    time_limit: int  # 0 for none
    states: np.ndarray
    elapsed: np.ndarray
    observations: np.ndarray
    final_observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    heartbeat: np.ndarray  # [1]: the steps of all envs so far, for the watchdog to see progress


@kernel_inlined
def _start_episode(reset: Any, world: World, rng: np.random.Generator, env: int) -> None:
    (parameters, draws), state = world.variants, world.states[env]
    observation, variant = world.observations[env], 0
    own = len(observation) - draws.shape[1]
    if len(parameters) > 1:
        variant = int(rng.random() * len(parameters))
    world.elapsed[env], world.variant[env] = 0, variant
    state[:] = observation[:] = 0
    for i in range(draws.shape[1]):
        observation[own + i] = draws[variant, i]
    reset(state, parameters[variant], rng, observation[:own])


@kernel
def advance(
    reset: Any,
    step: Any,
    world: World,
    rng: np.random.Generator,
    values: np.ndarray,
    active: np.ndarray,
) -> None:
    """The compiled twin of `PythonBatch._step`."""
    own = world.observations.shape[1] - world.variants.draws.shape[1]
    for env in range(len(active)):
        terminated = truncated = False
        if active[env]:
            state, observation = world.states[env], world.observations[env]
            parameters = world.variants.parameters[world.variant[env]]
            reward, terminated = step(state, values[env], parameters, rng, observation[:own])
            for key in range(len(world.info_places)):
                world.info_values[env, key] = state[world.info_places[key]]
            world.rewards[env] = reward
            world.elapsed[env] += 1
            world.heartbeat[0] += 1
            truncated = world.elapsed[env] == world.time_limit and not terminated
            if terminated or truncated:
                for feature in range(len(observation)):
                    world.final_observations[env, feature] = observation[feature]
                _start_episode(reset, world, rng, env)
        world.terminated[env], world.truncated[env] = terminated, truncated


@kernel_that_allocates
def hold(reset: Any, step: Any) -> Any:
    """Numba looks up a function argument's address at each call, which costs more than a step."""
    resets, steps = typed.List(), typed.List()
    resets.append(reset)
    steps.append(step)
    return resets, steps


@kernel_that_allocates
def _advance_held(
    held: Any, world: World, rng: np.random.Generator, values: np.ndarray, active: np.ndarray
) -> None:
    resets, steps = held
    advance(resets[0], steps[0], world, rng, values, active)


class CompiledBatch(EnvBatch):
    """The envs draw in turn from one generator, seeded with all their seeds."""

    kind = "compiled"

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        core: CompiledEnv,
        size: int,
        reading: Reading,
        variants: Variants,
    ) -> None:
        both = env.observation_space, env.action_space
        super().__init__(*both, size, time_limit_of(env), replace(reading, masks=False))
        if missing := [key for key in reading.cost_keys if key not in core._info_places]:
            raise InputError(f"objective: this CompiledEnv's `info` has no key {missing[0]}.")
        counted = [key for key in reading.info_keys if key in core._info_places]
        self._value_keys = list(dict.fromkeys([*reading.cost_keys, *counted]))
        self.info_values = np.zeros((size, len(self._value_keys)))
        self._reset_one = core._reset
        self.rng = np.random.default_rng(0)
        self.world = World(
            variants,
            np.array([core._info_places[key] for key in self._value_keys], np.int64),
            np.zeros(size, np.int64),
            self.info_values,
            self.time_limit or 0,
            np.zeros((size, len(core.state))),
            np.zeros(size, np.int64),
            self.inputs.features,
            self.final_inputs.features,
            self.rewards,
            self.terminated,
            self.truncated,
            np.zeros(1, np.int64),
        )
        values = np.zeros((size, self.decoder.size))
        self.held = specialize(hold, RESET, STEP)(core._reset, core._step)
        self._advance = specialize(
            _advance_held, self.held, self.world, self.rng, values, self.everyone
        )
        close_env(env)

    def step_infos(self, keys: Sequence[str] | None) -> list[dict[str, Any]]:
        """Only the keys that it was asked to read."""
        return [dict(zip(self._value_keys, row, strict=True)) for row in self.info_values.tolist()]

    @calls_the_env
    def run_steps(self, compiled: Callable[..., Any], *arguments: Any) -> Any:
        """Call a kernel that takes many steps."""
        try:
            return compiled(*arguments)
        except Exception as error:
            raise RunError(f"The compiled env failed:\n{user_traceback(error)}") from error

    def count_infos(self, info_values: np.ndarray, ended: np.ndarray) -> None:
        """Report the `info_metrics` of a rollout."""
        for index, key in enumerate(self._value_keys):
            if key in self.info_keys:
                self.report.count_column(key, info_values[..., index], ended)

    def get_state(self) -> dict[str, Any]:
        arrays = {name: getattr(self.world, name).copy() for name in _LASTING}
        arrays["variant"] = self.world.variant.copy()
        return arrays | {"rng": copy.deepcopy(self.rng), "steps_taken": self.steps_taken}

    def set_state(self, state: dict[str, Any]) -> bool:
        if state["states"].shape != self.world.states.shape:
            return False
        for name in _LASTING:
            getattr(self.world, name)[:] = state[name]
        self.world.variant[:] = state.get("variant", 0)
        self.rng, self.steps_taken = copy.deepcopy(state["rng"]), state["steps_taken"]
        return True

    def close(self) -> None:
        """There is nothing to release."""

    def _reset(self, seeds: Sequence[int]) -> None:
        self.rng = np.random.default_rng(list(seeds))
        world, reset = self.world, self._reset_one
        world.states[:] = world.observations[:] = world.elapsed[:] = 0
        for env in range(len(seeds)):
            cast(Any, _start_episode).py_func(reset, world, self.rng, env)

    def _step(self, values: np.ndarray, active: np.ndarray) -> None:
        values = np.ascontiguousarray(values, np.float64)
        self._advance(self.held, self.world, self.rng, values, active)
        if self.info_keys:
            self.count_infos(self.info_values[active], (self.terminated | self.truncated)[active])


_LASTING = ("states", "elapsed", "observations")
