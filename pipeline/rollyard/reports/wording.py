"""Numbers and verdicts in words, the same in the terminal, the report and MLflow."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollyard.reports.comparison import Comparison, Estimate


def number(value: float) -> str:
    """Four significant digits or so, whatever the reward scale."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:.4g}"


def count_of(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def of_interval(ends: tuple[float, float] | None) -> str:
    return f"95% interval {number(ends[0])} to {number(ends[1])}" if ends else "no interval"


def of_estimate(estimate: "Estimate") -> str:
    seeds = count_of(estimate.seeds, "seed")
    failed = estimate.seeds_failed
    if estimate.iqm is None:
        return f"none: it failed on {failed} of {seeds}"
    aside = f"; {failed} failed, counted as the worst" if failed else ""
    return f"{number(estimate.iqm)}  (IQM of {seeds}; {of_interval(estimate.ci95)}{aside})"


def of_lead(comparison: "Comparison") -> str | None:
    if comparison.lead is None:
        return None
    return (
        f"{number(comparison.lead)}  ({of_interval(comparison.lead_ci95)}; probability of "
        f"improvement {comparison.probability_of_improvement:.0%})"
    )


def of_confirmation(confirmation: "Comparison") -> list[tuple[str, str]]:
    """Lines of a label and a text."""
    lines = [("Starting", of_estimate(confirmation.baseline))]
    if confirmation.verdict != "unchanged":
        lines.append(("Chosen", of_estimate(confirmation.best)))
        if lead := of_lead(confirmation):
            lines.append(("Lead", lead))
    return lines


def of_baseline(over_baseline: "Comparison") -> tuple[str, str]:
    """A label and a text for `evaluation.baseline`, which is the comparison's baseline."""
    assert over_baseline.baseline.iqm is not None
    assert over_baseline.lead is not None
    return "Baseline", (
        f"{number(over_baseline.baseline.iqm)}  (on the same episodes; the policies' lead is "
        f"{number(over_baseline.lead)}, {of_interval(over_baseline.lead_ci95)})"
    )


def of_losing_to_baseline(over_baseline: "Comparison") -> str | None:
    if over_baseline.verdict == "worse":
        return "Over their seeds, these settings are worse than the baseline."
    if over_baseline.verdict == "unclear" or (over_baseline.lead or 0) <= 0:
        return "Over their seeds, these settings are not clearly better than the baseline."
    return None


def of_sweep(confirmation: "Comparison | None") -> str:
    if confirmation is None:
        return "No verdict: search.confirm_seeds is 0, so the best trial may only have been lucky."
    best, baseline = confirmation.best, confirmation.baseline
    if confirmation.verdict == "unchanged":
        return "Tuning did not help: the starting settings were the best that it found."
    failures = "".join(
        f" The {name} settings failed on {side.seeds_failed} of {count_of(side.seeds, 'new seed')}."
        for name, side in (("chosen", best), ("starting", baseline))
        if side.seeds_failed
    )
    if confirmation.favors_baseline:
        worse = "" if best.iqm is None else " On new seeds the chosen ones are worse."
        return f"Tuning did not help, so the starting settings are kept.{worse}{failures}"
    if confirmation.lead is None:
        return f"No verdict.{failures}"
    return {
        "better": "Tuning helped: on new seeds the chosen settings beat the starting ones.",
        "unclear": "Tuning did not clearly help: on new seeds the difference is within luck.",
        None: f"No verdict: that takes 5 seeds, and search.confirm_seeds is {best.seeds}.",
    }[confirmation.verdict] + failures


def of_pair(name: str, baseline: str, comparison: "Comparison") -> str:
    if comparison.verdict is None:
        fewest = min(comparison.best.seeds, comparison.baseline.seeds)
        why = "too many runs failed"
        if comparison.lead is not None:
            why = f"that takes 5 seeds of each, and there {'is' if fewest == 1 else 'are'} {fewest}"
        return f"No verdict on {name} against {baseline}: {why}."
    if comparison.verdict == "unclear":
        return f"The difference between {name} and {baseline} is within luck."
    return f"{name} is {comparison.verdict} than {baseline}."
