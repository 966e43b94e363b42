"""What a task and an algorithm declare about themselves, so that no shared code names either.

Each `experiment` here is an `Experiment`, which in turn is checked by these.
"""

import abc
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rollyard.config.params import Params
from rollyard.core.interfaces import Task, Trainer
from rollyard.core.policy import Policy
from rollyard.core.records import Event


class TaskKind:
    """The rules for the settings of one kind of task."""

    task_class: str  # its `Task`, as module:Name, since that module may be slow to import
    subject = "env"  # the setting that names what is trained on, as a command's first argument
    chosen_by: str | None = None  # the setting whose presence chooses this task
    default_algorithm = "ppo"
    settings: tuple[str, ...] = ()  # those that an algorithm may have no use for

    def is_chosen(self, asked: Mapping[str, Any]) -> bool:
        """Whether these settings, which need not have been checked, are for this task."""
        return self.chosen_by is not None and asked.get(self.chosen_by) is not None

    def implied_settings(self, asked: Mapping[str, Any], spec: "AlgorithmSpec") -> dict[str, Any]:
        """What chooses this task, where unchecked settings with that algorithm imply it."""
        return {}

    def defaults(self, asked: Mapping[str, Any], spec: "AlgorithmSpec") -> dict[str, Any]:
        """Those that lie over the algorithm's own."""
        return {}

    def check_choice(self, experiment: Any) -> None:
        """Raise a `ConflictError` if the subject is missing, or the algorithm is not for it."""

    def check_settings(self, experiment: Any) -> None:
        """Raise a `ConflictError` for settings of this task that cannot hold together."""

    def why_unused(self, key: str, algorithm: str) -> str | None:
        """For a key that one of this task's algorithms does not use, if no other would."""
        return None

    def why_foreign(self, key: str) -> str | None:
        """For one of its `settings` in an experiment of another task, if no other task has it."""
        return None


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec(abc.ABC):
    """What an algorithm takes, and how to build it. Its module imports nothing heavy.

    Attributes:
        params: the model of the experiment's `params`, with their defaults.
        uses: those of its task's `settings` that it reads. Any other is refused.
        defaults: for keys outside `params`, where they differ from the experiment's own.
        follow_the_env: the dotted keys whose defaults depend on the env and the budget.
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
    follow_the_env: tuple[str, ...] = ()
    presets: Path | None = None
    search: Mapping[str, Sequence[float]] = field(default_factory=dict)
    live_params: tuple[str, ...] = ()
    can_sample: bool = True
    measure: str = "return"

    # What the progress display calls `train/return_mean`.
    return_label: ClassVar[str] = "return"
    largest_lr: ClassVar[float] = float("inf")
    task: ClassVar[TaskKind] = TaskKind()

    def build_task(self, experiment: Any, factory: Any = None) -> Task[Any]:
        """`factory` stands in for an env that the experiment cannot name."""
        task: Task[Any] = pkgutil.resolve_name(self.task.task_class)(experiment, factory)
        return task

    @abc.abstractmethod
    def build_trainer(self, experiment: Any, tune_storage: Any) -> Trainer:
        """An RLlib Algorithm needs `tune_storage`, or it makes a folder under the user's home."""

    def needs_ray(self, experiment: Any) -> bool:
        """Whether its trainer uses Ray. A single local run that does not starts none."""
        return False

    def check_settings(self, experiment: Any) -> None:
        """Raise a `ConflictError` for settings that this algorithm cannot run together."""

    def notices(self, experiment: Any) -> list[str]:
        """Remarks on settings that are valid but will not do what the user expects."""
        return []

    def why_bounds_only_choose(self, experiment: Any) -> str | None:
        """Why `objective.subject_to` cannot shape what it learns, or None if it can."""
        return f"{self.name} cannot learn from a cost"

    def default_search(self, params: Params) -> Mapping[str, Sequence[float]]:
        """`search`, with any values that depend on the starting `params`."""
        return self.search

    def settings_to_start_from(self, policy: Policy, experiment: Any) -> dict[str, Any]:
        """The settings, as dotted keys, that are fixed by the policy given as `init_from`."""
        return {}

    def diagnose(self, events: list[Event], experiment: Any) -> list[str]:
        """Explain from its learning curves why a run scored poorly."""
        return []
