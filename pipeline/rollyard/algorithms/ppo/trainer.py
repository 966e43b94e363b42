"""PPO in one process: sample a rollout, learn from it, and repeat.

With env runners or learners in other processes, rllib/algorithm.py runs the same two steps.
"""

import math
import os
import time
from pathlib import Path

import numpy as np
import torch

from rollyard.algorithms.ppo.checkpoint import Checkpoint
from rollyard.algorithms.ppo.compiled.actor import CompiledActor
from rollyard.algorithms.ppo.engine import Coefficients
from rollyard.algorithms.ppo.params import GradientParams, PPOParams
from rollyard.algorithms.ppo.spec import SPECS
from rollyard.algorithms.ppo.torch_engine import TorchActor
from rollyard.algorithms.ppo.update import Updater
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment, PolicySettings
from rollyard.core.interfaces import Policy, Trainer
from rollyard.core.records import Progress
from rollyard.core.variables import SPARE_CORE_VARIABLE
from rollyard.environment.report import EnvReport, RecentEpisodes
from rollyard.environment.source import EnvSource
from rollyard.nn.actor_critic import AnyActorCritic
from rollyard.nn.building import build_network
from rollyard.nn.devices import ONE_LEARNER
from rollyard.nn.network import Network
from rollyard.nn.placement import choose_engine, should_act_on_gpu
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.starting import starting_tensors
from rollyard.policy.torch_network import export_actor
from rollyard.sampling.collector import Collector, rollout_length
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Episodes, seed_global_generators
from rollyard.tasks.single_agent.other_runs import policy_with_reward

# A clone of a deterministic expert has almost no action noise, so PPO could not explore from it.
_LEAST_CLONED_LOG_STD = -2.0
# A learned reward sees an action only after it has been clipped to its bounds. Without this cost, a
# policy drifts to where all its noise is clipped, and then explores no more.
_OVERSHOOT_COST = 0.2
# MLflow shows the groups in alphabetical order, and these names put the returns first.
_METRIC_NAMES = {
    "value_loss": "value/loss",
    "explained_variance": "value/explained_variance",
    "reward_scale": "value/reward_scale",
    "novelty": "train/novelty",
}


