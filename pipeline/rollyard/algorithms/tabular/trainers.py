"""Trainers whose policy is a table: learned from the env's steps, or computed from its model."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollyard.algorithms.tabular.maths import (
    Step,
    action_values,
    epsilon_greedy,
    learn_and_choose,
    policy_values,
)
from rollyard.algorithms.tabular.params import PlanningParams, TabularParams
from rollyard.algorithms.tabular.transition_table import read_model
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment
from rollyard.core.interfaces import Trainer
from rollyard.core.records import Progress
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.report import EnvReport, EpisodeSums, RecentEpisodes, episode_metrics
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.states import states_of
from rollyard.policy.numpy_networks import TableNetwork
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.seeds import Draws, Episodes, episode_seeds, generator, seed_global_generators
from rollyard.tasks.env.single.episodes import acting, play

_ENVS_FILE = "envs.pkl"


class TableTrainer(Trainer):
    def __init__(self, experiment: Experiment, envs: EnvBatch) -> None:
        self._experiment, self._envs, self.env_report = experiment, envs, EnvReport()
        envs.reset([0])  # only then is it known whether there are masks
        self._states = states_of(envs.encoder)
        self._table = np.zeros((self._states.size, envs.decoder.num_options))
        self._steps, self._episodes = 0, RecentEpisodes()

    def export_policy(self) -> SingleAgentPolicy:
        envs, name = self._envs, self._experiment.algorithm
        network = TableNetwork({"values": self._table.copy()}, self._states)
        masked = envs.mask_source is not None
        return SingleAgentPolicy(
            envs.encoder.space, envs.decoder.space, network, masked, name, self._steps
        )

    def facts(self) -> dict[str, str]:
        return {"engine": "table", "device": "cpu"}

    def save(self, folder: Path) -> None:
        np.save(folder / "table.npy", self._table)
        (folder / "agent.json").write_text(json.dumps([self._steps, self._episodes.arguments()]))

    def load(self, folder: Path) -> None:
        self._table = np.load(folder / "table.npy")
        self._steps, episodes = json.loads((folder / "agent.json").read_bytes())
        self._episodes = RecentEpisodes(**episodes)

    def close(self) -> None:
        self._envs.close()


class LearningTrainer(TableTrainer):
    """Q-learning and SARSA."""

    def __init__(self, experiment: Experiment) -> None:
        assert isinstance(experiment.params, TabularParams)
        self._params = experiment.params
        seed_global_generators(experiment.seed, Episodes.TRAINING)
        source = EnvSource.of(experiment).with_final_masks()
        super().__init__(experiment, source.spread_batch(self._params.num_envs))
        self._sums = EpisodeSums(self._envs.size)
        # Each env's state, and the action for its coming step.
        self._pending: tuple[np.ndarray, np.ndarray] | None = None

    def train_until(self, step: int) -> Progress:
        experiment, params, envs, first = self._experiment, self._params, self._envs, self._steps
        rng, progress = generator(experiment.seed, Draws.ACTIONS, first), first / experiment.steps
        lr = scheduled(params.lr, params.lr_schedule, progress)
        epsilon = float(np.interp(progress, [0, params.exploration_share], [1, params.epsilon]))
        if self._pending is None:
            envs.reset(episode_seeds(experiment.seed, Episodes.TRAINING, range(envs.size), first))
            states = self._states.numbers(envs.inputs.features)
            each = zip(self._table[states], envs.inputs.masks, strict=True)
            chosen = [epsilon_greedy(values, mask, epsilon, rng.random()) for values, mask in each]
            self._pending = states, np.array(chosen)
        squares, (states, actions) = 0.0, self._pending
        settings = lr, params.gamma, epsilon, experiment.algorithm == "sarsa"
        while self._steps < step:
            taken, uniforms = self._step(actions), rng.random((envs.size, 2))
            squares += learn_and_choose(self._table, states, actions, taken, uniforms, *settings)
        self.env_report.absorb(envs.take_report())
        loss = squares / (self._steps - first)
        metrics = {"value/loss": loss, "update/lr": lr, "update/epsilon": epsilon}
        return self.env_report.progress(self._steps, self._episodes.metrics() | metrics)

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._pending is not None and (envs := self._envs.get_state()) is not None:
            (folder / _ENVS_FILE).write_bytes(pickle.dumps((envs, self._pending, vars(self._sums))))

    def load(self, folder: Path) -> None:
        super().load(folder)
        if (folder / _ENVS_FILE).is_file():
            envs, pending, sums = pickle.loads((folder / _ENVS_FILE).read_bytes())
            if self._envs.set_state(envs):
                self._pending = pending
                vars(self._sums).update(sums)

    def _step(self, actions: np.ndarray) -> Step:
        envs = self._envs
        envs.step(envs.decoder.to_values(actions[:, None]))
        if rewards := envs.rewards[envs.is_transition].tolist():
            self.env_report.count_rewards(min(rewards), max(rewards))
        self._steps += len(rewards)
        ended = envs.terminated | envs.truncated
        self._episodes.extend(self._sums.add(envs.rewards, envs.is_transition, ended))
        final_states = states = self._states.numbers(envs.inputs.features)
        if np.count_nonzero(envs.truncated):
            final_states = self._states.numbers(envs.final_inputs.features)
        flags = envs.terminated, envs.truncated, envs.is_transition
        masks, final_masks = envs.inputs.masks, envs.final_inputs.masks
        return Step(envs.rewards, *flags, states, masks, final_states, final_masks)


class PlanningTrainer(TableTrainer):
    """Value and policy iteration. A step is one pass over the table.

    Episodes are played only to show how far it has come.
    """

    def __init__(self, experiment: Experiment) -> None:
        assert isinstance(experiment.params, PlanningParams)
        self._params = experiment.params
        size = min(self._params.num_envs, experiment.evaluation.periodic_episodes)
        super().__init__(experiment, EnvSource.of(experiment).plain_batch(size))
        self._model = read_model(self._envs.env)
        self._table = self._model.rewards.copy()

    def train_until(self, step: int) -> Progress:
        experiment, envs = self._experiment, self._envs
        is_optimal = False
        while self._steps < step and not is_optimal:
            residual = self._improve()
            self._steps += 1
            is_optimal = residual <= self._params.tolerance
        if self._steps == experiment.steps and not is_optimal:
            self.env_report.note(
                "unconverged",
                f"The values still move by {residual:.2g} of their size, so this may not be the "
                "optimum. Raise steps, or lower params.gamma.",
            )
        seeds = episode_seeds(experiment.seed, Episodes.TRAINING, range(envs.size))
        played = play(
            envs, acting(self.export_policy(), envs), seeds, experiment.evaluation.max_steps
        )
        episodes = list(zip(played.returns.tolist(), played.lengths.tolist(), strict=True))
        self._episodes.extend(episodes)
        latest = episode_metrics(episodes) | {"train/episodes": self._episodes.count}
        progress = self.env_report.progress(self._steps, latest | {"value/residual": residual})
        return replace(progress, is_optimal=is_optimal)

    def _improve(self) -> float:
        """Returns the Bellman residual, relative to the largest value."""
        model, gamma = self._model, self._params.gamma
        if self._experiment.algorithm == "policy_iteration":
            values = policy_values(model, self._table.argmax(axis=1), gamma)
        else:
            values = self._table.max(axis=1)
        self._table = action_values(model, values, gamma)
        best = self._table.max(axis=1)
        return float(np.abs(best - values).max() / (np.abs(best).max() or 1))
