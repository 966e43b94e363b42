"""Numbers and verdicts in words, the same in the terminal, the report and MLflow."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rollyard.config.goals import Objective, label_of
from rollyard.core.scores import (
    ObjectiveScore,
    Score,
    ScoreOverSeeds,
    cells_among,
    judged_by,
    return_of,
    value_of,
)
from rollyard.storage.journal import Event, series

if TYPE_CHECKING:
    from rollyard.reports.comparison import Comparison, Estimate

SAMPLED = "sampled from the policy's distribution, and not the most likely ones"
STOPS = {
    "target_return": "target_return was reached",
    "stop.patience": "the evaluations had stopped improving (stop.patience)",
    "stop.minutes": "its time was up (stop.minutes)",
    "curriculum": "the last stage of the curriculum was passed",
    "callback": "a callback stopped it",
    "optimum": "the policy is optimal",
}


def number(value: float) -> str:
    """Four significant digits or so, whatever the reward scale."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:.4g}"


def rate(steps_per_second: float) -> str:
    """A language model may take less than one step a second."""
    digits = ",.0f" if steps_per_second >= 10 else ".2g"
    return f"{steps_per_second:{digits}} steps/s"


def count_of(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def range_text(ends: tuple[float, float]) -> str:
    return f"{number(ends[0])} to {number(ends[1])}"


def interval_text(ends: tuple[float, float] | None) -> str:
    return f"95% interval {range_text(ends)}" if ends else "no interval"


def score_lines(score: Score) -> list[tuple[str, str]]:
    """Lines of a label and a text."""
    aside = f"{interval_text(score.return_ci95)}, over {score.episodes} episodes"
    lines = [("Score", f"{number(return_of(score))}  ({aside})")]
    if score.random_return_mean is not None:
        lines.append(("Random", f"{number(score.random_return_mean)}  (on the same seeds)"))
    if score.baseline_return_mean is not None and (lead := score.lead_over_baseline_ci95):
        aside = f"on the same seeds; the policy's lead is {range_text(lead)}"
        lines.append(("Baseline", f"{number(score.baseline_return_mean)}  ({aside})"))
    if score.objective is not None:
        lines.append(("Goal", _beside_rivals(score)))
        lines += bound_lines(score.objective)
    if score.sampled:
        lines.append(("Actions", SAMPLED))
    return score.part.reworded(score, lines) + score.part.lines()


def bound_lines(objective: ObjectiveScore) -> list[tuple[str, str]]:
    lines = []
    for name, bound in objective.bounds.items():
        aside = interval_text(objective.constraints_ci95[name])
        if (of_baseline := objective.baseline_constraints.get(name)) is not None:
            aside += f"; baseline {number(of_baseline)}"
        text = f"{name} is {number(objective.constraints[name])}, and must be {bound}  ({aside})"
        lines.append(("Bound", text))
    return lines


def training_lines(events: list[Event]) -> list[tuple[str, str]]:
    if not (shares := [share for _, share in series(events, "train/equal_groups")]):
        return []
    return [("Groups", f"{sum(shares) / len(shares):.0%} had equal rewards, and taught nothing")]


def scenario_lines(scenarios: Mapping[str, Score], grid: list[list[str]]) -> list[tuple[str, str]]:
    cells = sorted(cells_among(scenarios, grid), key=lambda name: value_of(scenarios[name]))
    named = (name for name in scenarios if name not in cells)
    lines = [("Scenario", f"{name}: {_beside_rivals(scenarios[name])}") for name in named]
    for end, name in {"best": cells[-1], "worst": cells[0]}.items() if cells else ():
        text = f"the {end} of {count_of(len(cells), 'cell')} is {name}"
        lines.append(("Grid", f"{text}: {_beside_rivals(scenarios[name])}"))
    return lines


def objective_lines(objective: Objective) -> list[tuple[str, str]]:
    """What the scores of a sweep are, where they are not returns."""
    if objective.is_the_return:
        return []
    text = f"scores are {'minus ' if objective.minimize else ''}{label_of(objective.measure)}"
    if bounds := [f"{label_of(name)} {bound}" for name, bound in objective.subject_to.items()]:
        text += f"; a run counts as failed unless {' and '.join(bounds)}"
    return [("Goal", text)]


def _beside_rivals(score: Score) -> str:
    """The objective, or else the return, with all that it can be compared to."""
    judged = judged_by(score)
    head = f"{judged.name} {number(judged.mean)}" if score.objective else number(judged.mean)
    others = {name: mean for name, mean in judged.constraints.items() if name != judged.name}
    # A chance's name ends in a number of its own.
    named = {
        f"{name} at" if name.startswith("chance ") else name: at for name, at in others.items()
    }
    bounded = "".join(f", with {name} {number(mean)}" for name, mean in named.items())
    parts = [interval_text(judged.ci95)]
    baseline, lead = judged.baseline_mean, judged.lead_over_baseline_ci95
    if isinstance(score, ScoreOverSeeds):
        parts.insert(0, f"IQM of {count_of(len(score.scores), 'seed')}")
    if baseline is not None and lead is not None:
        aside = ", which breaks a constraint" if judged.baseline_broken else ""
        parts.append(f"baseline {number(baseline)}{aside}; lead {range_text(lead)}")
    elif score.objective is None and score.random_return_mean is not None:
        parts.append(f"random {number(score.random_return_mean)}")
    if isinstance(score, ScoreOverSeeds) and score.lead_over_start_ci95:
        parts.append(f"lead over the starting settings {range_text(score.lead_over_start_ci95)}")
    return f"{head}  ({'; '.join(parts)}){bounded}"


def estimate_text(estimate: "Estimate") -> str:
    seeds = count_of(estimate.seeds, "seed")
    failed = estimate.seeds_failed
    if estimate.is_unknown:
        return f"cannot be told from the logs, on {seeds}"
    if estimate.iqm is None:
        return f"none: it failed on {failed} of {seeds}"
    aside = f"; {failed} failed, counted as the worst" if failed else ""
    return f"{number(estimate.iqm)}  (IQM of {seeds}; {interval_text(estimate.ci95)}{aside})"


def lead_lines(comparison: "Comparison", name: str, other: str) -> list[tuple[str, str]]:
    """The lead can be certain while single runs overlap, so each figure says what it compares."""
    if comparison.lead is None:
        return []
    lead = (
        f"{number(comparison.lead)}  ({interval_text(comparison.lead_ci95)}; the {name} IQM less "
        f"the {other} one, which decides the verdict)"
    )
    wins = (
        f"{comparison.probability_of_improvement:.0%}  (the probability of improvement: that one "
        f"{name} run beats one {other} run, each on any of its seeds)"
    )
    return [("Lead", lead), ("Wins", wins)]


def confirmation_lines(confirmation: "Comparison") -> list[tuple[str, str]]:
    """Lines of a label and a text."""
    lines = [("Starting", estimate_text(confirmation.baseline))]
    if confirmation.verdict != "unchanged":
        lines.append(("Chosen", estimate_text(confirmation.best)))
        lines += lead_lines(confirmation, "chosen", "starting")
    return lines


def baseline_line(over_baseline: "Comparison") -> tuple[str, str]:
    """A label and a text for `evaluation.baseline`, which is the comparison's baseline."""
    assert over_baseline.baseline.iqm is not None
    assert over_baseline.lead is not None
    return "Baseline", (
        f"{number(over_baseline.baseline.iqm)}  (on the same episodes; the policies' lead is "
        f"{number(over_baseline.lead)}, {interval_text(over_baseline.lead_ci95)})"
    )


def baseline_warning(over_baseline: "Comparison") -> str | None:
    if over_baseline.verdict == "worse":
        return "Over their seeds, these settings are worse than the baseline."
    if over_baseline.verdict == "unclear" or (over_baseline.lead or 0) <= 0:
        return "Over their seeds, these settings are not clearly better than the baseline."
    return None


def sweep_verdict(confirmation: "Comparison | None", has_constraints: bool = False) -> str:
    if confirmation is None:
        return "No verdict: search.confirm_seeds is 0, so the best trial may only have been lucky."
    best, baseline = confirmation.best, confirmation.baseline
    if best.is_unknown or baseline.is_unknown:
        kept = ", so the starting settings are kept" if confirmation.favors_baseline else ""
        return f"No verdict: the held-out episodes cannot tell how good the policies are{kept}."
    if confirmation.verdict == "unchanged":
        return "Tuning did not help: the starting settings were the best that it found."
    failed = "failed or broke a constraint" if has_constraints else "failed"
    failures = "".join(
        f" The {name} settings {failed} on {side.seeds_failed} of "
        f"{count_of(side.seeds, 'new seed')}."
        for name, side in (("chosen", best), ("starting", baseline))
        if side.seeds_failed
    )
    if confirmation.favors_baseline:
        worse = "" if best.iqm is None else " On new seeds the chosen ones are worse."
        return f"Tuning did not help, so the starting settings are kept.{worse}{failures}"
    if confirmation.lead is None:
        if has_constraints and best.iqm is not None and best.seeds >= 5:
            helped = "Tuning helped: on new seeds only the chosen settings meet the constraints."
            return helped + failures
        return f"No verdict.{failures}"
    return {
        "better": "Tuning helped: on new seeds the chosen settings beat the starting ones.",
        "unclear": "Tuning did not clearly help: on new seeds the difference is within luck.",
        None: f"No verdict: that takes 5 seeds, and search.confirm_seeds is {best.seeds}.",
    }[confirmation.verdict] + failures


def pair_verdict(name: str, baseline: str, comparison: "Comparison") -> str:
    if comparison.verdict is None:
        fewest = min(comparison.best.seeds, comparison.baseline.seeds)
        why = "too many runs failed"
        if comparison.best.is_unknown or comparison.baseline.is_unknown:
            why = "the logs cannot tell how good they are"
        if comparison.lead is not None:
            why = f"that takes 5 seeds of each, and there {'is' if fewest == 1 else 'are'} {fewest}"
        return f"No verdict on {name} against {baseline}: {why}."
    if comparison.verdict == "unclear":
        return f"The difference between {name} and {baseline} is within luck."
    return f"{name} is {comparison.verdict} than {baseline}."
