"""A reported score, and what a reader should be warned of beside it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from rollyard.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_LISTED_CELLS = 4

Interval = tuple[float, float]
Lines = list[tuple[str, str]]  # of a summary or a report: a label and a text


@dataclass(frozen=True)
class ObjectiveScore:
    """An experiment's own objective, on the episodes of a `Score`.

    A positive lead is a better one, also where the objective is minimised. `constraints` has the
    mean of each bounded measure, and `broken` a sentence for each bound that is not met.
    """

    name: str
    is_minimized: bool
    mean: float
    ci95: Interval
    constraints: dict[str, float]
    broken: list[str]
    baseline_mean: float | None = None
    lead_over_baseline_ci95: Interval | None = None
    baseline_broken: list[str] = field(default_factory=list)
    # These three have the keys of `constraints`.
    bounds: dict[str, str] = field(default_factory=dict)
    constraints_ci95: dict[str, Interval] = field(default_factory=dict)
    baseline_constraints: dict[str, float] = field(default_factory=dict)


class ReportTable(NamedTuple):
    heading: str
    explanation: str
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class ScorePart:
    """What one task adds to a `Score`. This class itself adds nothing.

    A subclass's fields are its keys in the score's JSON, and a stored score has that part if it
    has a value for the first of them.
    """

    # Whether every seed is scored on the same episodes, whose luck no number of seeds averages out.
    has_fixed_episodes: ClassVar[bool] = False
    explains_cuts: ClassVar[bool] = False  # whether its own warnings say why episodes were cut

    def metrics(self) -> dict[str, float | None]:
        return {}

    def warnings(self, score: Score) -> list[str]:
        return []

    def subject_and_baseline(self) -> tuple[str, str]:
        """What a warning calls the two."""
        return "This policy", "the baseline"

    def reworded(self, score: Score, usual: Lines) -> Lines:
        """The lines about the rest of the score, in the task's own words."""
        return usual

    def lines(self) -> Lines:
        """The lines that follow those about the rest of the score."""
        return []

    def tables(self) -> list[ReportTable]:
        return []

    @classmethod
    def over_seeds(cls, parts: Sequence[Self]) -> ScorePart:
        """The parts of several training seeds as one."""
        return ScorePart()


