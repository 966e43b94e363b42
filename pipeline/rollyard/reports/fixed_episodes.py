"""Estimates over seeds that were all scored on the same episodes, as those from logs are.

More seeds do not average out the luck of those episodes, so it widens every interval.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean

from rollyard.core.scores import Interval, Score
from rollyard.reports.comparison import (
    Comparison,
    Estimate,
    Scores,
    compare_scores,
    estimate,
    verdict_of,
)

Reported = Mapping[int, Score]  # by seed


def estimate_of(values: Scores, scores: Reported) -> Estimate:
    """`estimate`, which it equals unless the `scores` have fixed episodes."""
    return _widened(estimate(_known(values, scores)), scores)


def comparison_of(
    best: Scores, baseline: Scores, of_best: Reported, of_baseline: Reported
) -> Comparison:
    """`compare_scores`. The two sides' luck is taken as unrelated, which errs on the safe side."""
    comparison = compare_scores(_known(best, of_best), _known(baseline, of_baseline))
    sides = _widened(comparison.best, of_best), _widened(comparison.baseline, of_baseline)
    margin = math.hypot(*(_margin(each.values()) for each in (of_best, of_baseline)))
    return with_lead_margin(replace(comparison, best=sides[0], baseline=sides[1]), margin)


def with_lead_margin(comparison: Comparison, margin: float) -> Comparison:
    if not margin or comparison.lead is None:
        return comparison
    interval = _wider(comparison.lead, comparison.lead_ci95, margin)
    return replace(
        comparison, lead_ci95=interval, verdict=comparison.verdict and verdict_of(interval, 0)
    )


def margin_of_lead(scores: Iterable[Score]) -> float:
    """That of the lead over `evaluation.baseline`."""
    return _half_width(
        each.lead_over_baseline_ci95 for each in scores if each.part.has_fixed_episodes
    )


def _known(values: Scores, scores: Reported) -> Scores:
    unknown = [seed for seed, score in scores.items() if score.return_mean is None]
    return {**values, **dict.fromkeys(unknown)}


def _widened(result: Estimate, scores: Reported) -> Estimate:
    if result.iqm is None and any(score.return_mean is None for score in scores.values()):
        return replace(result, scores={})
    if result.iqm is None or not (margin := _margin(scores.values())):
        return result
    return replace(result, ci95=_wider(result.iqm, result.ci95, margin))


def _margin(scores: Iterable[Score]) -> float:
    return _half_width(each.return_ci95 for each in scores if each.part.has_fixed_episodes)


def _half_width(intervals: Iterable[Interval | None]) -> float:
    return fmean([(each[1] - each[0]) / 2 for each in intervals if each] or [0.0])


def _wider(centre: float, interval: Interval | None, margin: float) -> Interval:
    low, high = interval or (centre, centre)
    return centre - math.hypot(centre - low, margin), centre + math.hypot(high - centre, margin)
