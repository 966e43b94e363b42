"""Value iteration and policy iteration: a table computed from the env's own."""

import numpy as np

from rollyard.environment.episodes import episode_metrics
from rollyard.environment.seeds import Episodes, episode_seeds
from rollyard.environment.source import EnvSource
from rollyard.experiment.params import PlanningParams
from rollyard.experiment.schema import Experiment
from rollyard.policy.episodes import acting, play
from rollyard.tabular.agent import TableAgent
from rollyard.tabular.maths import action_values, policy_values
from rollyard.tabular.transition_table import read_model


class PlanningAgent(TableAgent):
    """A step is one pass over the table. Episodes are played only to show how far it has come."""

    def __init__(self, experiment: Experiment, spacing: int) -> None:
        assert isinstance(experiment.params, PlanningParams)
        self._params, self._spacing = experiment.params, spacing
        size = min(self._params.num_envs, experiment.evaluation.periodic_episodes)
        super().__init__(experiment, EnvSource.of(experiment).plain_batch(size))
        self._model = read_model(self._envs.env)
        self._table = self._model.rewards.copy()

    def iterate(self) -> tuple[int, dict[str, float]]:
        experiment, envs = self._experiment, self._envs
        goal = min(self._steps + self._spacing, experiment.steps)
        while self._steps < goal and not self.is_finished:
            residual = self._improve()
            self._steps += 1
            self.is_finished = residual <= self._params.tolerance
        if self._steps == experiment.steps and not self.is_finished:
            self.found.note(
                "unconverged",
                f"The values still move by {residual:.2g} of their size, so this may not be the "
                "optimum. Raise steps, or lower params.gamma.",
            )
        seeds = episode_seeds(experiment.seed, Episodes.TRAINING, range(envs.size))
        played = play(envs, acting(self.to_policy(), envs), seeds, experiment.evaluation.max_steps)
        episodes = list(zip(played.returns.tolist(), played.lengths.tolist(), strict=True))
        self._episodes.extend(episodes)
        latest = episode_metrics(episodes) | {"train/episodes": self._episodes.count}
        return self._steps, latest | {"value/residual": residual}

    def _improve(self) -> float:
        """Gives how far the values are from solving Bellman's equation, over the largest one."""
        model, gamma = self._model, self._params.gamma
        if self._experiment.algorithm == "policy_iteration":
            values = policy_values(model, self._table.argmax(axis=1), gamma)
        else:
            values = self._table.max(axis=1)
        self._table = action_values(model, values, gamma)
        best = self._table.max(axis=1)
        return float(np.abs(best - values).max() / (np.abs(best).max() or 1))