@dataclass(frozen=True)
class Score:
    """`return_ci95` covers the variance between episodes, not between training seeds.

    It and `return_mean` are None only where logs cannot tell them.
    `episodes_cut` counts the policy's episodes that had not ended at the step bound.
    `lead_over_baseline_ci95` is for the mean of the differences on each seed.
    `sampled` says whether the policy's actions were sampled, and not the most likely ones.
    `scenarios` has a score for each of `evaluation.scenarios`, apart from any `failed_scenarios`.
    `grid` has the axes of `evaluation.grid`. One entry of each, joined, names a further scenario.
    `part` has what only some tasks measure.
    """

    episodes: int
    return_mean: float | None
    return_ci95: Interval | None
    random_return_mean: float | None
    episode_length_mean: float
    episodes_cut: int
    baseline_return_mean: float | None = None
    lead_over_baseline_ci95: Interval | None = None
    sampled: bool = False
    objective: ObjectiveScore | None = field(default=None, hash=False)
    scenarios: dict[str, Self] = field(default_factory=dict, hash=False)
    failed_scenarios: dict[str, str] = field(default_factory=dict, hash=False)
    grid: list[list[str]] = field(default_factory=list, hash=False, kw_only=True)
    # What `warnings` says about the episodes.
    remarks: list[str] = field(default_factory=list, hash=False, kw_only=True)
    part: ScorePart = field(default=ScorePart(), hash=False, repr=False, kw_only=True)
    # The "table" of episodes and the report's "examples". It is too large for the JSON and for
    # `repr`, so it is no field.
    details: InitVar[dict[str, Any] | None] = field(default=None, kw_only=True)

    def __post_init__(self, details: dict[str, Any] | None) -> None:
        object.__setattr__(self, "details", details)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each episode: its seed, return and length, and the sums of `info`."""
        import pandas as pd

        if "table" not in details_of(self):
            raise InputError("This score has no episodes with it. `rollyard.evaluate` gives them.")
        return pd.DataFrame(details_of(self)["table"])

    @property
    def cells(self) -> dict[str, Self]:
        """The scenarios of the grid."""
        return {name: self.scenarios[name] for name in cells_among(self.scenarios, self.grid)}

    @property
    def named_scenarios(self) -> dict[str, Self]:
        cells = self.cells
        return {name: each for name, each in self.scenarios.items() if name not in cells}

    @property
    def warnings(self) -> list[str]:
        (subject, baseline), warnings = self.part.subject_and_baseline(), []
        if shortfall := _short_of_random(self):
            caveat = ", which need not keep the bounds" if judged_by(self).bounds else ""
            warnings.append(f"{subject} is {shortfall} acting at random{caveat}.")
        if shortfall := _short_of_baseline(self):
            warnings.append(f"{subject} is {shortfall} {baseline}.")
        if broken := "; ".join(judged_by(self).broken):
            warnings.append(f"{subject} breaks a constraint: {broken}.")
        warnings += self.part.warnings(self)
        if self.episodes_cut and not self.part.explains_cuts:
            warnings.append(
                f"{self.episodes_cut} episodes had not ended and were cut short. "
                "Set max_episode_steps to give the env a time limit, or raise evaluation.max_steps."
            )
        return warnings + self.remarks + scenario_warnings(self, subject)


@dataclass(frozen=True)
class ScoreOverSeeds(Score):
    """Each mean is an IQM over training seeds, and each interval covers the variance between them.

    `scores` are by seed. In a sweep, `lead_over_start_ci95` is over the starting settings.
    """

    scores: dict[int, float] = field(default_factory=dict, hash=False)
    lead_over_start_ci95: Interval | None = None


def cells_among(scenarios: Collection[str], grid: Sequence[Sequence[str]]) -> list[str]:
    return [name for name in map(" ".join, itertools.product(*grid)) if name in scenarios]


def details_of(score: Score) -> dict[str, Any]:
    return vars(score).get("details") or {}


def as_stored(score: Score) -> dict[str, Any]:
    """The score as a journal holds it."""
    kind = ScoreOverSeeds if isinstance(score, ScoreOverSeeds) else Score
    values = asdict(score)
    common = {each.name: values[each.name] for each in fields(kind) if each.name != "part"}
    scenarios = {name: as_stored(each) for name, each in score.scenarios.items()}
    return common | asdict(score.part) | {"scenarios": scenarios}


def as_json(score: Score) -> dict[str, Any]:
    """The score as a command prints it."""
    shown = as_stored(score)
    del shown["remarks"], shown["grid"]
    scenarios = {name: as_json(each) for name, each in score.scenarios.items()}
    return shown | {"scenarios": scenarios, "warnings": score.warnings}


def judged_by(score: Score) -> ObjectiveScore:
    """The score's objective, or else its return in that form, with NaN if that is unknown."""
    baseline = score.baseline_return_mean, score.lead_over_baseline_ci95
    interval = score.return_ci95 or (math.nan, math.nan)
    return score.objective or ObjectiveScore(
        "return", False, return_of(score), interval, {}, [], *baseline
    )


def return_of(score: Score) -> float:
    return math.nan if score.return_mean is None else score.return_mean


def value_of(score: Score) -> float:
    """The number that ranks it, where higher is better."""
    judged = judged_by(score)
    return -judged.mean if judged.is_minimized else judged.mean


def baseline_value_of(score: Score) -> float | None:
    mean = (judged := judged_by(score)).baseline_mean
    return -mean if judged.is_minimized and mean is not None else mean


