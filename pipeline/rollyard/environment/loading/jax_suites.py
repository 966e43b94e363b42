"""The envs of gymnax and Brax, which are pure functions in JAX, as Gymnasium vector envs."""

import abc
import contextlib
import dataclasses
import functools
import importlib.util
import json
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollyard.core.cache import cache_folder
from rollyard.core.errors import InputError, did_you_mean

_BRAX_TIME_LIMIT = 1000  # as in its own training


class _Functions(NamedTuple):
    """Of one copy. Its state is any tree of arrays."""

    observation_space: Space[Any]
    action_space: Space[Any]
    time_limit: int
    reset: Callable[..., Any]  # (key) -> observation, state
    step: Callable[..., Any]  # (key, state, action) -> observation, state, reward, ended, info


class _JaxEnv(VectorEnv[Any, Any, Any], abc.ABC):
    """It keeps the time and resets the copies itself, so that each episode has a new start.

    Brax's own wrapper returns to one first state, and loses an episode's last observation.
    """

    package: str

    def __init__(
        self, name: str, num_envs: int, max_episode_steps: int | None = None, **settings: Any
    ) -> None:
        if importlib.util.find_spec(self.package) is None:
            raise InputError(
                f"env: this needs a package that is missing: pip install {self.package}"
            )
        one, self._reset, self._step = _compiled(type(self), name, json.dumps(settings))
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps or one.time_limit
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = one.observation_space
        self.single_action_space = one.action_space
        self.observation_space = batch_space(one.observation_space, num_envs)
        self.action_space = batch_space(one.action_space, num_envs)
        self._elapsed = np.zeros(num_envs, np.int64)
        # JAX compiles in a first call, which would otherwise count as a slow step.
        self.reset(seed=0)
        self._elapsed[:] = self.max_episode_steps
        self.step(self.action_space.sample())

    @staticmethod
    @abc.abstractmethod
    def functions(name: str, settings: dict[str, Any]) -> _Functions: ...

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        import jax

        super().reset(seed=seed)
        self._elapsed[:] = 0
        keys = self.np_random.integers(2**32, size=(self.num_envs, 2), dtype=np.uint32)
        self._keys, observations, self._states = self._reset(keys)
        return jax.device_get(observations), {}

    def step(self, actions: Any) -> Any:
        import jax

        self._keys, self._states, *results = self._step(self._keys, self._states, actions)
        observations, rewards, terminated, info = jax.tree.map(np.asarray, results)
        self._elapsed += 1
        truncated = self._elapsed >= self.max_episode_steps
        if (ended := terminated | truncated).any():
            info["final_obs"], self._elapsed[ended] = observations, 0
            self._keys, *fresh = self._reset(self._keys)
            observations, self._states = _choose()(ended, fresh, [observations, self._states])
        return jax.tree.map(np.asarray, observations), rewards, terminated, truncated, info


class Gymnax(_JaxEnv):
    """A setting is a field of the env's `EnvParams`, or else an argument of its constructor."""

    package = "gymnax"

    @staticmethod
    def functions(name: str, settings: dict[str, Any]) -> _Functions:
        import gymnax
        from gymnax.environments.spaces import gymnax_space_to_gym_space

        if name not in (names := list(gymnax.registered_envs)):
            raise InputError(f"env: gymnax has no {name}.{did_you_mean(name, names)}")
        fields = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
        env, params = gymnax.make(name, **{k: v for k, v in settings.items() if k not in fields})
        params = params.replace(**{k: v for k, v in settings.items() if k in fields})
        observed, controlled = env.observation_space(params), env.action_space(params)
        return _Functions(
            gymnax_space_to_gym_space(observed),
            gymnax_space_to_gym_space(controlled),
            int(params.max_steps_in_episode),
            lambda key: env.reset_env(key, params),
            lambda key, state, action: env.step_env(key, state, action, params),
        )


class Brax(_JaxEnv):
    """Its `metrics` are the info. Of its backends, only MJX runs on MuJoCo 4."""

    package = "brax"

    @staticmethod
    def functions(name: str, settings: dict[str, Any]) -> _Functions:
        import jax

        with contextlib.redirect_stdout(None):  # that an optional backend is missing
            from brax import envs
        try:
            with warnings.catch_warnings(action="ignore"):  # a recommendation of MJX
                env = envs.get_environment(name, **{"backend": "mjx"} | settings)
        except KeyError:
            raise InputError(
                f"env: Brax has no {name}. Its names are like ant and inverted_pendulum."
            ) from None

        def reset(key: Any) -> Any:
            return (state := env.reset(key)).obs, state

        def step(key: Any, state: Any, action: Any) -> Any:
            state = env.step(state, action)
            return state.obs, state, state.reward, state.done, state.metrics

        shapes, _ = jax.eval_shape(reset, jax.random.PRNGKey(0))
        boxes = jax.tree.map(lambda each: spaces.Box(-np.inf, np.inf, each.shape), shapes)
        observed = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        controlled = spaces.Box(-1.0, 1.0, (env.action_size,))
        return _Functions(observed, controlled, _BRAX_TIME_LIMIT, reset, step)


@functools.cache
def _compiled(suite: type[_JaxEnv], name: str, settings: str) -> tuple[_Functions, Any, Any]:
    """Also `reset` and `step` for many copies. A run's batches share them, and so their code."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    one = suite.functions(name, json.loads(settings))

    def reset(key: Any) -> Any:
        key, used = jax.random.split(key)
        observation, state = one.reset(used)
        return key, observation, _strongly_typed(state)

    def step(key: Any, state: Any, action: Any) -> Any:
        key, used = jax.random.split(key)
        observation, state, reward, ended, info = one.step(used, state, action)
        return key, _strongly_typed(state), observation, reward, ended != 0, dict(info)

    return one, jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step))


def _strongly_typed(state: Any) -> Any:
    """A state with a Python number in it would have `step` compiled again."""
    import jax

    return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, jax.numpy.result_type(leaf)), state)


@functools.cache
def _choose() -> Any:
    """For each copy, the first tree of arrays if its flag is set, and otherwise the second."""
    import jax

    def choose(flag: Any, first: Any, second: Any) -> Any:
        return jax.tree.map(lambda a, b: jax.numpy.where(flag, a, b), first, second)

    return jax.jit(jax.vmap(choose))
