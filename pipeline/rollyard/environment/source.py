"""How to make an env: one plain copy, or a batch that is as fast as it can be."""

import contextlib
import copy
import importlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rollyard.environment import env_pool, registry
from rollyard.environment.batch import EnvBatch, Reading
from rollyard.environment.constructors import EnvConfig, Factory, construct
from rollyard.environment.images import image_layout
from rollyard.environment.old_api import CurrentApi, looks_like_an_env, with_current_api
from rollyard.environment.parallel_batch import ParallelBatch
from rollyard.environment.python_batch import PythonBatch, has_mask_method
from rollyard.environment.references import find_callable, find_factory
from rollyard.environment.vector_batch import VectorBatch
from rollyard.errors import InputError
from rollyard.experiment.schema import Experiment, Wrapper, wrapper_parts
from rollyard.tracebacks import user_traceback

_COMPILED_TWINS = {
    "Acrobot-v1": ("acrobot", "Acrobot"),
    "CartPole-v0": ("cart_pole", "CartPole"),
    "CartPole-v1": ("cart_pole", "CartPole"),
    "MountainCar-v0": ("mountain_car", "MountainCar"),
    "MountainCarContinuous-v0": ("mountain_car", "MountainCarContinuous"),
    "Pendulum-v1": ("pendulum", "Pendulum"),
}

_INSTALL = {
    "box2d": "Box2D pygame-ce",
    "mujoco": "mujoco imageio",
    "pygame": "pygame-ce",
    "opencv": "opencv-python-headless",
}


