"""PPO as an RLlib Algorithm. RLlib places its env runners and learners, and the one loop runs."""

import json
import logging
import math
import secrets
import time
from pathlib import Path
from typing import Any

import pyarrow.fs
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_METRICS_LOGGER, DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys
from threadpoolctl import ThreadpoolController

from rollyard.algorithms.on_policy.building import METADATA_FILE, VERSION_KEY
from rollyard.algorithms.on_policy.learner_group import LearnerGroup
from rollyard.core.errors import RollyardError
from rollyard.core.scratch import Scratch
from rollyard.environment.report import RecentEpisodes
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.rllib.config import PPOConfig
from rollyard.sampling.sampler import Sampler
from rollyard.storage import migrations
from rollyard.training import env_runners, rendezvous
from rollyard.training.checkpoint import read_state
from rollyard.training.loop import Loop
from rollyard.training.pool import Pool
from rollyard.training.state import FORMAT_VERSION

SAMPLING_SECONDS = "sampling_seconds"
LEARNING_SECONDS = "learning_seconds"

logger = logging.getLogger(__name__)

_EPISODE_KEYS = {
    "train/return_mean": keys.EPISODE_RETURN_MEAN,
    "train/return_min": keys.EPISODE_RETURN_MIN,
    "train/return_max": keys.EPISODE_RETURN_MAX,
    "train/episode_length_mean": keys.EPISODE_LEN_MEAN,
}


class PPO(Algorithm):
    """PPO on arrays. Build it from a `PPOConfig`."""

    @classmethod
    def get_default_config(cls) -> PPOConfig:
        return PPOConfig()

    def setup(self, config: PPOConfig) -> None:
        if self.config._given_seed is None:
            # Here and not in the config, or all the trials made from one config would be alike.
            self.config: PPOConfig = self.config.copy(copy_frozen=False)
            self.config._random_seed = secrets.randbits(31)
            self.config.freeze()
        params = self.config._params
        if params.minibatch_size > params.batch_size:
            text = "minibatch_size %d is larger than the batch; using %d."
            logger.warning(text, params.minibatch_size, params.batch_size)
        super().setup(config)
        # The local runner's copy is kept current, even where that runner does no sampling.
        self._network = self.env_runner.module.network
        try:
            self._learner = self._placed_learner()
            self.loop = Loop(self._placed_sampler(), self._learner)
        except RollyardError:
            self.cleanup()
            raise
        self.loop.episodes = RecentEpisodes(window=self.config.metrics_num_episodes_for_smoothing)
        self._thread_pools = ThreadpoolController()  # now that the engines have loaded BLAS

    def training_step(self) -> None:
        """One round of the loop: sample a batch, and update."""
        loop, started, known = self.loop, time.perf_counter(), set(self.notices)
        first_step, first_episode = loop.env_steps, loop.episodes.count
        # Outside a Ray worker BLAS takes every core, which makes small products slower.
        threads = max(1, int(self.config.num_cpus_for_main_process))
        with self._thread_pools.limit(limits=threads, user_api="blas"):
            metrics = loop.train_until(first_step + 1).metrics
        self._network.load_snapshot(self._learner.weights(loop.env_steps))
        for subject in self.notices.keys() - known:
            logger.warning("%s", self.notices[subject])
        self._log_totals(loop.env_steps - first_step, loop.episodes.count - first_episode)
        log, sampling = self.metrics.log_value, loop.sampling_seconds
        for name, key in _EPISODE_KEYS.items():  # the keys are always there, as Tune requires
            log((keys.ENV_RUNNER_RESULTS, key), metrics.get(name, math.nan), reduce="item")
        for name, value in self._learner.diagnostics.items():
            log((keys.LEARNER_RESULTS, DEFAULT_MODULE_ID, name), value, reduce="item")
        log((keys.TIMERS, SAMPLING_SECONDS), sampling, reduce="sum")
        log((keys.TIMERS, LEARNING_SECONDS), time.perf_counter() - started - sampling, reduce="sum")

    def to_policy(self) -> SingleAgentPolicy:
        """A frozen copy of the current policy, to act with or to save for `load_policy`."""
        policy = self.loop.export_policy()
        assert isinstance(policy, SingleAgentPolicy)
        return policy

    @property
    def notices(self) -> dict[str, str]:
        """What was odd about the envs so far, by subject. Each is also logged once."""
        return self.loop.env_report.notices

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(*args, **kwargs)
        return state | {"loop": self.loop.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "loop" not in state:
            return
        loop, steps, episodes = self.loop, self.loop.env_steps, self.loop.episodes.count
        loop.set_state(state["loop"])
        self._network.load_snapshot(self._learner.weights(loop.env_steps))
        if COMPONENT_METRICS_LOGGER not in state:  # a trial saved it
            self._log_totals(loop.env_steps - steps, loop.episodes.count - episodes)

    def get_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = super().get_metadata()
        return metadata | {VERSION_KEY: FORMAT_VERSION}

    def restore_from_path(
        self,
        path: Any,
        *args: Any,
        component: str | None = None,
        filesystem: Any = None,
        **kwargs: Any,
    ) -> None:
        """The loop's state holds that of every component, so a whole restore reads only that."""
        if component is not None:
            super().restore_from_path(
                path, *args, component=component, filesystem=filesystem, **kwargs
            )
            return
        with Scratch() as folder:
            pyarrow.fs.copy_files(str(path), str(folder), source_filesystem=filesystem)
            _check_versions(folder, path)
            self.set_state(migrations.earlier_ppo_state(folder) or read_state(folder))

    def _placed_sampler(self) -> Sampler:
        if not self.config.num_env_runners:
            sampler: Sampler = self.env_runner.worker.sampler
            return sampler
        actors = self.env_runner_group.foreach_env_runner(_own_actor, local_env_runner=False)
        return env_runners.RemoteSampler(Pool(actors, env_runners.IF_LOST), self.config._runners)

    def _placed_learner(self) -> Any:
        group = self.learner_group
        if not group.is_remote:
            (reply,) = group.foreach_learner(lambda learner: learner.replica.learner)
            return reply.get()
        actors = [reply.get() for reply in group.foreach_learner(_own_actor)]
        return LearnerGroup(Pool(actors, rendezvous.IF_LOST), self._network, self.config._algorithm)

    def _log_totals(self, env_steps: int, episodes: int) -> None:
        log, runners = self.metrics.log_value, keys.ENV_RUNNER_RESULTS
        log((runners, keys.NUM_EPISODES_LIFETIME), episodes, reduce="lifetime_sum")
        log((runners, keys.NUM_ENV_STEPS_SAMPLED_LIFETIME), env_steps, reduce="lifetime_sum")


def _own_actor(_: Any) -> Any:
    return ray.get_runtime_context().current_actor


def _check_versions(folder: Path, name: object) -> None:
    saved = json.loads((folder / METADATA_FILE).read_bytes())
    migrations.require_known_version(saved.get(VERSION_KEY, 1), FORMAT_VERSION, name)
    if saved.get("ray_version", ray.__version__) != ray.__version__:
        logger.warning(
            "%s was saved with Ray %s, and this is Ray %s. If it fails to restore, install that "
            "version; the exported policy loads with any.",
            name,
            saved["ray_version"],
            ray.__version__,
        )


migrations.expose_moved_names_to_rllib()