def final_metrics(score: Score, prefix: str = "final") -> dict[str, float]:
    low, high = score.return_ci95 or (None, None)
    values = {
        "return_mean": score.return_mean,
        "return_ci95_low": low,
        "return_ci95_high": high,
        "random_return_mean": score.random_return_mean,
        "baseline_return_mean": score.baseline_return_mean,
    } | score.part.metrics()
    if (objective := score.objective) is not None:
        values |= {"objective": objective.mean, "baseline_objective": objective.baseline_mean}
        values |= {f"constraint/{name}": mean for name, mean in objective.constraints.items()}
        for name, ends in objective.constraints_ci95.items():
            values[f"constraint_ci95_low/{name}"], values[f"constraint_ci95_high/{name}"] = ends
        for name, mean in objective.baseline_constraints.items():
            values[f"baseline_constraint/{name}"] = mean
    if (lead := judged_by(score).lead_over_baseline_ci95) is not None:
        values |= {"lead_ci95_low": lead[0], "lead_ci95_high": lead[1]}
    metrics = {f"{prefix}/{name}": value for name, value in values.items() if value is not None}
    return metrics | scenario_metrics(score.scenarios)


def scenario_metrics(scenarios: Mapping[str, Score]) -> dict[str, float]:
    each = (final_metrics(there, f"scenario/{name}") for name, there in scenarios.items())
    return {key: value for metrics in each for key, value in metrics.items()}


def is_poor(score: Score) -> bool:
    """Whether the policy fails to beat a random one clearly, or loses to the baseline."""
    return _short_of_random(score) is not None or _short_of_baseline(score) == "worse than"


def scenario_warnings(score: Score, subject: str) -> list[str]:
    """Each scenario is compared with the baseline, or if there is none with random actions."""
    rival, short_of = "the baseline", _short_of_baseline
    if score.baseline_return_mean is None:
        rival, short_of = "acting at random", _short_of_random
    warnings = []
    for name, there in score.named_scenarios.items():
        shortfall = short_of(there)
        if shortfall and short_of(score) is None and not judged_by(score).baseline_broken:
            warnings.append(
                f"{subject} beats {rival} on the env that it was trained for, but is {shortfall} "
                f"that in the scenario {name}."
            )
        elif shortfall:
            warnings.append(f"{subject} is {shortfall} {rival} in the scenario {name}.")
        if broken := "; ".join(judged_by(there).broken):
            warnings.append(f"{subject} breaks a constraint in the scenario {name}: {broken}.")
        if there.episodes_cut:
            warnings.append(f"{there.episodes_cut} episodes of the scenario {name} were cut short.")
    cells = score.cells
    for what, is_so in (
        (f"is not clearly better than {rival}", short_of),
        ("breaks a constraint", lambda there: judged_by(there).broken),
        ("has episodes that were cut short", lambda there: there.episodes_cut),
    ):
        if names := [name for name, there in cells.items() if is_so(there)]:
            listed = "; ".join(names[:_LISTED_CELLS]) + "; and more" * (len(names) > _LISTED_CELLS)
            count = f"{len(names)} of the grid's {len(cells)} cells"
            warnings.append(f"{subject} {what} in {count}: {listed}.")
    for name, error in score.failed_scenarios.items():
        warnings.append(f"The scenario {name} has no score: {error}")
    return warnings


def _short_of_random(score: Score) -> str | None:
    judged = judged_by(score)
    if score.random_return_mean is None or judged.name != "return" or judged.is_minimized:
        return None
    low, high = judged.ci95
    return _shortfall((low - score.random_return_mean, high - score.random_return_mean))


def _short_of_baseline(score: Score) -> str | None:
    """A baseline that breaks a constraint is no rival."""
    judged = judged_by(score)
    return None if judged.baseline_broken else _shortfall(judged.lead_over_baseline_ci95)


def _shortfall(lead: Interval | None) -> str | None:
    if lead is None or lead[0] > 0:
        return None
    return "worse than" if lead[1] < 0 else "not clearly better than"
