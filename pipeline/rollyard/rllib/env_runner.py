"""The RLlib EnvRunner around the loop's sampler. It also plays RLlib's evaluation episodes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.checkpoints import Checkpointable
from ray.tune.registry import ENV_CREATOR, _global_registry

from rollyard.algorithms.on_policy.learner import OnPolicyLearner
from rollyard.core.errors import InputError, RollyardError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.loading.constructors import EnvConfig
from rollyard.environment.source import EnvSource
from rollyard.policy.exporting import export_actor
from rollyard.sampling.collector import Collector
from rollyard.sampling.sampler import EnvSampler, share_of
from rollyard.seeds import Episodes, episode_seeds, seed_global_generators
from rollyard.tasks.env.scoring_envs import MAX_PARALLEL_ENVS
from rollyard.tasks.env.single.episodes import acting, play
from rollyard.training import env_runners
from rollyard.training.pool import use_threads


@dataclass(frozen=True)
class PlayedEpisode:
    """All that RLlib's evaluation loop asks of an episode."""

    length: int

    def env_steps(self) -> int:
        return self.length

    def agent_steps(self) -> int:
        return self.length


class ArrayEnvRunner(EnvRunner, Checkpointable):
    def __init__(
        self,
        *,
        config: Any,
        env_creator: Callable[[EnvContext], Any] | None = None,
        spaces: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(config=config, **kwargs)
        self.worker_index: int = self.worker_index or 0
        self._seed = config._run_seed
        source = self._env_source(env_creator)
        self._source = replace(source, worker_index=self.worker_index, num_workers=self.num_workers)
        self._params = config._params
        self._worker: env_runners.EnvRunner | None = None
        self._evaluation_envs: EnvBatch | None = None
        self._episodes_played = 0

        share = self._share_of_envs()
        if self.worker_index:
            use_threads(max(1, int(config.num_cpus_per_env_runner)))
        if config._given_seed is not None:
            # RLlib's own seed + index would overlap with the runners of the next seed.
            seed_global_generators(self._seed, Episodes.TRAINING, self.worker_index)
        if isinstance(spaces, RollyardError):  # from the first remote runner
            raise spaces
        self.failure: RollyardError | None = None
        if share:
            try:
                envs = self._source.training_batch(len(share))
            except RollyardError as error:
                if not self.worker_index or _is_a_restart():
                    raise
                # Raised here, RLlib would only log it, and go on without this runner.
                self.failure = error
                return
            self._spaces = (envs.encoder.space, envs.decoder.space)
        elif spaces is not None:
            self._spaces = spaces[DEFAULT_MODULE_ID]
        else:
            with contextlib.closing(self._source.plain_batch(1)) as one:
                self._spaces = (one.encoder.space, one.decoder.space)
        self.module = config.get_rl_module_spec(spaces=self.get_spaces()).build()
        if share:
            actor = OnPolicyLearner.new_actor(self.module.network, envs.size, config._settings)
            collector = Collector(envs, actor, self._seed, share.start)
            sampler = EnvSampler(collector, self._params, config.total_steps, self.worker_index)
            self._worker = env_runners.EnvRunner(lambda: sampler, config._runners)

    @property
    def worker(self) -> env_runners.EnvRunner:
        """As a `Pool` expects of its actors."""
        if self.failure is not None:
            raise self.failure
        assert self._worker is not None
        return self._worker

    def sample(
        self, *, num_timesteps: int | None = None, num_episodes: int | None = None, **kwargs: Any
    ) -> list[PlayedEpisode]:
        """Whole episodes for RLlib's evaluation, in envs apart from the training ones."""
        if num_timesteps is None:
            return self._evaluate(1 if num_episodes is None else num_episodes)
        episodes: list[PlayedEpisode] = []
        while sum(episode.length for episode in episodes) < num_timesteps:
            episodes += self._evaluate(1)
        return episodes

    def get_metrics(self) -> Any:
        return self.metrics.reduce()

    def get_spaces(self) -> Any:
        if self.failure is not None:
            return self.failure
        names = (INPUT_ENV_SPACES, INPUT_ENV_SINGLE_SPACES, DEFAULT_MODULE_ID)
        return dict.fromkeys(names, self._spaces)

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        is_asked = self._check_component(COMPONENT_RL_MODULE, components, not_components)
        return {COMPONENT_RL_MODULE: self.module.get_state()} if is_asked else {}

    def set_state(self, state: dict[str, Any]) -> None:
        if self.failure is None and (weights := state.get(COMPONENT_RL_MODULE)) is not None:
            weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
            self.module.set_state(weights.get(DEFAULT_MODULE_ID, weights))

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"config": self.config}

    def assert_healthy(self) -> None:
        assert self.failure is not None or self.module is not None

    def stop(self) -> None:
        for resource in (self._worker, self._evaluation_envs):
            if resource is not None:
                resource.close()
        self._worker = self._evaluation_envs = None

    def _share_of_envs(self) -> range:
        """This runner's envs among all that train; none if it only evaluates or coordinates."""
        runners, total = self.config.num_env_runners, self._params.num_envs
        if self.config.in_evaluation or (runners > 0 and self.worker_index == 0):
            return range(0)
        return share_of(total, self.worker_index - 1, runners) if runners else range(total)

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

    def _evaluate(self, count: int) -> list[PlayedEpisode]:
        if count == 0:
            return []
        if self._evaluation_envs is None:
            self._evaluation_envs = self._source.plain_batch(
                min(count, self._params.num_envs, MAX_PARALLEL_ENVS)
            )
        indices = range(self._episodes_played, self._episodes_played + count)
        self._episodes_played += count
        seeds = episode_seeds(self._seed, Episodes.SELECTION, indices, self.worker_index)
        envs, policy = self._evaluation_envs, export_actor(self.module.network, 0, masked=False)
        sample = self.config.in_evaluation and self.config.explore
        rng = np.random.default_rng(seeds[0]) if sample else None
        played = play(envs, acting(policy, envs, rng), seeds)
        for value, length in zip(played.returns.tolist(), played.lengths.tolist(), strict=True):
            self.metrics.log_value(keys.EPISODE_RETURN_MEAN, value, reduce="mean")
            self.metrics.log_value(keys.EPISODE_RETURN_MIN, value, reduce="min")
            self.metrics.log_value(keys.EPISODE_RETURN_MAX, value, reduce="max")
            self.metrics.log_value(keys.EPISODE_LEN_MEAN, length, reduce="mean")
            self.metrics.log_value(keys.NUM_ENV_STEPS_SAMPLED, length, reduce="sum")
            self.metrics.log_value(keys.NUM_EPISODES, 1, reduce="sum")
        return [PlayedEpisode(length) for length in played.lengths.tolist()]


def _is_a_restart() -> bool:
    """After a restart, making the env may fail until the lost runner's copy has been released."""
    return bool(ray.get_runtime_context().was_current_actor_reconstructed)


def _is_registered_with_tune(name: str) -> bool:
    # Tune has no public way to ask; tests/contract covers this use.
    return bool(_global_registry.contains(ENV_CREATOR, name))


def _is_class_path(name: str) -> bool:
    """RLlib's own `package.module.Class`."""
    parts = name.split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts))
