"""The five interfaces through which a kind of RL joins the pipeline.

Launching, searching, tracking and reporting know only these. docs/architecture.md shows how to
add an algorithm with them.
"""

from __future__ import annotations

import abc
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from rollyard.core.errors import InputError
from rollyard.core.records import Checked, Evaluation, Plan, Progress
from rollyard.core.scores import Score

if TYPE_CHECKING:
    from rollyard.config.params import Params
    from rollyard.config.schema import Experiment
    from rollyard.environment.checks.survey import Survey
    from rollyard.storage.journal import Event


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec(abc.ABC):
    """What an algorithm takes, and how to build it. Its module imports nothing heavy.

    Attributes:
        params: the model of the experiment's `params`, with their defaults.
        uses: the `OPTIONAL_SETTINGS` that it reads. An experiment that sets another is refused.
        defaults: for keys outside `params`, where they differ from the experiment's own.
        presets: a YAML file of settings for known envs, by algorithm and pattern of the env's id.
        search: the usual values of the params that matter most, beside the learning rate.
        live_params: the params that may change in training. The others shape the checkpoint.
        can_sample: whether its policy has a distribution to sample actions from.
        measure: what its score is. Scores of different measures are never compared.
    """

    name: str
    params: type[Params]
    uses: frozenset[str] = frozenset()
    defaults: dict[str, Any] = field(default_factory=dict)
    presets: Path | None = None
    search: Mapping[str, Sequence[float]] = field(default_factory=dict)
    live_params: tuple[str, ...] = ()
    can_sample: bool = True
    measure: str = "return"

    # What the progress display calls `train/return_mean`.
    return_label: ClassVar[str] = "return"
    largest_lr: ClassVar[float] = float("inf")
    takes_agents: ClassVar[bool] = False  # whether its env has several agents
    takes_model: ClassVar[bool] = False  # whether it trains a language model, and has no env

    @abc.abstractmethod
    def build_task(self, experiment: Experiment, factory: Any = None) -> Task:
        """`factory` stands in for an env that the experiment cannot name."""

    @abc.abstractmethod
    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        """An RLlib Algorithm needs `tune_storage`, or it makes a folder under the user's home."""

    def needs_ray(self, experiment: Experiment) -> bool:
        """Whether its trainer uses Ray. A single local run that does not starts none."""
        return False

    def check_settings(self, experiment: Experiment) -> None:
        """Raise a `ConflictError` for settings that this algorithm cannot run together."""

    def notices(self, experiment: Experiment) -> list[str]:
        """Remarks on settings that are valid but will not do what the user expects."""
        return []

    def default_search(self, params: Params) -> Mapping[str, Sequence[float]]:
        """`search`, with any values that depend on the starting `params`."""
        return self.search

    def settings_to_start_from(self, policy: Policy, experiment: Experiment) -> dict[str, Any]:
        """The settings, as dotted keys, that are fixed by the policy given as `init_from`."""
        return {}

    def diagnose(self, events: list[Event], experiment: Experiment) -> list[str]:
        """Explain from its learning curves why a run scored poorly."""
        return []


class Task(abc.ABC):
    """What is being learned: it checks the user's env or data, and scores policies on it.

    Making one opens nothing. A trial calls `open`, then `evaluate` at its milestones, and then
    `final_policy`, `close` and a score.
    """

    def __init__(self, experiment: Experiment, factory: Any = None) -> None:
        self.experiment, self.factory = experiment, factory

    def check(self, plan: Plan) -> Checked:
        """Try what training will do, before anything slow starts. Raises an `InputError`."""
        return Checked(self.experiment)

    def survey(self) -> Survey | None:
        """Inspect the env in depth. This is slow, so only `rollyard check` calls it."""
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
        return Evaluation(policy, self.score(policy).return_mean)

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

    def start_from(self, policy: Policy) -> None:
        """Take over the weights of `policy`. Needed if the spec uses `init_from`."""
        raise NotImplementedError

    def close(self) -> None:
        """Release its envs and processes."""


class Policy(abc.ABC):
    """A trained policy on its own. How it acts depends on its kind."""

    # Written as "kind" into policy.json, where `load_policy` finds the class by it.
    kind: ClassVar[str]
    algorithm: str
    env_steps: int
    sampled = False  # whether it samples its actions by default

    @abc.abstractmethod
    def act(self, observation: Any) -> Any: ...

    @abc.abstractmethod
    def save(self, folder: str | os.PathLike[str]) -> None: ...

    def save_compact(self, folder: Path) -> None:
        """As for a checkpoint. It may leave out what the run can load again, such as a base model.

        Its policy.json then says `"is_compact": true`, and a run that ends exports it in full.
        """
        self.save(folder)

    @classmethod
    @abc.abstractmethod
    def load(cls, folder: Path) -> Self: ...

    def with_sampling(self, sampled: bool | None) -> Self:
        """The same policy, sampling its actions by default or not. None leaves it as it is."""
        if sampled:
            raise InputError(
                f"sample: a policy of {self.algorithm} has no distribution to sample. Leave this "
                "out."
            )
        return self


class CheckpointStore(abc.ABC):
    """Where a trial keeps folders of any size. Neither method holds a folder in memory."""

    @abc.abstractmethod
    def put(self, folder: Path) -> str:
        """Store it as a draft, and return the name by which the trial's report refers to it.

        A draft counts only once the report's metrics are recorded, so that a checkpoint is never
        ahead of its curve.
        """

    @abc.abstractmethod
    def get(self, folder: Path) -> list[str]:
        """Fill `folder` from the newest whole checkpoint, if there is one.

        Returns the names of any newer checkpoints, which were found damaged.
        """
