"""The plain data that passes through the five interfaces."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from rollyard.config.schema import Experiment
    from rollyard.core.interfaces import Policy
    from rollyard.storage.journal import Event
    from rollyard.storage.provenance import Provenance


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


@dataclass
class Checked:
    """What checking a task has found."""

    experiment: Experiment  # with any settings that the check had to adjust
    notices: dict[str, str] = field(default_factory=dict)  # by subject
    env_processes: int = 1  # how many are worth starting on `Plan.idle_cores`
    provenance: Provenance | None = None
    sources: dict[str, bytes] = field(default_factory=dict)  # the text of `provenance.code`


@dataclass(frozen=True)
class Progress:
    """One point of a learning curve."""

    env_steps: int
    metrics: dict[str, float]
    notices: dict[str, str] = field(default_factory=dict)  # by subject; each is shown once
    is_optimal: bool = False  # the policy is the exact optimum, so training ends here


@dataclass(frozen=True)
class Evaluation:
    """`policy` is the one that was evaluated, set to act as it did then."""

    policy: Policy
    return_mean: float
    metrics: dict[str, float] = field(default_factory=dict)  # any others, under eval/
    cost: int = 0  # in steps


@dataclass(frozen=True)
class Score:
    """`return_ci95` covers the variance between episodes, not between training seeds.

    `episodes_cut` counts the policy's episodes that had not ended at the step bound.
    `lead_over_baseline_ci95` is for the mean of the differences on each seed.
    `sampled` says whether the policy's actions were sampled, and not the most likely ones.
    """

    episodes: int
    return_mean: float
    return_ci95: tuple[float, float]
    random_return_mean: float
    episode_length_mean: float
    episodes_cut: int
    baseline_return_mean: float | None = None
    lead_over_baseline_ci95: tuple[float, float] | None = None
    sampled: bool = False

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.return_ci95[0] <= self.random_return_mean:
            found.append("This policy is not clearly better than acting at random.")
        if (lead := self.lead_over_baseline_ci95) is not None and lead[0] <= 0:
            verdict = "worse than" if lead[1] < 0 else "not clearly better than"
            found.append(f"This policy is {verdict} the baseline.")
        if self.episodes_cut:
            found.append(
                f"{self.episodes_cut} episodes had not ended and were cut short. "
                "Set max_episode_steps to give the env a time limit."
            )
        return found

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Score:
        plain: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()
        }
        return cls(**plain)


def is_poor(score: Score) -> bool:
    """Whether the policy fails to beat a random one clearly, or loses to the baseline."""
    lead = score.lead_over_baseline_ci95
    return score.return_ci95[0] <= score.random_return_mean or (lead is not None and lead[1] < 0)


@dataclass(frozen=True)
class TrialRole:
    """What a sweep asks of a trial. The time limits affect when it reports, never its results."""

    is_reported: bool = True  # otherwise its score only ranks it
    compared_at: tuple[int, ...] = ()  # the env steps at which a sweep compares it with others
    saves_milestones: bool = True
    checkpoint_seconds: float | None = 60.0  # save after this long, even between milestones
    report_seconds: float = 0.5


class Standing(NamedTuple):
    """A trial's periodic evaluations, up to one of the steps of `TrialRole.compared_at`."""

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


@dataclass(frozen=True)
class TrialReport:
    """What a trial has done since its last report. A summary or an error makes it the last."""

    events: tuple[Event, ...] = ()  # for the journal
    env_steps: int | None = None
    # The names of drafts in the trial's `CheckpointStore`. `policy` is a new best one.
    checkpoint: str | None = None
    policy: str | None = None
    is_best_checkpoint: bool = False
    is_milestone: bool = False
    score: float | None = None  # the best periodic evaluation, and in the end the final score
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
