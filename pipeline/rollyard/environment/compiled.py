"""The public interface for environments that run as machine code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numba
import numpy as np
from gymnasium import Space, spaces
from numba import types

from rollyard.core.errors import InputError
from rollyard.environment.loading.compiled_code import jitted
from rollyard.environment.spaces.structure import Leaf

_DOUBLES, _FLOATS = types.float64[::1], types.float32[::1]
_RNG = numba.typeof(np.random.default_rng(0))
RESET = types.FunctionType(types.none(_DOUBLES, _DOUBLES, _RNG, _FLOATS))
STEP = types.FunctionType(
    types.Tuple((types.float64, types.boolean))(_DOUBLES, _DOUBLES, _DOUBLES, _RNG, _FLOATS)
)


class CompiledEnv(gymnasium.Env[Any, Any]):
    """An ordinary Gymnasium env whose dynamics are two functions that numba can compile.

        reset(state, parameters, rng, observation) -> None
        step(state, action, parameters, rng, observation) -> (reward, terminated)

    Both change `state` (float64, `state_size` long) and fill `observation` (float32, flat) in
    place. `action` is flat float64 in the action space's own units, `parameters` is the float64
    array given here, and `rng` is a numpy Generator. In training, Rollyard calls the same two
    functions for a whole batch of envs without returning to Python.
    """

    def __init__(
        self,
        *,
        observation_space: spaces.Box,
        action_space: Space[Any],
        state_size: int,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        parameters: Sequence[float] | np.ndarray = (),
        max_episode_steps: int | None = None,
    ) -> None:
        if not isinstance(observation_space, spaces.Box) or not isinstance(action_space, Leaf):
            raise InputError(
                "A CompiledEnv takes a Box observation space, and a Box, Discrete, MultiDiscrete "
                f"or MultiBinary action space; got {observation_space} and {action_space}."
            )
        self.observation_space = observation_space
        self.action_space = action_space
        self.parameters = np.array(parameters, np.float64).ravel()
        self._own_time_limit = max_episode_steps
        self.state = np.zeros(state_size)
        self._reset, self._step = _compiled(reset, step)
        self._observation = np.zeros(observation_space.low.size, np.float32)
        self._elapsed = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._elapsed = 0
        self.state[:] = self._observation[:] = 0
        self._reset(self.state, self.parameters, self.np_random, self._observation)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        values = np.array(action, np.float64).ravel()
        reward, terminated = self._step(
            self.state, values, self.parameters, self.np_random, self._observation
        )
        self._elapsed += 1
        truncated = self._own_time_limit is not None and self._elapsed >= self._own_time_limit
        return self._observe(), reward, terminated, truncated, {}

    def _observe(self) -> np.ndarray:
        space = self.observation_space
        return self._observation.astype(space.dtype).reshape(space.shape or ())


@functools.cache
def _compiled(*functions: Any) -> tuple[Any, Any]:
    # Both are looked into before either is compiled, which would also compile a shared helper.
    reset, step = (each if numba.extending.is_jitted(each) else jitted(each) for each in functions)
    reset.compile(RESET.signature)
    step.compile(STEP.signature)
    return reset, step