class PPOTrainer(Trainer):
    """PPO, A2C, REINFORCE or TRPO, as a trial drives it."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        assert isinstance(experiment.params, GradientParams)
        self._experiment, self._params = experiment, experiment.params.as_ppo()
        params, seed = self._params, experiment.seed
        self._env_steps, self._episodes, self._found = 0, RecentEpisodes(), EnvReport()
        run = experiment.reward_from
        self._reward = None if run is None else policy_with_reward(run)._reward
        seed_global_generators(seed, Episodes.TRAINING)
        self._envs = envs = EnvSource.for_training(experiment).training_batch(params.num_envs)
        try:
            self.network = self._new_network().move_to(device)
            engine = choose_engine(params.engine, self.network)
            self.updater = Updater(
                self.network,
                params,
                engine,
                seed,
                ONE_LEARNER,
                "ppo" if isinstance(experiment.params, PPOParams) else experiment.algorithm,
                has_second_core(experiment),
                experiment.params.conjugate_gradient,
            )
            self._on_cpu = self.network if device.type == "cpu" else self._new_network()
            is_large = should_act_on_gpu(experiment.policy, envs.encoder)
            self._acting = self.network if is_large else self._on_cpu
            self.actor = actor_for(params, self._acting, envs.size)
            self.collector = Collector(envs, self.actor, seed)
        except BaseException:
            envs.close()
            raise

    def train_until(self, step: int) -> Progress:
        params, budget = self._params, self._experiment.steps
        goal, sampling, started = max(step, self._env_steps + 1), 0.0, time.perf_counter()
        while self._env_steps < goal:
            before = time.perf_counter()
            if self._acting is self._on_cpu:
                self._refresh_cpu_copy()
            length = rollout_length(params, self._env_steps, budget)
            rollout = self.collector.collect(length, params, self._env_steps)
            sampling += time.perf_counter() - before
            if rollout.env_steps == 0:  # a vector env spent the whole rollout on resets
                continue
            coefficients = coefficients_at(params, self._env_steps / budget)
            on_gpu = None
            if isinstance(self.actor, TorchActor):
                on_gpu = self.actor.take_inputs_on_gpu(self.collector.inputs)
            if (rewards := self._learned_rewards(rollout)) is not None:
                rollout = self._paid_with(rewards, rollout)
            report = self.updater.update(rollout, coefficients, self._env_steps, on_gpu)
            self._env_steps += rollout.env_steps
            self._episodes.extend(rollout.finished_episodes())
        self._found.absorb(self._envs.take_report())
        metrics = metrics_of(self._episodes, report, sampling / (time.perf_counter() - started))
        return self._found.progress(self._env_steps, metrics)

    def export_policy(self) -> Policy:
        masked, algorithm = self._found.masked, self._experiment.algorithm
        self._refresh_cpu_copy()
        return export_actor(self._on_cpu, self._env_steps, masked, algorithm)

    def start_from(self, policy: Policy) -> None:
        assert isinstance(policy, SingleAgentPolicy)
        self.updater.start_from(tensors_to_start_from(policy, self._experiment.policy))
        self._found.masked = policy.masked

    def facts(self) -> dict[str, str]:
        facts = self.updater.facts()
        if self._envs.processes > 1:
            facts["env_processes"] = str(self._envs.processes)
        return facts

    def save(self, folder: Path) -> None:
        Checkpoint(
            self._env_steps,
            self._episodes,
            self._found.masked,
            self.network.arrays(),
            self.updater.get_state(),
            self.collector.get_state(),
        ).save(folder, self._experiment)

    def load(self, folder: Path) -> None:
        saved = Checkpoint.load(folder)
        self._env_steps, self._episodes = saved.env_steps, saved.episodes
        self._found.masked = saved.masked
        self.network.load_arrays(saved.network)
        self.updater.set_state(saved.updater)
        self.collector.set_state(saved.collector)

    def close(self) -> None:
        self._envs.close()

    def _learned_rewards(self, rollout: Rollout) -> np.ndarray | None:
        """[time, env], if it is to learn from others than the env's."""
        if self._reward is None:
            return None
        count, newest = rollout.real.size, self._envs.encoder.num_features
        features = rollout.inputs.features[:-1, :, -newest:].reshape(count, -1)
        steps = features, rollout.decisions.reshape(count, -1), rollout.terminated.ravel()
        rewards = self._reward(self._envs.decoder, *steps, self._params.gamma)
        return rewards.reshape(rollout.real.shape)

    def _paid_with(self, rewards: np.ndarray, rollout: Rollout) -> Rollout:
        decoder, decisions = self._envs.decoder, rollout.decisions
        overshoot = decisions - decoder.to_decisions(decoder.to_values(decisions))
        rewards = (rewards - _OVERSHOOT_COST * np.square(overshoot).sum(axis=2)) * rollout.real
        self._envs.report.reward_range = float(rewards.min()), float(rewards.max())
        return rollout.with_rewards(rewards, self._params.gamma)

    def _refresh_cpu_copy(self) -> None:
        if self._on_cpu is not self.network:
            self._on_cpu.load_snapshot(self.network.snapshot())

    def _new_network(self) -> AnyActorCritic:
        experiment, envs = self._experiment, self._envs
        return build_network(
            envs.encoder.space,
            envs.decoder.space,
            experiment.policy,
            experiment.seed,
            self._params.normalize_observations,
        )


def has_second_core(experiment: Experiment) -> bool:
    return experiment.resources.cpus > 1 or SPARE_CORE_VARIABLE in os.environ


def tensors_to_start_from(
    policy: SingleAgentPolicy, settings: PolicySettings
) -> dict[str, np.ndarray]:
    tensors = starting_tensors(policy, settings)
    tensors.pop("log_std_weight", None)
    if policy.algorithm not in ["mappo", "gail", "airl", *(spec.name for spec in SPECS)]:
        tensors["log_std"] = np.maximum(tensors["log_std"], _LEAST_CLONED_LOG_STD)
    return tensors


def actor_for(params: PPOParams, network: Network, num_envs: int) -> CompiledActor | TorchActor:
    kind = CompiledActor if choose_engine(params.engine, network) == "compiled" else TorchActor
    return kind(network, num_envs)


def coefficients_at(params: PPOParams, progress: float) -> Coefficients:
    return Coefficients(
        lr=scheduled(params.lr, params.lr_schedule, progress),
        clip=scheduled(params.clip, params.clip_schedule, progress),
        entropy_coef=scheduled(params.entropy_coef, params.entropy_schedule, progress),
        value_coef=params.value_coef,
        max_grad_norm=params.max_grad_norm or math.inf,
        target_kl=params.target_kl or math.inf,
    )


def metrics_of(
    episodes: RecentEpisodes, report: dict[str, float], sampling_share: float
) -> dict[str, float]:
    """A metric that has no value yet, such as a return before any episode ends, is left out."""
    metrics = episodes.metrics() | {"speed/sampling_share": sampling_share}
    return {name: float(value) for name, value in metrics.items()} | metrics_of_update(report)


def metrics_of_update(report: dict[str, float]) -> dict[str, float]:
    metrics = {_METRIC_NAMES.get(key, f"update/{key}"): value for key, value in report.items()}
    return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
