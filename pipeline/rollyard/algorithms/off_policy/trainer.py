"""The loop of every off-policy algorithm: sample a short rollout, store it, and learn.

With env runners in other processes, rllib.py runs the same steps.
"""

import contextlib
import functools
import math
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import torch

from rollyard.algorithms.off_policy.acting import CompiledActor, TorchActor
from rollyard.algorithms.off_policy.hindsight import Hindsight
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.params import ActorCriticParams, ReplayParams, ValueParams
from rollyard.algorithms.off_policy.update import Updater
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy, Trainer
from rollyard.core.records import Progress
from rollyard.environment.batch.base import EnvBatch, close_env
from rollyard.environment.goals import GoalRewards
from rollyard.environment.report import EnvReport, Episode, RecentEpisodes
from rollyard.environment.source import EnvSource
from rollyard.nn.building import build_as
from rollyard.nn.placement import choose_engine, should_act_on_gpu
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.starting import starting_tensors
from rollyard.policy.torch_network import export_actor
from rollyard.sampling.collector import Collector, rollout_length
from rollyard.sampling.rollout import Infos, Rollout
from rollyard.seeds import Episodes, seed_global_generators

FORMAT_VERSION, _STATE_FILE = 1, "off_policy.pkl"
_RANDOM_STEPS = 10_000

Spaces = tuple[gymnasium.Space[Any], gymnasium.Space[Any]]


