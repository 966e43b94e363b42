"""A reported score, and what a reader should be warned of beside it."""

from __future__ import annotations

from dataclasses import InitVar, asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from rollyard.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Interval = tuple[float, float]
_MOST_CURVES = 32
_OF_AGENTS = "agent_return_means", "opponent", "wins", "draws", "losses"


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


@dataclass(frozen=True)
class LanguageScore:
    """What a language model's `Score` measures, and what its completions are like.

    `policy` and `start` hold the same figures for the exported model and for the baseline, which is
    the starting model unless `baseline` names another.
    docs/language-evaluation.md explains each.
    """

    measure: str
    prompts: int
    is_model_labelled: bool
    policy: dict[str, float]
    start: dict[str, float]
    warnings: list[str]
    baseline: str | None = None


@dataclass(frozen=True)
class EpisodeScore:
    """With `meta`, the return of one of each task's episodes, over the held-out tasks."""

    return_mean: float
    return_ci95: Interval
    baseline_return_mean: float | None = None


@dataclass(frozen=True)
class Score:
    """`return_ci95` covers the variance between episodes, not between training seeds.

    `episodes_cut` counts the policy's episodes that had not ended at the step bound.
    `lead_over_baseline_ci95` is for the mean of the differences on each seed.
    `sampled` says whether the policy's actions were sampled, and not the most likely ones.
    With several agents, `agent_return_means` has each one's. Where they compete, `opponent` says
    whom the policy played, and `wins`, `draws` and `losses` add up to `episodes`.
    `scenarios` has a score for each of `evaluation.scenarios`, apart from any `failed_scenarios`.
    For a language model an episode is a held-out completion or example, the baseline is the
    starting model, and there is no random policy.
    With `meta` an episode is a whole task, and `adaptation` has the task's own episodes in order.
    """

    episodes: int
    return_mean: float
    return_ci95: Interval
    random_return_mean: float | None
    episode_length_mean: float
    episodes_cut: int
    baseline_return_mean: float | None = None
    lead_over_baseline_ci95: Interval | None = None
    sampled: bool = False
    objective: ObjectiveScore | None = field(default=None, hash=False)
    scenarios: dict[str, Score] = field(default_factory=dict, hash=False)
    failed_scenarios: dict[str, str] = field(default_factory=dict, hash=False)
    agent_return_means: dict[str, float] | None = field(default=None, hash=False)
    opponent: str | None = None
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    language: LanguageScore | None = field(default=None, hash=False)
    adaptation: list[EpisodeScore] | None = field(default=None, hash=False)
    # What `warnings` says about the episodes.
    remarks: list[str] = field(default_factory=list, hash=False, kw_only=True)
    # The "table" of episodes and the report's "examples". It is too large for the JSON and for
    # `repr`, so it is no field.
    _details: InitVar[dict[str, Any] | None] = None

    def __post_init__(self, _details: dict[str, Any] | None) -> None:
        object.__setattr__(self, "_details", _details)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each episode: its seed, return and length, and the sums of `info`."""
        import pandas as pd

        if "table" not in details_of(self):
            raise InputError("This score has no episodes with it. `rollyard.evaluate` gives them.")
        return pd.DataFrame(details_of(self)["table"])

    @property
    def warnings(self) -> list[str]:
        if self.language is not None:
            shortfall = _short_of_baseline(self)
            rival = "the baseline" if self.language.baseline else "the starting model"
            behind = [f"This model is {shortfall} {rival}."] if shortfall else []
            return behind + self.language.warnings
        found = []
        if shortfall := _short_of_random(self):
            found.append(f"This policy is {shortfall} acting at random.")
        if shortfall := _short_of_baseline(self):
            found.append(f"This policy is {shortfall} the baseline.")
        if self.objective is not None and self.objective.broken:
            found.append(f"This policy breaks a constraint: {'; '.join(self.objective.broken)}.")
        if self.opponent not in (None, "random") and self.return_ci95[0] == self.return_ci95[1]:
            found.append(
                "Every round had the same result. If neither the env nor a player draws anything "
                "at random, they were all the same games. `rollyard compare` varies the openings."
            )
        if self.episodes_cut:
            found.append(
                f"{self.episodes_cut} episodes had not ended and were cut short. "
                "Set max_episode_steps to give the env a time limit, or raise evaluation.max_steps."
            )
        return found + self.remarks + scenario_warnings(self, "This policy")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Score:
        plain = _with_intervals(fields)
        if plain.get("objective") is not None:
            plain["objective"] = ObjectiveScore(**_with_intervals(plain["objective"]))
        if plain.get("language") is not None:
            plain["language"] = LanguageScore(**plain["language"])
        if plain.get("adaptation") is not None:
            plain["adaptation"] = [EpisodeScore(**_with_intervals(e)) for e in plain["adaptation"]]
        scenarios = {name: cls.from_json(each) for name, each in plain.pop("scenarios", {}).items()}
        return cls(**plain, scenarios=scenarios)


@dataclass(frozen=True)
class ScoreOverSeeds(Score):
    """Each mean is an IQM over training seeds, and each interval covers the variance between them.

    `scores` are by seed. In a sweep, `lead_over_start_ci95` is over the starting settings.
    """

    scores: dict[int, float] = field(default_factory=dict, hash=False)
    lead_over_start_ci95: Interval | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Score:
        scores = {int(seed): score for seed, score in fields["scores"].items()}
        return super().from_json(fields | {"scores": scores})


def details_of(score: Score) -> dict[str, Any]:
    return vars(score).get("_details") or {}


def as_json(score: Score) -> dict[str, Any]:
    scenarios = {name: as_json(each) for name, each in score.scenarios.items()}
    elsewhere = *_OF_AGENTS, "language", "adaptation", "remarks"
    fields = {name: value for name, value in asdict(score).items() if name not in elsewhere}
    return fields | about_the_task(score) | {"scenarios": scenarios, "warnings": score.warnings}


def about_the_task(score: Score) -> dict[str, Any]:
    """The keys that a result's JSON has only with several agents, a language model or `meta`."""
    if score.adaptation is not None:
        return {"adaptation": list(map(asdict, score.adaptation))}
    if score.language is not None:
        return {"language": asdict(score.language)}
    return {name: getattr(score, name) for name in _OF_AGENTS} if score.agent_return_means else {}


