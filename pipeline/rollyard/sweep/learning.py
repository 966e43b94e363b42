"""The algorithm of one run, built anew whenever the experiment's schedule changes its settings."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from rollyard.environment.report import EnvReport
from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.changes import changed, scheduled_settings
from rollyard.experiment.schema import Experiment
from rollyard.policy.policy import Policy

_CURVE_POINTS = 100
_MAX_POINT_SPACING = 50_000


class Agent(Protocol):
    """All that a trial asks of an algorithm."""

    found: EnvReport
    is_finished: bool  # before its budget is spent

    def iterate(self) -> tuple[int, dict[str, float]]:
        """On to the curve's next point: its steps and its metrics."""

    def to_policy(self) -> Policy: ...

    def facts(self) -> dict[str, str]:
        """At least the engine and the device that are really in use."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None:
        """What may have been saved under other settings. Its own stay."""

    def close(self) -> None: ...


def agent_for(experiment: Experiment, storage: Any) -> Agent:
    """Torch and RLlib are imported on use, since the driver only names the classes around this."""
    spacing = min(
        math.ceil(experiment.steps / _CURVE_POINTS),
        experiment.milestone_spacing,
        _MAX_POINT_SPACING,
    )
    match experiment.family:
        case "own":
            from rollyard.rllib.agent import OwnAgent

            return OwnAgent(experiment, spacing, storage)
        case "stock":
            from rollyard.stock.online import OnlineAgent

            return OnlineAgent(experiment, spacing, storage)
        case "offline":
            from rollyard.stock.offline import OfflineAgent

            return OfflineAgent(experiment, spacing)
        case "tabular":
            from rollyard.tabular.learning import LearningAgent

            return LearningAgent(experiment, spacing)
        case "planning":
            from rollyard.tabular.planning import PlanningAgent

            return PlanningAgent(experiment, spacing)


class Learning:
    def __init__(self, experiment: Experiment, storage: Any) -> None:
        import torch

        # For the user's code. It would otherwise go on from the actor's previous trial.
        torch.manual_seed(int(generator(experiment.seed, Draws.TORCH_GENERATOR).integers(2**63)))
        self._experiment, self._storage = experiment, storage
        self._changes: dict[str, Any] = {}
        self._is_open = False
        self.agent = self._build()

    def iterate(self, env_steps: int) -> tuple[int, dict[str, float]]:
        if (changes := scheduled_settings(self._experiment, env_steps)) != self._changes:
            # Through a checkpoint, as in population-based training, so that a replay is the same.
            with self.paused():
                self._changes = changes
        env_steps, metrics = self.agent.iterate()
        info = {f"info/{name}": mean for name, mean in self.agent.found.take_means().items()}
        return env_steps, metrics | info

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block the algorithm is closed, with its envs. It then goes on as it was."""
        with tempfile.TemporaryDirectory() as folder:
            self.agent.save(Path(folder))
            self.close()
            yield
            self.agent = self._build()
            self.agent.load(Path(folder))

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.agent.close()

    def _build(self) -> Agent:
        agent = agent_for(changed(self._experiment, self._changes, "schedule"), self._storage)
        self._is_open = True
        return agent
