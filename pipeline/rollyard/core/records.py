"""The plain data that passes through the interfaces."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.core.scores import Score

Settings = TypeVar("Settings")  # an `Experiment`, which belongs to a higher layer
Event = dict[str, Any]  # a line of the journal
StoppedBy = Literal[
    "target_return", "stop.patience", "stop.minutes", "curriculum", "callback", "optimum"
]


class Refusal(str):
    """A notice that the result would be wrong, with the fix. No new run starts in spite of one."""

    __slots__ = ()


@dataclass(frozen=True)
class Plan:
    """What a task is about to be used for."""

    kind: str = "train"  # or "seeds" or "tune"
    # The stored spaces of a policy that the run continues from, and how an error begins if the
    # task's differ.
    spaces: list[dict[str, Any]] = field(default_factory=list)
    if_spaces_differ: str = ""
    idle_cores: int = 1  # the cores that this run may use without being asked to
    is_thorough: bool = False  # whether to take the time that `rollyard check` has
    is_debugged: bool = False  # whether the user's code has to run in this process
    has_trained: bool = False  # its work is then never lost to a `Refusal`


@dataclass
class Checked(Generic[Settings]):
    """What checking a task has found."""

    experiment: Settings  # with any settings that the check had to adjust
    notices: dict[str, str] = field(default_factory=dict)  # by subject
    env_processes: int = 1  # how many are worth starting on `Plan.idle_cores`
    imports_ray: bool = False  # whether the user's code does, and so may call it
    provenance: Any = None  # a `Provenance` of the files that it has used
    sources: dict[str, bytes] = field(default_factory=dict)  # the text of `provenance.code`

    def require_no_refusal(self, plan: Plan) -> None:
        refusals = [text for text in self.notices.values() if isinstance(text, Refusal)]
        if refusals and not plan.has_trained:
            raise InputError("\n".join(refusals))


@dataclass(frozen=True)
class Progress:
    """One point of a learning curve."""

    env_steps: int
    metrics: dict[str, float]
    notices: dict[str, str] = field(default_factory=dict)  # by subject; each is shown once
    is_optimal: bool = False  # the policy is the exact optimum, so training ends here
    samples: list[dict[str, Any]] = field(default_factory=list)  # what the policy wrote, if text


class MeanAndError(NamedTuple):
    mean: float
    standard_error: float


@dataclass(frozen=True)
class Evaluation:
    """`policy` is the one that was evaluated, set to act as it did then."""

    policy: Policy
    return_mean: float
    metrics: dict[str, float] = field(default_factory=dict)  # any others, under eval/
    cost: int = 0  # in steps
    objective: float | None = None  # the experiment's own, with the sign that makes higher better
    violation: float = 0.0  # of the objective's constraints
    margin: float = 0.0  # it is kept unless it scores less than the highest by more than this
    constraints: dict[str, MeanAndError] = field(default_factory=dict)  # by label

    @property
    def score(self) -> float:
        return self.return_mean if self.objective is None else self.objective

    @property
    def merit(self) -> float:
        return merit(self.score, self.violation)


def merit(score: float, violation: float) -> float:
    """One number to rank by. What breaks a constraint lies below all else, by how far it does.

    Only its order has a meaning, which is all that pruning, Optuna and PBT use.
    """
    return -1e100 * (1 + violation) if violation else score


@dataclass(frozen=True)
class TrialRole:
    """What a sweep asks of a trial. The time limits affect when it reports, never its results."""

    is_reported: bool = True  # otherwise its score only ranks it
    compared_at: tuple[int, ...] = ()  # the env steps at which a sweep compares it with others
    saves_milestones: bool = True
    checkpoint_seconds: float | None = 60.0  # save after this long, even between milestones
    report_seconds: float = 0.5


class Standing(NamedTuple):
    """The `merit` of a trial's periodic evaluations, up to a step of `TrialRole.compared_at`."""

    step: int
    best_return: float
    latest_return: float


@dataclass(frozen=True)
class Summary:
    """The result of a trial that has trained to its end."""

    env_steps: int
    steps_per_second: float
    policy_env_steps: int
    return_mean: float
    score: Score | None  # None where the return only ranks the trial
    stopped_by: StoppedBy | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class TrialReport:
    """What a trial has done since its last report. A summary or an error makes it the last."""

    events: tuple[Event, ...] = ()  # for the journal
    env_steps: int | None = None
    # The names of drafts in the trial's `Checkpoints`. `policy` is a new best one.
    checkpoint: str | None = None
    policy: str | None = None
    is_best_checkpoint: bool = False
    is_milestone: bool = False
    score: float | None = None  # the best periodic evaluation, and in the end the final score
    violation: float = 0.0  # of the constraints, on the same episodes
    curve_mean: float | None = None  # of the periodic evaluations
    standing: Standing | None = None
    # As in a `TrialRecord`, and the trial that saved the checkpoint that this one started from.
    lineage: tuple[list[Any], ...] = ()
    restored_from: str | None = None
    summary: Summary | None = None
    error: str | None = None
    is_disk_full: bool = False
    has_store_failed: bool = False

    @property
    def is_last(self) -> bool:
        return self.summary is not None or self.error is not None
