"""The RLlib Algorithm: sample, update, repeat."""

import json
import logging
import math
import secrets
import time
from collections import deque
from pathlib import Path
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys
from threadpoolctl import ThreadpoolController

from rollyard.environment.report import EnvReport
from rollyard.errors import InputError
from rollyard.policy.from_ppo import export_actor
from rollyard.policy.policy import Policy
from rollyard.ppo.networks.base import Network
from rollyard.ppo.rollout import Rollout
from rollyard.rllib.config import PPOConfig, coefficients_of
from rollyard.rllib.remote_runners import RemoteRunners, unless_error

CHECKPOINT_FORMAT = 1
SAMPLING_SECONDS = "sampling_seconds"
LEARNING_SECONDS = "learning_seconds"

logger = logging.getLogger(__name__)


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
        self._found = EnvReport()
        window = self.config.metrics_num_episodes_for_smoothing
        self._returns: deque[float] = deque(maxlen=window)
        self._lengths: deque[int] = deque(maxlen=window)
        if params.minibatch_size > params.batch_size:
            logger.warning(
                "minibatch_size %d is larger than the batch; using %d.",
                params.minibatch_size,
                params.batch_size,
            )
        super().setup(config)
        self._remote_runners = RemoteRunners(self)
        self._thread_pools = ThreadpoolController()  # now that the engines have loaded BLAS

    def training_step(self) -> None:
        # Outside a Ray worker BLAS takes every core, which makes small products slower.
        threads = max(1, int(self.config.num_cpus_for_main_process))
        with self._thread_pools.limit(limits=threads, user_api="blas"):
            self._sample_and_learn()

    def _sample_and_learn(self) -> None:
        # RLlib's own minimum per iteration would run past the budget, and log at every update.
        first = self._env_steps
        goal = min(first + self.config._steps_per_iteration, self.config.total_steps or math.inf)
        episodes, sampling, started = 0, 0.0, time.perf_counter()
        while self._env_steps < max(goal, first + 1):
            before = time.perf_counter()
            rollout = self._sample()
            sampling += time.perf_counter() - before
            if rollout.env_steps == 0:  # a vector env spent it all on resets
                continue
            report = self._learn(rollout)
            returns, lengths = rollout.finished_episodes()
            self._returns.extend(returns.tolist())
            self._lengths.extend(lengths.tolist())
            episodes += len(returns)
        self._log(self._env_steps - first, episodes, report)
        learning = time.perf_counter() - started - sampling
        self.metrics.log_value((keys.TIMERS, SAMPLING_SECONDS), sampling, reduce="sum")
        self.metrics.log_value((keys.TIMERS, LEARNING_SECONDS), learning, reduce="sum")

    def to_policy(self) -> Policy:
        """A frozen copy of the current policy, to act with or to save for `load_policy`."""
        return export_actor(self._network, self._env_steps, self._found.masked)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(*args, **kwargs)
        progress = self._env_steps, list(self._returns), list(self._lengths)
        state |= {"progress": progress, "masked": self._found.masked}
        return state | {"remote_collectors": self._remote_runners.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "progress" in state:
            self._env_steps, returns, lengths = state["progress"]
            self._found.masked = state["masked"]
            self._remote_runners.set_state(state["remote_collectors"])
            self._returns = deque(returns, self._returns.maxlen)
            self._lengths = deque(lengths, self._lengths.maxlen)

    def get_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = super().get_metadata()
        return metadata | {"rollyard_format_version": CHECKPOINT_FORMAT}

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        file = Path(path) / self.METADATA_FILE_NAME
        saved = json.loads(file.read_bytes()) if file.is_file() else {}
        if saved.get("rollyard_format_version", 0) > CHECKPOINT_FORMAT:
            raise InputError(f"{path} was saved by a newer Rollyard. Upgrade it to restore this.")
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

    def _sample(self) -> Rollout:
        steps, env_steps = self._params.rollout_steps, self._env_steps
        if (left := (self.config.total_steps or 0) - env_steps) > 0:
            steps = min(steps, math.ceil(left / self._params.num_envs))
        snapshot = self._network.snapshot()
        if self.config.num_env_runners == 0:
            replies = [self.env_runner.collect(snapshot, steps, env_steps)]
        else:
            replies = self._remote_runners.collect(snapshot, steps, env_steps)
        for _, report in replies:
            for subject in report.notices.keys() - self._found.notices.keys():
                logger.warning("%s", report.notices[subject])
            self._found.absorb(report)
        return Rollout.side_by_side([rollout for rollout, _ in replies])

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        replies = self.learner_group.update(
            batches=rollout.split(max(1, self.config.num_learners)),
            coefficients=coefficients_of(self.config, self._params, self._env_steps),
            env_steps=self._env_steps,
        )
        report: dict[str, float]
        report, snapshot = unless_error(next(filter(None, replies)))
        self._network.load_snapshot(snapshot)
        self._env_steps += rollout.env_steps
        return report

    def _log(self, env_steps: int, episodes: int, report: dict[str, float]) -> None:
        count = len(self._returns) or math.nan  # the keys are always there, as Tune requires
        log, runners = self.metrics.log_value, keys.ENV_RUNNER_RESULTS
        for name, value in (
            (keys.EPISODE_RETURN_MEAN, sum(self._returns) / count),
            (keys.EPISODE_RETURN_MIN, min(self._returns, default=math.nan)),
            (keys.EPISODE_RETURN_MAX, max(self._returns, default=math.nan)),
            (keys.EPISODE_LEN_MEAN, sum(self._lengths) / count),
        ):
            log((runners, name), value, reduce="item")
        log((runners, keys.NUM_EPISODES_LIFETIME), episodes, reduce="lifetime_sum")
        log((runners, keys.NUM_ENV_STEPS_SAMPLED_LIFETIME), env_steps, reduce="lifetime_sum")
        for name, value in report.items():
            log((keys.LEARNER_RESULTS, DEFAULT_MODULE_ID, name), value, reduce="item")
