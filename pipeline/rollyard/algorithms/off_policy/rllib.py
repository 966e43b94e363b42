"""The off-policy loop as an RLlib Algorithm, whose env runners are in other processes.

The replay buffer and the one learner stay in the trial's process.
"""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import ObjectLostError
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_context import EnvContext
from ray.rllib.utils import metrics as keys

from rollyard.algorithms.off_policy.trainer import ReplayTrainer, new_collector, new_network
from rollyard.config.schema import Experiment
from rollyard.core.records import Progress
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.source import EnvSource
from rollyard.sampling.collector import Collector
from rollyard.sampling.env_runner import CollectingRunner, episodes_in_order
from rollyard.sampling.remote_runners import RemoteRunners, Request


class RLlibTrainer(ReplayTrainer):
    def __init__(self, experiment: Experiment, device: torch.device, tune_storage: Any) -> None:
        self.algorithm = OffPolicy(OffPolicyConfig().of(experiment), storage=tune_storage)
        try:
            module = self.algorithm.env_runner.module
            super().__init__(experiment, (module.observation_space, module.action_space), device)
        except BaseException:
            self.algorithm.stop()
            raise
        self._closing.callback(self.algorithm.stop)
        self.algorithm.trainer = self

    def train_until(self, step: int) -> Progress:
        self.algorithm.goal = max(step, self.env_steps + 1)
        self.algorithm.train()
        return self.progress(self.algorithm.sampling_share)

    def save(self, folder: Path) -> None:
        self._save(folder, self.algorithm.runners.get_state())

    def load(self, folder: Path) -> None:
        self.algorithm.runners.set_state(self._load(folder))


class OffPolicy(Algorithm):
    trainer: ReplayTrainer
    goal, sampling_share = 0, 0.0

    def setup(self, config: "OffPolicyConfig") -> None:
        super().setup(config)
        self.runners = RemoteRunners(self)

    def training_step(self) -> None:
        trainer, sampling, started = self.trainer, 0.0, time.perf_counter()
        first_step = trainer.env_steps
        while trainer.env_steps < self.goal:
            before, weights = time.perf_counter(), trainer.updater.network.snapshot()
            self.runners.start(Request(weights, trainer.next_rollout_length(), trainer.env_steps))
            replies = self.runners.finish()
            for reply in replies:
                trainer.found.absorb(reply.report)
            try:
                rollouts = ray.get([reply.rollout for reply in replies])
            except ObjectLostError:  # the runner has died since it answered
                trainer.updater.buffer.note_gap()
                continue
            sampling += time.perf_counter() - before
            # Ray's arrays are read-only, which to a kernel is another type.
            writable = zip(replies, copy.deepcopy(rollouts), strict=True)
            by_first_env = {reply.first_env: (rollout, reply.infos) for reply, rollout in writable}
            trainer.learn(by_first_env, episodes_in_order(replies))
        self.sampling_share = sampling / (time.perf_counter() - started)
        sampled = keys.ENV_RUNNER_RESULTS, keys.NUM_ENV_STEPS_SAMPLED_LIFETIME
        self.metrics.log_value(sampled, trainer.env_steps - first_step, reduce="lifetime_sum")


class OffPolicyConfig(AlgorithmConfig):
    overlap_sampling = False

    def __init__(self) -> None:
        """RLlib makes a config without arguments whenever it copies one."""
        super().__init__(algo_class=OffPolicy)

    def of(self, experiment: Experiment) -> "OffPolicyConfig":
        self._experiment, self._params = experiment, experiment.params
        self._run_seed = self._given_seed = experiment.seed
        self.environment(experiment.env)
        self.env_runners(
            env_runner_cls=_Runner,
            num_env_runners=experiment.resources.env_runners,
            # Weights travel with each request for a rollout, and there are no connectors to merge.
            merge_env_runner_states=False,
            broadcast_env_runner_states=False,
        )
        self.fault_tolerance(
            max_num_env_runner_restarts=experiment.resources.restarts,
            delay_between_env_runner_restarts_s=0.0,
            # Each iteration waits this long for a runner that is being replaced.
            env_runner_health_probe_timeout_s=2,
        )
        self.rl_module(model_config={"experiment": experiment}).debugging(log_sys_usage=False)
        return self

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=_Module)

    def get_default_learner_class(self) -> type:
        return _IdleLearner


class _Module(TorchRLModule):
    def setup(self) -> None:
        spaces = self.observation_space, self.action_space
        self.network = new_network(self.model_config["experiment"], spaces)


class _Runner(CollectingRunner):
    def _env_source(self, env_creator: Callable[[EnvContext], Any] | None) -> EnvSource:
        return EnvSource.for_training(self.config._experiment).with_final_masks()

    def _collector(self, envs: EnvBatch, first_env: int) -> Collector:
        return new_collector(self.config._experiment, envs, self.module.network, first_env)


class _IdleLearner(TorchLearner):
    """Every Algorithm builds a Learner. Here the trainer's `Updater` does that work."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """The updater has the optimisers."""

    def compute_loss_for_module(self, **kwargs: Any) -> None:
        raise TypeError("The off-policy losses are in losses.py.")
