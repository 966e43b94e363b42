"""How to make an env: one plain copy, or a batch that is compiled where it can be."""

import importlib
import inspect
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rollyard.environment.batch import EnvBatch, PythonBatch, user_traceback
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
_CONFIG_NAMES = ("config", "env_config", "cfg", "conf", "env_context", "context", "ctx", "_")


@dataclass(frozen=True)
class EnvSource:
    env: str | Factory
    config: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None

    @classmethod
    def of(cls, experiment: Experiment) -> "EnvSource":
        return cls(experiment.env, experiment.env_config, experiment.max_episode_steps)

    def make(self, **extra: Any) -> gymnasium.Env[Any, Any]:
        """The env as its author wrote it, with `extra` added to its settings."""
        config = self.config | extra
        try:
            factory = find_factory(self.env) if isinstance(self.env, str) else self.env
            if factory is None:
                options = {"disable_env_checker": True} | config
                if self.max_episode_steps:
                    options["max_episode_steps"] = self.max_episode_steps
                return gymnasium.make(str(self.env), **options)
            env = _construct(factory, config)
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
        return PythonBatch([self.make() for _ in range(size)])

    def fastest_batch(self, size: int) -> EnvBatch:
        # Imported here so that loading a policy or checking a file does not import numba.
        from rollyard.environment.compiled import CompiledEnv
        from rollyard.environment.compiled_batch import CompiledBatch

        env = self.make()
        core = self._twin() or _bare(env)
        # A subclass with a Python `step` or `reset` of its own must have it called.
        if (type(core).step, type(core).reset) == (CompiledEnv.step, CompiledEnv.reset):
            assert isinstance(core, CompiledEnv)
            return CompiledBatch(env, core, size)
        return PythonBatch([env, *(self.make() for _ in range(size - 1))])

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


def _construct(factory: Factory, config: dict[str, Any]) -> Any:
    """Call `factory` with keywords, or with one dict if it is written in RLlib's style."""
    parameters = list(inspect.signature(factory).parameters.values())
    names = [parameter.name for parameter in parameters]
    if parameters and names[0] not in config and _takes_whole_config(parameters[0]):
        return factory(dict(config), **{key: config[key] for key in names if key in config})
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for key in config.keys() - names:
            raise InputError(
                f"env_config.{key}: the env takes no such argument. "
                f"It takes: {', '.join(names) or 'none'}."
            )
    return factory(**config)


def _takes_whole_config(first: inspect.Parameter) -> bool:
    if first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    annotation = "any" if first.annotation is first.empty else str(first.annotation).lower()
    may_be_dict = any(word in annotation for word in ("any", "dict", "mapping", "envcontext"))
    return may_be_dict and first.name in _CONFIG_NAMES
