"""PPO as an RLlib Algorithm, whose env runners and learners may be in other processes."""

import logging
import math
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_METRICS_LOGGER, DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys
from threadpoolctl import ThreadpoolController
from torch.distributed import DistError

from rollyard.algorithms.ppo.checkpoint import (
    FORMAT_VERSION,
    progress_in,
    progress_state,
    read_metadata,
)
from rollyard.algorithms.ppo.rllib.config import PPOConfig, coefficients_of, config_for
from rollyard.algorithms.ppo.rllib.learner import LearnerCalls
from rollyard.algorithms.ppo.rllib.shares import share_out
from rollyard.algorithms.ppo.trainer import metrics_of, tensors_to_start_from
from rollyard.config.schema import Experiment
from rollyard.core.errors import ProcessLostError
from rollyard.core.interfaces import Policy, Trainer
from rollyard.core.records import Progress
from rollyard.environment.report import EnvReport, RecentEpisodes
from rollyard.nn.network import Network
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.torch_network import export_actor
from rollyard.sampling.collector import rollout_length
from rollyard.sampling.env_runner import Sampled, episodes_in_order
from rollyard.sampling.remote_runners import RemoteRunners, Request

SAMPLING_SECONDS = "sampling_seconds"
LEARNING_SECONDS = "learning_seconds"

logger = logging.getLogger(__name__)

_EPISODE_KEYS = {
    "train/return_mean": keys.EPISODE_RETURN_MEAN,
    "train/return_min": keys.EPISODE_RETURN_MIN,
    "train/return_max": keys.EPISODE_RETURN_MAX,
    "train/episode_length_mean": keys.EPISODE_LEN_MEAN,
}


