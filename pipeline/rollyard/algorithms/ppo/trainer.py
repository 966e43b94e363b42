"""PPO as an RLlib Algorithm (sample, update, repeat), and the trainer that a trial drives."""

import json
import logging
import math
import secrets
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys
from threadpoolctl import ThreadpoolController
from torch.distributed import DistError

from rollyard.algorithms.ppo.fine_tuning import starting_tensors
from rollyard.algorithms.ppo.rllib.config import PPOConfig, coefficients_of, config_for
from rollyard.algorithms.ppo.rllib.remote_runners import RemoteRunners, unless_error
from rollyard.algorithms.ppo.rollout import Rollout
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, ProcessLostError
from rollyard.core.interfaces import Policy, Trainer
from rollyard.core.records import Progress
from rollyard.environment.report import EnvReport
from rollyard.nn.network import Network
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.torch_network import export_actor

CHECKPOINT_FORMAT = 1
SAMPLING_SECONDS = "sampling_seconds"
LEARNING_SECONDS = "learning_seconds"

logger = logging.getLogger(__name__)

# MLflow shows the groups in alphabetical order, and these names put the returns first.
_FROM_ENV_RUNNERS = {
    "train/return_mean": keys.EPISODE_RETURN_MEAN,
    "train/return_min": keys.EPISODE_RETURN_MIN,
    "train/return_max": keys.EPISODE_RETURN_MAX,
    "train/episode_length_mean": keys.EPISODE_LEN_MEAN,
    "train/episodes": keys.NUM_EPISODES_LIFETIME,
}
_FROM_LEARNER = {
    "update/policy_loss": "policy_loss",
    "update/entropy": "entropy",
    "update/approx_kl": "approx_kl",
    "update/clip_fraction": "clip_fraction",
    "update/action_std": "action_std",
    "value/loss": "value_loss",
    "value/explained_variance": "explained_variance",
    "value/reward_scale": "reward_scale",
    "update/grad_norm": "grad_norm",
    "update/epochs": "epochs",
    "update/lr": "lr",
    "update/clip": "clip",
    "update/entropy_coef": "entropy_coef",
}


class PPOTrainer(Trainer):
    """PPO, A2C or REINFORCE, as a trial drives it."""

    def __init__(self, experiment: Experiment, tune_storage: Any) -> None:
        self._experiment = experiment
        try:
            self.algorithm = PPO(config_for(experiment), storage=tune_storage)
        except DistError as error:
            raise ProcessLostError(f"The learners could not connect: {error}") from error

    def train_until(self, step: int) -> Progress:
        self.algorithm._goal = step
        metrics = _metrics_in(self.algorithm.train())
        return self.algorithm._found.progress(self.algorithm._env_steps, metrics)

    def export_policy(self) -> Policy:
        return self.algorithm.to_policy()

    def start_from(self, policy: Policy) -> None:
        assert isinstance(policy, SingleAgentPolicy)
        tensors = starting_tensors(policy, self._experiment.policy)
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
        episodes, sampling, started = 0, 0.0, time.perf_counter()
        while self._env_steps < max(self._goal, first + 1):
            before = time.perf_counter()
            rollout = self._sample()
            sampling += time.perf_counter() - before
            if rollout.env_steps == 0:  # a vector env spent the whole rollout on resets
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

    def to_policy(self) -> SingleAgentPolicy:
        """A frozen copy of the current policy, to act with or to save for `load_policy`."""
        return export_actor(
            self._network, self._env_steps, self._found.masked, self.config._algorithm
        )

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
        """Each learner calls `Updater.update` of update.py on its part of the rollout."""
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


def _metrics_in(result: dict[str, Any]) -> dict[str, float]:
    """A metric that has no value yet, such as a return before any episode ends, is left out."""
    runners, timers = result[keys.ENV_RUNNER_RESULTS], result[keys.TIMERS]
    learner = result[keys.LEARNER_RESULTS][DEFAULT_MODULE_ID]
    metrics = {name: runners.get(key) for name, key in _FROM_ENV_RUNNERS.items()}
    metrics |= {name: learner.get(key) for name, key in _FROM_LEARNER.items()}
    sampling, learning = timers[SAMPLING_SECONDS], timers[LEARNING_SECONDS]
    metrics["speed/sampling_share"] = sampling / (sampling + learning)
    return {k: float(v) for k, v in metrics.items() if v is not None and math.isfinite(v)}
