"""Q-learning and SARSA: a table learned from the env's steps."""

from typing import Any

import numpy as np

from rollyard.environment.episodes import EpisodeSums
from rollyard.environment.inputs import Inputs
from rollyard.environment.seeds import (
    Draws,
    Episodes,
    episode_seeds,
    generator,
    seed_global_generators,
)
from rollyard.environment.source import EnvSource
from rollyard.experiment.params import TabularParams
from rollyard.experiment.schema import Experiment
from rollyard.ppo.schedules import scheduled
from rollyard.tabular.agent import TableAgent
from rollyard.tabular.maths import epsilon_greedy, learn_from_steps


class LearningAgent(TableAgent):
    def __init__(self, experiment: Experiment, spacing: int) -> None:
        assert isinstance(experiment.params, TabularParams)
        self._params, self._spacing = experiment.params, spacing
        seed_global_generators(experiment.seed, Episodes.TRAINING)
        super().__init__(experiment, EnvSource.of(experiment).fastest_batch(self._params.num_envs))
        self._sums = EpisodeSums(self._envs.size)
        self._actions: np.ndarray | None = None  # for the coming step

    def iterate(self) -> tuple[int, dict[str, float]]:
        experiment, params, envs, first = self._experiment, self._params, self._envs, self._steps
        rng, progress = generator(experiment.seed, Draws.ACTIONS, first), first / experiment.steps
        lr = scheduled(params.lr, params.lr_schedule, progress)
        epsilon = float(np.interp(progress, [0, params.exploration_share], [1, params.epsilon]))
        if self._actions is None:
            envs.reset(episode_seeds(experiment.seed, Episodes.TRAINING, range(envs.size), first))
            self._actions = self._choose(envs.inputs, epsilon, rng)
        squares = 0.0
        while self._steps < min(first + self._spacing, experiment.steps):
            squares += self._step(self._actions, lr, epsilon, rng)
        self.found.absorb(envs.take_report())
        loss = squares / (self._steps - first)
        metrics = {"value/loss": loss, "update/lr": lr, "update/epsilon": epsilon}
        return self._steps, self._episodes.metrics() | metrics

    def _step(
        self, actions: np.ndarray, lr: float, epsilon: float, rng: np.random.Generator
    ) -> float:
        envs = self._envs
        states = self._states.numbers(envs.inputs.features)
        envs.step(envs.decoder.to_values(actions[:, None]))
        self._actions = self._choose(envs.inputs, epsilon, rng)
        # A time limit is no end of the task, so the state that it cuts off still counts.
        reached = envs.inputs.map(np.copy)
        reached.put(envs.truncated, envs.final_inputs.at(envs.truncated))
        if self._experiment.algorithm == "q_learning":
            next_actions = self._choose(reached, 0, rng)
        else:
            next_actions = np.where(
                envs.truncated, self._choose(reached, epsilon, rng), self._actions
            )
        discounts = self._params.gamma * ~envs.terminated
        next_states = self._states.numbers(reached.features)
        columns: Any = states, actions, envs.rewards, discounts, next_states, next_actions
        self._steps += int(envs.real.sum())
        ended = envs.terminated | envs.truncated
        self._episodes.extend(self._sums.add(envs.rewards, envs.real, ended))
        return float(learn_from_steps(self._table, lr, *(each[envs.real] for each in columns)))

    def _choose(self, inputs: Inputs, epsilon: float, rng: np.random.Generator) -> np.ndarray:
        values = self._table[self._states.numbers(inputs.features)]
        return epsilon_greedy(values, inputs.masks, epsilon, rng)
