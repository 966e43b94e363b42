"""The RLlib EnvRunner around `Collector`."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
import torch
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.checkpoints import Checkpointable
from threadpoolctl import threadpool_limits

from rollyard.core.errors import RollyardError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.report import EnvReport, Episode
from rollyard.environment.source import EnvSource
from rollyard.nn.network import Snapshot
from rollyard.policy.torch_network import export_actor
from rollyard.sampling.collector import Collector
from rollyard.sampling.rollout import Infos, Rollout
from rollyard.seeds import Episodes, episode_seeds, seed_global_generators
from rollyard.tasks.single_agent.episodes import acting, play
from rollyard.tasks.single_agent.scoring_envs import MAX_PARALLEL_ENVS


@dataclass(frozen=True)
class PlayedEpisode:
    """All that RLlib's evaluation loop asks of an episode."""

    length: int

    def env_steps(self) -> int:
        return self.length

    def agent_steps(self) -> int:
        return self.length


@dataclass(frozen=True)
class Sampled:
    """One env runner's answer."""

    rollout: Any  # a `Rollout`, or a reference to one
    first_env: int
    envs: int
    env_steps: int
    episodes: list[Episode]
    ending_times: list[int]  # the step of the rollout at which each of them ended
    report: EnvReport
    infos: Infos | None = None

    @classmethod
    def of(cls, rollout: Rollout, first_env: int, report: EnvReport) -> "Sampled":
        times = (rollout.terminated | rollout.truncated).nonzero()[0].tolist()
        envs, episodes = rollout.real.shape[1], rollout.finished_episodes()
        return cls(rollout, first_env, envs, rollout.env_steps, episodes, times, report)

    def in_object_store(self) -> "Sampled":
        return replace(self, rollout=ray.put(self.rollout))


def episodes_in_order(replies: Sequence[Sampled]) -> list[Episode]:
    """In the order that one runner with all the envs would have given."""
    timed = [each for one in replies for each in zip(one.ending_times, one.episodes, strict=True)]
    return [episode for _, episode in sorted(timed, key=lambda each: each[0])]


class CollectingRunner(EnvRunner, Checkpointable):
    """Its config has `_params`, `_run_seed`, `_given_seed` and `overlap_sampling`."""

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
        self.collector: Collector | None = None
        self.state_before_rollout: dict[str, Any] = {"envs": None}
        self._evaluation_envs: EnvBatch | None = None
        self._episodes_played = 0

        share = self._share_of_envs()
        if self.worker_index:  # it inherits the limits of the trial, which may have reserved more
            threads = max(1, int(config.num_cpus_per_env_runner))
            torch.set_num_threads(threads)
            threadpool_limits(threads)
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
            self.collector = self._collector(envs, share.start)

    def collect(self, snapshot: Snapshot, steps: int, env_steps: int) -> Sampled:
        """A training rollout of `steps` steps, in a run that has taken `env_steps` so far."""
        if self.failure is not None:
            raise self.failure
        assert self.collector is not None
        self.module.network.load_snapshot(snapshot)
        if self.config.overlap_sampling:  # a checkpoint may be saved before this one is used
            self.state_before_rollout = self.collector.get_state()
        rollout = self.collector.collect(steps, self._params, env_steps)
        sampled = Sampled.of(rollout, self.collector.first_env, self.collector.envs.take_report())
        return replace(sampled, infos=self.collector.infos)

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
        state = {}
        if self._check_component(COMPONENT_RL_MODULE, components, not_components):
            state[COMPONENT_RL_MODULE] = self.module.get_state()
        if self.collector is not None and components != COMPONENT_RL_MODULE:
            state["collector"] = self.collector.get_state()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        if self.failure is None and (weights := state.get(COMPONENT_RL_MODULE)) is not None:
            weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
            self.module.set_state(weights.get(DEFAULT_MODULE_ID, weights))
        if "collector" in state and self.collector is not None:
            self.collector.set_state(state["collector"])

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"config": self.config}

    def assert_healthy(self) -> None:
        assert self.failure is not None or self.module is not None

    def stop(self) -> None:
        for envs in (self.collector and self.collector.envs, self._evaluation_envs):
            if envs:
                envs.close()
        self.collector = self._evaluation_envs = None

    def _share_of_envs(self) -> range:
        """This runner's envs among all that train; none if it only evaluates or coordinates."""
        runners, total = self.config.num_env_runners, self._params.num_envs
        if self.config.in_evaluation or (runners > 0 and self.worker_index == 0):
            return range(0)
        if runners == 0:
            return range(total)
        return range(
            (self.worker_index - 1) * total // runners, self.worker_index * total // runners
        )

    @abc.abstractmethod
    def _env_source(self, env_creator: Callable[[EnvContext], Any] | None) -> EnvSource: ...

    @abc.abstractmethod
    def _collector(self, envs: EnvBatch, first_env: int) -> Collector:
        """It acts with `module.network`, on the CPU whatever the learner's device."""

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
