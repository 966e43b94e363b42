"""The algorithm of one run, built anew whenever the experiment's schedule changes its settings."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.changes import changed, scheduled_settings
from rollyard.experiment.schema import Experiment

if TYPE_CHECKING:
    from rollyard.rllib.algorithm import PPO

_CURVE_POINTS = 100
_MAX_POINT_SPACING = 50_000


class Learning:
    """Torch and RLlib are imported on use, since the driver only names the classes around this."""

    def __init__(self, experiment: Experiment, storage: Any) -> None:
        import torch

        # For the user's code. It would otherwise go on from the actor's previous trial.
        torch.manual_seed(int(generator(experiment.seed, Draws.TORCH_GENERATOR).integers(2**63)))
        self._experiment, self._storage = experiment, storage
        self._changes: dict[str, Any] = {}
        self._is_open = False
        self.algorithm = self._build()

    def iterate(self, env_steps: int) -> tuple[int, dict[str, float]]:
        """On to the curve's next point: its env steps and its metrics."""
        from rollyard.rllib.results import env_steps_in, metrics_in

        if (changes := scheduled_settings(self._experiment, env_steps)) != self._changes:
            # Through a checkpoint, as in population-based training, so that a replay is the same.
            with tempfile.TemporaryDirectory() as folder:
                self.algorithm.save_checkpoint(folder)
                self._changes = changes
                self.algorithm = self._build()
                self.algorithm.load_checkpoint(folder)
        result = self.algorithm.train()
        info = {f"info/{name}": mean for name, mean in self.algorithm.take_info_means().items()}
        return env_steps_in(result), metrics_in(result) | info

    def facts(self) -> dict[str, str]:
        """Where several learners differ, as in their node, each one's is listed."""
        replies = self.algorithm.learner_group.foreach_learner(lambda learner: learner.facts())
        each = [reply.get() for reply in replies]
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
        if self._is_open:
            self._is_open = False
            self.algorithm.stop()

    def _build(self) -> "PPO":
        from rollyard.rllib.algorithm import PPO
        from rollyard.rllib.config import config_for

        self.close()
        experiment = changed(self._experiment, self._changes, "schedule")
        spacing = min(
            math.ceil(experiment.steps / _CURVE_POINTS),
            experiment.milestone_spacing,
            _MAX_POINT_SPACING,
        )
        # Without the storage, RLlib would make itself a folder under the user's home.
        algorithm = PPO(config_for(experiment, spacing), storage=self._storage)
        self._is_open = True
        return algorithm
