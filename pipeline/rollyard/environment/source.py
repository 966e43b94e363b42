"""How to make an env: one plain copy, or a batch that is compiled where it can be."""

import copy
import importlib
import inspect
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rollyard.environment.batch import EnvBatch, PythonBatch, user_traceback
from rollyard.environment.constructors import EnvConfig, construct
from rollyard.environment.references import Factory, find_factory
from rollyard.errors import InputError
from rollyard.experiment.schema import Experiment

_COMPILED_TWINS = {
    "Acrobot-v1": ("acrobot", "Acrobot"),
    "CartPole-v0": ("cart_pole", "CartPole"),
    "CartPole-v1": ("cart_pole", "CartPole"),
    "MountainCar-v0": ("mountain_car", "MountainCar"),
    "MountainCarContinuous-v0": ("mountain_car", "MountainCarContinuous"),
    "Pendulum-v1": ("pendulum", "Pendulum"),
}

_INSTALL = {"box2d": "Box2D pygame-ce", "mujoco": "mujoco imageio", "pygame": "pygame-ce"}


@dataclass(frozen=True)
class EnvSource:
    env: str | Factory
    config: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    worker_index: int = 0
    num_workers: int = 0

    @classmethod
    def of(cls, experiment: Experiment) -> "EnvSource":
        return cls(experiment.env, experiment.env_config, experiment.max_episode_steps)

    def make(self, index: int = 0, **extra: Any) -> gymnasium.Env[Any, Any]:
        """The env as its author wrote it, with `extra` added to its settings."""
        config = EnvConfig(copy.deepcopy(self.config) | extra)  # envs keep and change what they get
        config.worker_index, config.num_workers = self.worker_index, self.num_workers
        config.vector_index = index
        try:
            factory = find_factory(self.env) if isinstance(self.env, str) else self.env
            if factory is None:
                options = {"disable_env_checker": True} | config
                if self.max_episode_steps:
                    options["max_episode_steps"] = self.max_episode_steps
                return gymnasium.make(str(self.env), **options)
            env = construct(factory, config)
        except InputError:
            raise
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_dependency(error) from None
        except gymnasium.error.Error as error:
            raise InputError(f"env: {error}") from None
        except Exception as error:
            raise InputError(f"env: cannot make {self.env}:\n{user_traceback(error)}") from error
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"env: {self.env} gave a {type(env).__name__}. It must give a gymnasium.Env."
            )
        return TimeLimit(env, self.max_episode_steps) if self.max_episode_steps else env

    def plain_batch(self, size: int) -> PythonBatch:
        return PythonBatch([self.make(index) for index in range(size)])

    def fastest_batch(self, size: int, most_in_python: int | None = None) -> EnvBatch:
        # Imported here so that loading a policy or checking a file does not import numba.
        from rollyard.environment.compiled import CompiledEnv
        from rollyard.environment.compiled_batch import CompiledBatch

        env = self.make()
        core = self._twin() or _bare(env)
        # A subclass with a Python `step` or `reset` of its own must have it called.
        if (type(core).step, type(core).reset) == (CompiledEnv.step, CompiledEnv.reset):
            assert isinstance(core, CompiledEnv)
            return CompiledBatch(env, core, size)
        return PythonBatch([env, *map(self.make, range(1, min(size, most_in_python or size)))])

    def _twin(self) -> gymnasium.Env[Any, Any] | None:
        """Our compiled version of one of Gymnasium's envs, if it takes the same settings."""
        if not isinstance(self.env, str) or self.env not in _COMPILED_TWINS:
            return None
        module, name = _COMPILED_TWINS[self.env]
        twin = getattr(importlib.import_module(f"rollyard.environment.classic.{module}"), name)
        takes_config = self.config.keys() <= inspect.signature(twin).parameters.keys()
        return twin(**self.config) if takes_config else None


def missing_dependency(error: Exception) -> InputError:
    for word, packages in _INSTALL.items():
        if word in str(error).lower():
            return InputError(f"env: this needs packages that are missing: pip install {packages}")
    return InputError(f"env: {error}")


def _bare(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """`env` without the outer wrappers whose work a batch does itself."""
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        env = env.env  # type: ignore[attr-defined]
    return env
