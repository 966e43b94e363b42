"""The interfaces that a kind of RL implements, beside `AlgorithmSpec` and `Policy`.

Launching, searching, tracking and reporting know only these.
"""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Any, Generic

from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Event, Plan, Progress, Settings
from rollyard.core.scores import Score, return_of


class Task(abc.ABC, Generic[Settings]):
    """What is being learned: it checks the user's env or data, and scores policies on it.

    Making one opens nothing. A trial calls `open`, then `evaluate` at its milestones, and then
    `final_policy`, `close` and a score.
    """

    def __init__(self, experiment: Settings, factory: Any = None) -> None:
        self.experiment, self.factory = experiment, factory

    def check(self, plan: Plan) -> Checked[Settings]:
        """Try what training will do, before anything slow starts. Raises an `InputError`."""
        return Checked(self.experiment)

    def data_files(self) -> list[Path]:
        """The files of its datasets, which a run notes so that it can tell if they change."""
        return []

    def survey(self) -> Any:
        """Any `Survey` of the env. This is slow, so only `rollyard check` calls it."""
        return None

    def open(self) -> dict[str, str]:
        """Get ready to evaluate beside training. Returns facts for the journal and MLflow."""
        return {}

    def evaluation_budget(self, env_steps: int) -> float:
        """The total `Evaluation.cost` that a run may have spent by then on optional evaluations."""
        return float("inf")

    @abc.abstractmethod
    def evaluate(self, policy: Policy, training_return: float | None = None) -> Evaluation:
        """A periodic evaluation. It chooses the best policy, so it is never the reported score."""

    def final_policy(self, best: Evaluation, training_return: float | None) -> Policy:
        """The policy to export, given the best evaluation of a run that has ended."""
        return best.policy

    def adopt(self, policy: Policy) -> Policy:
        """A compact policy of this run, set to find the rest where the experiment now has it."""
        return policy

    def save(self, folder: Path) -> None:
        """Add to a checkpoint whatever it keeps from one evaluation to the next."""

    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""

    def close(self) -> None:
        """Release what is open. It may be called more than once, and `evaluate` opens it again."""

    @abc.abstractmethod
    def score(self, policy: Policy) -> Score:
        """The reported score, on held-out cases, with the task's baselines for comparison."""

    def quick_score(self, policy: Policy) -> Evaluation:
        """A score that only ranks the trials of a search."""
        return Evaluation(policy, return_of(self.score(policy)))

    def score_stored(self, policy: Policy, video: Path | None = None) -> Score:
        """`score` outside a run, where nothing has been checked or set up."""
        if video is not None:
            self.record_video(policy, video)
        return self.score(policy)

    def record_video(self, policy: Policy, file: Path) -> None:
        raise InputError("video: this task has nothing to render.")

    def notices(self, progress: Progress) -> dict[str, str]:
        """What is odd about training so far, by subject. Each subject is shown once."""
        return {}

    def warnings(self, events: list[Event]) -> list[str]:
        """What a reader of a finished run's score should know."""
        return []


class Trainer(abc.ABC):
    """One algorithm at work on one experiment.

    To apply changed params, a trial saves it, builds a new one and loads that from the checkpoint.
    """

    @abc.abstractmethod
    def train_until(self, step: int) -> Progress:
        """Train until at least that many steps are done in all, or until there is nothing to do."""

    @abc.abstractmethod
    def export_policy(self) -> Policy:
        """A frozen copy, which later training does not change."""

    @abc.abstractmethod
    def facts(self) -> dict[str, str]:
        """At least the "engine" and the "device" that are really in use."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def load(self, folder: Path) -> None:
        """Restore what `save` wrote, perhaps under other params. This trainer keeps its own."""

    def hear(self, evaluation: Evaluation) -> None:
        """How its latest policy has done as it would be deployed."""

    def start_from(self, policy: Policy) -> None:
        """Take over the weights of `policy`. Needed if the spec uses `init_from`."""
        raise NotImplementedError

    def close(self) -> None:
        """Release its envs and processes."""
