"""What an estimate from logs adds to a score."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rollyard.core.scores import Interval, Lines, ReportTable, Score, ScorePart
from rollyard.reports.wording import count_of, interval_text, number, range_text

_NAMES = {
    "doubly_robust": "doubly robust",
    "importance_sampling": "self-normalised importance sampling",
    "fitted_q": "fitted Q evaluation",
}
_ESTIMATED = (
    "The old policy's probabilities are estimated from the observed columns. If its decisions also "
    "depended on anything else, this estimate may be wrong by any amount."
)


@dataclass(frozen=True)
class EstimatorValue:
    mean: float | None
    ci95: Interval | None


@dataclass(frozen=True)
class LogsScore:
    """docs/estimates.md explains each field."""

    logged_return_mean: float | None
    probabilities: str  # "logged", "estimated" or "partly estimated"
    cannot_tell: str | None  # why not, and what to log next
    baseline: str | None = None  # the rule, unless the baseline is the policy that made the logs
    estimates: dict[str, EstimatorValue] = field(default_factory=dict)
    effective_episodes: float = 0.0
    effective_decisions: float = 0.0
    window: int = 0
    unsupported_share: float | None = None
    differing_share: float | None = None
    overlap: list[dict[str, Any]] = field(default_factory=list)
    actions: list[dict[str, Any]] = field(default_factory=list)
    differences: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class LogsPart(ScorePart):
    logs: LogsScore

    has_fixed_episodes: ClassVar[bool] = True

    def metrics(self) -> dict[str, float | None]:
        names = "effective_episodes", "unsupported_share", "differing_share"
        return {f"logs/{name}": getattr(self.logs, name) for name in names}

    def warnings(self, score: Score) -> list[str]:
        if self.logs.cannot_tell:
            return [f"The logs cannot tell how good this policy is: {self.logs.cannot_tell}"]
        return [] if self.logs.probabilities == "logged" else [_ESTIMATED]

    def subject_and_baseline(self) -> tuple[str, str]:
        return "This policy", "the baseline" if self.logs.baseline else "the policy of the logs"

    def reworded(self, score: Score, usual: Lines) -> Lines:
        held_out = count_of(score.episodes, "held-out episode")
        lines = [("Score", f"cannot be told from {held_out}")]
        if score.return_mean is not None:
            aside = f"estimated from {held_out}; {interval_text(score.return_ci95)}"
            lines = [("Score", f"{number(score.return_mean)}  ({aside})")]
        if score.baseline_return_mean is not None:
            aside = f"estimated for {self.logs.baseline}" if self.logs.baseline else "as logged"
            if score.lead_over_baseline_ci95 is not None:
                aside += f"; the policy's lead is {range_text(score.lead_over_baseline_ci95)}"
            lines.append(("Baseline", f"{number(score.baseline_return_mean)}  ({aside})"))
        return lines + [line for line in usual if line[0] == "Actions"]

    def lines(self) -> Lines:
        logs = self.logs
        if logs.unsupported_share is None:
            return []
        return [
            ("Differs", f"from the logged action in {logs.differing_share:.0%} of the decisions"),
            (
                "Support",
                f"{logs.unsupported_share:.1%} of its decisions have none; the logs are worth "
                f"{logs.effective_decisions:,.0f} of its decisions, and "
                f"{count_of(round(logs.effective_episodes), 'whole episode')}",
            ),
        ]

    def tables(self) -> list[ReportTable]:
        logs = self.logs
        estimates = [
            {
                "estimator": _NAMES[name],
                "return": "none" if each.mean is None else number(each.mean),
                "95% interval": range_text(each.ci95) if each.ci95 else "none",
            }
            for name, each in logs.estimates.items()
        ]
        tables = [
            ReportTable(
                "The estimates",
                (
                    "None of these can be trusted here. "
                    if logs.cannot_tell
                    else "The first is the score. "
                )
                + "The last one's interval covers the starting states, and not the model's errors.",
                estimates,
            ),
            ReportTable(
                "Overlap",
                "How likely the old policy was to do what this one does. An estimate is only as "
                "precise as its rarest decisions allow.",
                logs.overlap,
            ),
            ReportTable("Actions", "What was done, and what this policy would do.", logs.actions),
            ReportTable(
                "Where the policy differs",
                "The held-out decisions, in groups where the policy acts much alike.",
                logs.differences,
            ),
        ]
        return [table for table in tables if table.rows]

    @classmethod
    def over_seeds(cls, parts: Sequence["LogsPart"]) -> ScorePart:
        """That of the first seed, whose policy is exported."""
        return parts[0]