def value_of(score: Score) -> float:
    """The number that ranks it, where higher is better: the objective, or else the return."""
    if score.objective is None:
        return score.return_mean
    return -score.objective.mean if score.objective.is_minimized else score.objective.mean


def baseline_value_of(score: Score) -> float | None:
    if score.objective is None or (mean := score.objective.baseline_mean) is None:
        return score.baseline_return_mean
    return -mean if score.objective.is_minimized else mean


def final_metrics(score: Score, prefix: str = "final") -> dict[str, float]:
    low, high = score.return_ci95
    values = {
        "return_mean": score.return_mean,
        "return_ci95_low": low,
        "return_ci95_high": high,
        "random_return_mean": score.random_return_mean,
        "baseline_return_mean": score.baseline_return_mean,
    }
    values |= {"wins": score.wins, "draws": score.draws, "losses": score.losses}
    values |= agent_metrics(score.agent_return_means or {})
    for number, episode in enumerate((score.adaptation or [])[:_MOST_CURVES], 1):
        values[f"episode/{number}/return_mean"] = episode.return_mean
    if score.language is not None:
        values |= score.language.policy
        values |= {f"start/{name}": value for name, value in score.language.start.items()}
    lead = score.lead_over_baseline_ci95
    if (objective := score.objective) is not None:
        values |= {"objective": objective.mean, "baseline_objective": objective.baseline_mean}
        values |= {f"constraint/{name}": mean for name, mean in objective.constraints.items()}
        lead = objective.lead_over_baseline_ci95
    if lead is not None:
        values |= {"lead_ci95_low": lead[0], "lead_ci95_high": lead[1]}
    metrics = {f"{prefix}/{name}": value for name, value in values.items() if value is not None}
    return metrics | scenario_metrics(score.scenarios)


def agent_metrics(means: dict[str, float], prefix: str = "") -> dict[str, float]:
    """A metric for each of the first agents' mean returns."""
    first = list(means.items())[:_MOST_CURVES]
    return {f"{prefix}agent/{agent}/return_mean": mean for agent, mean in first}


def scenario_metrics(scenarios: dict[str, Score]) -> dict[str, float]:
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
    found = []
    for name, there in score.scenarios.items():
        shortfall = short_of(there)
        if (
            shortfall
            and short_of(score) is None
            and not (score.objective and score.objective.baseline_broken)
        ):
            found.append(
                f"{subject} beats {rival} on the env that it was trained for, but is {shortfall} "
                f"that in the scenario {name}."
            )
        elif shortfall:
            found.append(f"{subject} is {shortfall} {rival} in the scenario {name}.")
        if there.objective is not None and there.objective.broken:
            broken = "; ".join(there.objective.broken)
            found.append(f"{subject} breaks a constraint in the scenario {name}: {broken}.")
        if there.episodes_cut:
            found.append(f"{there.episodes_cut} episodes of the scenario {name} were cut short.")
    for name, error in score.failed_scenarios.items():
        found.append(f"The scenario {name} has no score: {error}")
    return found


def _is_judged_by_return(score: Score) -> bool:
    objective = score.objective
    return objective is None or (objective.name == "return" and not objective.is_minimized)


def _short_of_random(score: Score) -> str | None:
    if score.random_return_mean is None or not _is_judged_by_return(score):
        return None
    low, high = score.return_ci95
    return _shortfall((low - score.random_return_mean, high - score.random_return_mean))


def _short_of_baseline(score: Score) -> str | None:
    if score.objective is None:
        return _shortfall(score.lead_over_baseline_ci95)
    if score.objective.baseline_broken:  # it is then no rival
        return None
    return _shortfall(score.objective.lead_over_baseline_ci95)


def _shortfall(lead: Interval | None) -> str | None:
    if lead is None or lead[0] > 0:
        return None
    return "worse than" if lead[1] < 0 else "not clearly better than"


def _with_intervals(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON holds an interval as a list."""
    return {k: tuple(v) if k.endswith("ci95") and v else v for k, v in fields.items()}
