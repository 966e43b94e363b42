"""PPO's env runner, which also takes an env in the ways that RLlib's config can name one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray.rllib.env.env_context import EnvContext
from ray.tune.registry import ENV_CREATOR, _global_registry

from rollyard.algorithms.ppo.trainer import actor_for
from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.loading.constructors import EnvConfig
from rollyard.environment.source import EnvSource
from rollyard.sampling.collector import Collector
from rollyard.sampling.env_runner import CollectingRunner


class ArrayEnvRunner(CollectingRunner):
    def _collector(self, envs: EnvBatch, first_env: int) -> Collector:
        actor = actor_for(self._params, self.module.network, envs.size)
        return Collector(envs, actor, self._seed, first_env)

    def _env_source(self, env_creator: Callable[[EnvContext], Any] | None) -> EnvSource:
        env, settings = self.config.env, dict(self.config.env_config)
        if env is None:
            raise InputError("No env is set. Call `config.environment(...)`.")
        if isinstance(env, str) and (_is_registered_with_tune(env) or _is_class_path(env)):

            def create(config: EnvConfig) -> Any:
                assert env_creator is not None
                place = config.worker_index, config.vector_index
                return env_creator(EnvContext(config, *place, num_workers=config.num_workers))

            env = create
        elif (spec := self.config._own_registration) and env in (
            spec.id,
            spec.id.rpartition("-v")[0],
        ):
            env = spec
        return replace(self.config._env_source or EnvSource(env), env=env, config=settings)


def _is_registered_with_tune(name: str) -> bool:
    # Tune has no public way to ask; tests/contract covers this use.
    return bool(_global_registry.contains(ENV_CREATOR, name))


def _is_class_path(name: str) -> bool:
    """RLlib's own `package.module.Class`."""
    parts = name.split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts))