@dataclass(frozen=True)
class EnvSource:
    env: str | Factory | EnvSpec
    config: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    wrappers: Sequence[Wrapper] = ()
    reading: Reading = field(default_factory=Reading)
    worker_index: int = 0
    num_workers: int = 0
    processes: int = 1  # among which the copies of a Python env are shared out

    @classmethod
    def of(cls, experiment: Experiment, env: Factory | EnvSpec | None = None) -> "EnvSource":
        """`env` stands in for one that the experiment cannot name."""
        return cls(
            env or experiment.env,
            experiment.env_config,
            experiment.max_episode_steps,
            experiment.wrappers,
            Reading(experiment.action_masks, experiment.info_metrics),
            processes=experiment.resources.env_processes or 1,
        )

    def for_evaluation(self, experiment: Experiment) -> "EnvSource":
        config = experiment.evaluation.env_config
        return self if config is None else replace(self, config=config)

    def make(self, index: int = 0, size: int = 1, fast: bool = False) -> Any:
        """The env with its wrappers. Where that is a vector env, `size` is asked of it.

        `fast` prefers an id's vector version to its single one.
        """
        config = EnvConfig(copy.deepcopy(self.config))  # envs keep and change what they get
        config.worker_index, config.num_workers = self.worker_index, self.num_workers
        config.vector_index = index
        key, name = "env", getattr(self.env, "id", self.env)
        try:
            env = self._unwrapped(config, size, fast)
            key = "wrappers"
            for name, settings in map(wrapper_parts, self.wrappers):
                env = find_callable(name, key)(env, **copy.deepcopy(settings))
                if not isinstance(env, gymnasium.Env | VectorEnv):
                    raise InputError(f"wrappers: {name} must give an env, not {env!r:.80}.")
        except InputError:
            raise
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_dependency(error) from None
        except gymnasium.error.Error as error:
            raise InputError(f"{key}: {error}") from None
        except Exception as error:
            raise InputError(f"{key}: cannot make {name}:\n{user_traceback(error)}") from error
        return env

    @property
    def has_twin(self) -> bool:
        """Whether it may train on a compiled version."""
        return isinstance(self.env, str) and self.env in _COMPILED_TWINS and not self.wrappers

    def with_settings(self, **settings: Any) -> "EnvSource":
        return replace(self, config=self.config | settings)

    def plain_batch(self, size: int) -> EnvBatch:
        """Of the env as its author wrote it. A vector env may insist on a size of its own."""
        return self.batch_of(self.make(size=size), size)

    def fastest_batch(self, size: int, most_in_python: int | None = None) -> EnvBatch:
        # Imported here so that loading a policy or checking a file does not import numba.
        from rollyard.environment.compiled import CompiledEnv
        from rollyard.environment.compiled_batch import CompiledBatch

        python_size = min(size, most_in_python or size)
        is_classic = isinstance(self.env, str) and self.env in _COMPILED_TWINS
        env = self.make(size=python_size, fast=not (is_classic or self.wrappers))
        core = self._twin() or _bare(env)
        # A subclass with Python methods of its own must have them called.
        is_compiled = (type(core).step, type(core).reset) == (CompiledEnv.step, CompiledEnv.reset)
        if is_compiled and not has_mask_method(core) and not image_layout(env.observation_space):
            assert isinstance(core, CompiledEnv)
            return CompiledBatch(env, core, size)
        return self.shared_out(env, python_size)

    def shared_out(self, first: Any, size: int) -> EnvBatch:
        """`batch_of`, for a caller that needs only the arrays."""
        if (processes := min(self.processes, size)) == 1 or isinstance(first, VectorEnv):
            return self.batch_of(first, size)
        return ParallelBatch(first, self.make, size, processes, self.reading)

    def batch_of(self, first: Any, size: int = 1) -> EnvBatch:
        """`first` and further copies up to `size`, unless it is a vector env."""
        if isinstance(first, VectorEnv):
            return VectorBatch(first, self.reading)
        return PythonBatch([first, *map(self.make, range(1, size))], self.reading)

    def _unwrapped(self, config: EnvConfig, size: int, fast: bool) -> Any:
        limit, named = self.max_episode_steps, self.env
        if isinstance(named, str) and named.startswith(env_pool.PREFIX):
            settings = {"num_envs": size} | config | ({"max_episode_steps": limit} if limit else {})
            return env_pool.EnvPool(named.removeprefix(env_pool.PREFIX), **settings)
        if isinstance(named, str):
            named = find_factory(named) or registry.find_spec(named)
        if isinstance(named, EnvSpec):
            # ALE's vector env has a preprocessing of its own, so it is not the same env.
            has_twin = named.vector_entry_point and "ale_py" not in str(named.entry_point)
            if fast and has_twin and named.entry_point:
                with contextlib.suppress(Exception):  # it may not take the single env's settings
                    return registry.make_registered(named, copy.deepcopy(config), limit, size)
            return registry.make_registered(named, config, limit, 0 if named.entry_point else size)
        takes = inspect.signature(named).parameters
        if "num_envs" in takes:
            config.setdefault("num_envs", size)
            if limit and "max_episode_steps" in takes:
                config["max_episode_steps"] = limit
        env = construct(named, config)
        if isinstance(env, VectorEnv):
            if limit and config.get("max_episode_steps") != limit:
                raise InputError(
                    "max_episode_steps: a vector env keeps its own time. Give its constructor "
                    "arguments named num_envs and max_episode_steps, or leave this out."
                )
            return env
        if not (isinstance(env, gymnasium.Env) or looks_like_an_env(env)):
            raise InputError(
                f"env: {self.env} gave a {type(env).__name__}. It must give a gymnasium.Env or a "
                "gymnasium.vector.VectorEnv."
            )
        for space in ("observation_space", "action_space"):
            if getattr(env, space, None) is None:
                raise InputError(f"env: it has no {space}. Set `self.{space}` in its constructor.")
        env = with_current_api(env)
        return TimeLimit(env, limit) if limit else env

    def _twin(self) -> gymnasium.Env[Any, Any] | None:
        """Our compiled version of one of Gymnasium's envs, if it takes the same settings."""
        if not self.has_twin:
            return None
        module, name = _COMPILED_TWINS[str(self.env)]
        twin = getattr(importlib.import_module(f"rollyard.environment.classic.{module}"), name)
        takes_config = self.config.keys() <= inspect.signature(twin).parameters.keys()
        return twin(**self.config) if takes_config else None


def missing_dependency(error: Exception) -> InputError:
    for word, packages in _INSTALL.items():
        if word in str(error).lower():
            return InputError(f"env: this needs packages that are missing: pip install {packages}")
    return InputError(f"env: {error}")


def _bare(env: Any) -> Any:
    """`env` without the outer wrappers whose work a batch does itself."""
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker, CurrentApi):
        env = env.env
    return env