class RLlibTrainer(Trainer):
    """`PPOTrainer`, for an experiment with env runners or learners."""

    def __init__(self, experiment: Experiment, tune_storage: Any) -> None:
        self._experiment = experiment
        try:
            self.algorithm = PPO(config_for(experiment), storage=tune_storage)
        except DistError as error:
            raise ProcessLostError(f"The learners could not connect: {error}") from error

    def train_until(self, step: int) -> Progress:
        algorithm = self.algorithm
        algorithm._goal = step
        result = algorithm.train()
        sampling, learning = (result[keys.TIMERS][k] for k in (SAMPLING_SECONDS, LEARNING_SECONDS))
        report = result[keys.LEARNER_RESULTS][DEFAULT_MODULE_ID]
        metrics = metrics_of(algorithm._episodes, report, sampling / (sampling + learning))
        return algorithm._found.progress(algorithm._env_steps, metrics)

    def export_policy(self) -> Policy:
        return self.algorithm.to_policy()

    def start_from(self, policy: Policy) -> None:
        assert isinstance(policy, SingleAgentPolicy)
        tensors = tensors_to_start_from(policy, self._experiment.policy)
        snapshots = self._on_each_learner(lambda learner: learner.updater.start_from(tensors))
        self.algorithm._network.load_snapshot(snapshots[0])
        self.algorithm._found.masked = policy.masked

    def facts(self) -> dict[str, str]:
        """Where learners differ in a fact, such as their node, every distinct value is listed."""
        each = self._on_each_learner(lambda learner: learner.facts())
        facts = {name: ", ".join(dict.fromkeys(one[name] for one in each)) for name in each[0]}
        collector = self.algorithm.env_runner.collector  # none where remote runners sample
        if collector is not None and collector.envs.processes > 1:
            facts["env_processes"] = str(collector.envs.processes)
        return facts

    def save(self, folder: Path) -> None:
        self.algorithm.save_checkpoint(str(folder))

    def load(self, folder: Path) -> None:
        self.algorithm.load_checkpoint(str(folder))

    def close(self) -> None:
        self.algorithm.stop()

    def _on_each_learner(self, function: Callable[[Any], Any]) -> list[Any]:
        return [reply.get() for reply in self.algorithm.learner_group.foreach_learner(function)]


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
        self._params = params = self.config._params
        self._env_steps = 0
        self._goal = 0  # an iteration makes one update, and more until it has reached this step
        self._found = EnvReport()
        self._episodes = RecentEpisodes(window=self.config.metrics_num_episodes_for_smoothing)
        if params.minibatch_size > params.batch_size:
            logger.warning(
                "minibatch_size %d is larger than the batch; using %d.",
                params.minibatch_size,
                params.batch_size,
            )
        super().setup(config)
        self._remote_runners = RemoteRunners(self)
        self._learners = LearnerCalls(self.learner_group)
        self._thread_pools = ThreadpoolController()  # now that the engines have loaded BLAS

    def training_step(self) -> None:
        # Outside a Ray worker BLAS takes every core, which makes small products slower.
        threads = max(1, int(self.config.num_cpus_for_main_process))
        with self._thread_pools.limit(limits=threads, user_api="blas"):
            self._sample_and_learn()

    def _sample_and_learn(self) -> None:
        # RLlib's own minimum per iteration would run past the budget, and log at every update.
        first_step, first_episode = self._env_steps, self._episodes.count
        sampling, started = 0.0, time.perf_counter()
        while self._env_steps < max(self._goal, first_step + 1):
            before = time.perf_counter()
            replies = self._sample()
            sampling += time.perf_counter() - before
            # A vector env may spend a whole rollout on resets.
            if any(reply.env_steps for reply in replies):
                report = self._learn(replies)
        self._log_totals(self._env_steps - first_step, self._episodes.count - first_episode)
        self._log_latest(report)
        learning = time.perf_counter() - started - sampling
        self.metrics.log_value((keys.TIMERS, SAMPLING_SECONDS), sampling, reduce="sum")
        self.metrics.log_value((keys.TIMERS, LEARNING_SECONDS), learning, reduce="sum")

    def to_policy(self) -> SingleAgentPolicy:
        """A frozen copy of the current policy, to act with or to save for `load_policy`."""
        return export_actor(
            self._network, self._env_steps, self._found.masked, self.config._algorithm
        )

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(*args, **kwargs)
        state |= progress_state(self._env_steps, self._episodes, self._found.masked)
        return state | self._remote_runners.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "progress" not in state:
            return
        env_steps, episodes, self._found.masked = progress_in(state)
        if COMPONENT_METRICS_LOGGER not in state:  # a `PPOTrainer` saved it
            self._log_totals(env_steps - self._env_steps, episodes.count - self._episodes.count)
        window = self.config.metrics_num_episodes_for_smoothing
        self._env_steps = env_steps
        self._episodes = RecentEpisodes(episodes.count, episodes.latest, window)
        self._remote_runners.set_state(state)

    def get_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = super().get_metadata()
        return metadata | {"rollyard_format_version": FORMAT_VERSION}

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        saved = read_metadata(Path(path))
        if saved.get("ray_version", ray.__version__) != ray.__version__:
            logger.warning(
                "%s was saved with Ray %s, and this is Ray %s. If it fails to restore, install "
                "that version; the exported policy loads with any.",
                path,
                saved["ray_version"],
                ray.__version__,
            )
        super().restore_from_path(path, *args, **kwargs)

    @property
    def notices(self) -> dict[str, str]:
        """What was odd about the envs so far, by subject. Each is also logged once."""
        return self._found.notices

    @property
    def _network(self) -> Network:
        """The local runner's copy, which is kept current even where it does no sampling."""
        network: Network = self.env_runner.module.network
        return network

    def _sample(self) -> list[Sampled]:
        runners, config = self._remote_runners, self.config
        if config.num_env_runners == 0:
            reply = self.env_runner.collect(*self._request_at(self._env_steps))
            replies = [reply.in_object_store() if config.num_learners else reply]
        else:
            if runners.pending is None:
                runners.start(self._request_at(self._env_steps))
            replies = runners.finish()
        for reply in replies:
            for subject in reply.report.notices.keys() - self._found.notices.keys():
                logger.warning("%s", reply.report.notices[subject])
            self._found.absorb(reply.report)
        return replies

    def _request_at(self, env_steps: int) -> Request:
        steps = rollout_length(self._params, env_steps, self.config.total_steps)
        return Request(self._network.snapshot(), steps, env_steps)

    def _learn(self, replies: list[Sampled]) -> dict[str, float]:
        """Each learner calls `Updater.update` of update.py on its share of the batch."""
        config, env_steps = self.config, self._env_steps + sum(each.env_steps for each in replies)
        self._learners.start(
            share_out(replies, max(1, config.num_learners)),
            coefficients_of(config, self._params, self._env_steps),
            self._env_steps,
        )
        if config.overlap_sampling and env_steps < (config.total_steps or math.inf):
            # Always with the weights from before this update, so that it repeats.
            self._remote_runners.start(self._request_at(env_steps))
            if config.num_learners:  # this process is free while they learn
                self._remote_runners.receive()
        if (answer := self._learners.finish()) is None:
            return {}  # the loss of the runner is counted with the next batch
        report, snapshot = answer
        self._network.load_snapshot(snapshot)
        self._env_steps = env_steps
        self._episodes.extend(episodes_in_order(replies))
        return report

    def _log_totals(self, env_steps: int, episodes: int) -> None:
        log, runners = self.metrics.log_value, keys.ENV_RUNNER_RESULTS
        log((runners, keys.NUM_EPISODES_LIFETIME), episodes, reduce="lifetime_sum")
        log((runners, keys.NUM_ENV_STEPS_SAMPLED_LIFETIME), env_steps, reduce="lifetime_sum")

    def _log_latest(self, report: dict[str, float]) -> None:
        log, found = self.metrics.log_value, self._episodes.metrics()
        for name, key in _EPISODE_KEYS.items():  # the keys are always there, as Tune requires
            log((keys.ENV_RUNNER_RESULTS, key), found.get(name, math.nan), reduce="item")
        for name, value in report.items():
            log((keys.LEARNER_RESULTS, DEFAULT_MODULE_ID, name), value, reduce="item")