class ReplayTrainer(Trainer):
    """All of a trainer but its sampling. `env` is a copy in this process, if there is one."""

    def __init__(
        self, experiment: Experiment, spaces: Spaces, device: torch.device, env: Any = None
    ) -> None:
        assert isinstance(experiment.params, ReplayParams)
        self.experiment, self.params = experiment, experiment.params
        self.env_steps, self.episodes, self.found = 0, RecentEpisodes(), EnvReport()
        self._closing, self._lr = contextlib.ExitStack(), self.params.lr
        self.on_cpu, hindsight = new_network(experiment, spaces), None
        if self.params.her:
            if not isinstance(env, gymnasium.Env):
                env = EnvSource.of(experiment).beside_training(experiment).make()
                self._closing.callback(close_env, env)
            rewards = GoalRewards(env, self.on_cpu.encoder)
            hindsight = Hindsight(rewards, self.params.clip_rewards or math.inf)
        self.updater = Updater(
            lambda: new_network(experiment, spaces).move_to(device),
            self.params,
            experiment.seed,
            hindsight,
        )
        if device.type == "cpu":
            self.on_cpu = self.updater.network
        self._lacks_dataset = experiment.dataset is not None

    def learn(
        self, rollouts: dict[int, tuple[Rollout, Infos | None]], episodes: list[Episode]
    ) -> None:
        """`rollouts` is keyed by the first env of each."""
        if self._lacks_dataset:  # not before, since a checkpoint would have brought it
            self._store_dataset()
        before = self.env_steps
        for first_env, (rollout, infos) in rollouts.items():
            self.updater.store(rollout, first_env, infos)
            self.env_steps += rollout.env_steps
        self.episodes.extend(episodes)
        progress = min(before / self.experiment.steps, 1.0)
        self._lr = scheduled(self.params.lr, self.params.lr_schedule, progress)
        self.updater.update(before, self.env_steps, self._lr, progress)

    def progress(self, sampling_share: float) -> Progress:
        metrics = self.episodes.metrics() | self.updater.metrics()
        metrics |= {"update/lr": self._lr, "speed/sampling_share": sampling_share}
        if isinstance(self.params, ValueParams):
            metrics["update/epsilon"] = epsilon_at(self.experiment, self.env_steps)
        return self.found.progress(self.env_steps, metrics)

    def next_rollout_length(self) -> int:
        return rollout_length(self.params, self.env_steps, self.experiment.steps)

    def export_policy(self) -> Policy:
        self._refresh_cpu_copy()
        masked, algorithm = self.found.masked, self.experiment.algorithm
        return export_actor(self.on_cpu, self.env_steps, masked, algorithm)

    def start_from(self, policy: Policy) -> None:
        assert isinstance(policy, SingleAgentPolicy)
        self.updater.start_from(starting_tensors(policy, self.experiment.policy))
        self.found.masked = policy.masked
        if self.on_cpu.head == "squashed" and policy._network.head != "squashed":
            self.found.note(
                "init_from",
                "init_from: that policy's means now pass through a tanh, which shrinks the large "
                "ones. So this run starts from other actions, and may score less than it did.",
            )

    def facts(self) -> dict[str, str]:
        return self.updater.facts()

    def close(self) -> None:
        self._closing.close()

    def _save(self, folder: Path, sampling: dict[str, Any]) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "env_steps": self.env_steps,
            "episodes": self.episodes.arguments(),
            "masked": self.found.masked,
            "sampling": sampling,
        }
        (folder / _STATE_FILE).write_bytes(pickle.dumps(state))
        self.updater.save(folder)

    def _load(self, folder: Path) -> dict[str, Any]:
        """Returns the state of sampling."""
        state = pickle.loads((folder / _STATE_FILE).read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("This run was saved by a newer Rollyard. Upgrade it to restore this.")
        self.env_steps, self.episodes = state["env_steps"], RecentEpisodes(**state["episodes"])
        self.found.masked = state["masked"]
        self._lacks_dataset &= self.env_steps == 0
        self.updater.load(folder)
        sampling: dict[str, Any] = state["sampling"]
        return sampling

    def _refresh_cpu_copy(self) -> None:
        if self.on_cpu is not self.updater.network:
            self.on_cpu.load_snapshot(self.updater.network.snapshot())

    def _store_dataset(self) -> None:
        from rollyard.algorithms.off_policy.logged_steps import rollouts_of
        from rollyard.data.reading import read_dataset  # pyarrow is slow to import

        network, self._lacks_dataset = self.on_cpu, False
        dataset = read_dataset(str(self.experiment.dataset), network.encoder, network.decoder)
        shape = network.decoder.num_options, network.settings.frames
        for env, part in enumerate(rollouts_of(dataset, self.params, *shape, self.found.masked)):
            self.updater.store(part, env)


class LocalTrainer(ReplayTrainer):
    """It samples in its own process."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        seed_global_generators(experiment.seed, Episodes.TRAINING)
        envs = (
            EnvSource.for_training(experiment)
            .with_final_masks()
            .training_batch(experiment.num_envs)
        )
        try:
            super().__init__(experiment, (envs.encoder.space, envs.decoder.space), device, envs.env)
            is_large = should_act_on_gpu(experiment.policy, envs.encoder)
            acting = self.updater.network if is_large else self.on_cpu
            self.collector = new_collector(experiment, envs, acting)
        except BaseException:
            envs.close()
            raise
        self._closing.callback(envs.close)

    def train_until(self, step: int) -> Progress:
        collector = self.collector
        goal, sampling, started = max(step, self.env_steps + 1), 0.0, time.perf_counter()
        while self.env_steps < goal:
            before = time.perf_counter()
            if collector.actor.network is self.on_cpu:
                self._refresh_cpu_copy()
            rollout = collector.collect(self.next_rollout_length(), self.params, self.env_steps)
            self.found.masked |= collector.envs.mask_source is not None
            sampling += time.perf_counter() - before
            self.learn({0: (rollout, collector.infos)}, rollout.finished_episodes())
        self.found.absorb(collector.envs.take_report())
        return self.progress(sampling / (time.perf_counter() - started))

    def facts(self) -> dict[str, str]:
        facts = super().facts()
        if self.collector.envs.processes > 1:
            facts["env_processes"] = str(self.collector.envs.processes)
        return facts

    def save(self, folder: Path) -> None:
        self._save(folder, self.collector.get_state())

    def load(self, folder: Path) -> None:
        self.collector.set_state(self._load(folder))


def new_network(experiment: Experiment, spaces: Spaces, seed: int | None = None) -> ReplayNetwork:
    params: Any = experiment.params

    def network(encoder: Any, decoder: Any, *rest: Any) -> ReplayNetwork:
        return ReplayNetwork(encoder, decoder, *rest, variant=params.variant(decoder))

    seed = experiment.seed if seed is None else seed
    return build_as(network, *spaces, experiment.policy, seed, params.normalize_observations)


def new_collector(
    experiment: Experiment, envs: EnvBatch, network: ReplayNetwork, first_env: int = 0
) -> Collector:
    assert isinstance(experiment.params, ReplayParams)
    actor = actor_for(experiment, network, envs.size, functools.partial(epsilon_at, experiment))
    return Collector(envs, actor, experiment.seed, first_env, for_hindsight=experiment.params.her)


def actor_for(
    experiment: Experiment, network: ReplayNetwork, rows: int, epsilon: Callable[[int], float]
) -> TorchActor:
    is_compiled = choose_engine(dict(experiment.params)["engine"], network) == "compiled"
    return (CompiledActor if is_compiled else TorchActor)(network, rows, epsilon)


def epsilon_at(experiment: Experiment, env_steps: int) -> float:
    """The share of random actions."""
    params, is_new = experiment.params, not (experiment.init_from or experiment.dataset)
    if isinstance(params, ActorCriticParams):
        usual = max(params.learning_starts, min(_RANDOM_STEPS, experiment.steps // 5))
        steps = params.random_steps
        if steps is None:
            steps = usual if is_new else 0
        return 1.0 if env_steps < steps else 0.0
    assert isinstance(params, ValueParams)
    if experiment.init_from:
        return params.epsilon
    if env_steps < params.learning_starts and is_new:
        return 1.0
    left = max(1 - env_steps / (params.exploration_share * experiment.steps), 0.0)
    return params.epsilon + (1 - params.epsilon) * left
