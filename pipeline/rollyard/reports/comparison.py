"""Two sets of settings, each trained on several seeds, and which is better."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rollyard.core.scores import Interval
from rollyard.reports import statistics

MIN_SEEDS = 5

# By training seed. None for a run that failed.
Scores = Mapping[int, float | None]
Verdict = Literal["better", "worse", "unclear", "unchanged"]


@dataclass(frozen=True)
class Estimate:
    """The interquartile mean of the scores on `seeds` training seeds, and its 95% interval.

    A seed that failed counts as the worst. If more than a quarter did, `iqm` is None.
    """

    iqm: float | None
    ci95: Interval | None
    seeds: int
    scores: dict[int, float | None]

    @property
    def is_unknown(self) -> bool:
        """Whether logs cannot tell the scores. It then has none, and no `iqm`."""
        return not self.scores

    @property
    def seeds_failed(self) -> int:
        return list(self.scores.values()).count(None)


@dataclass(frozen=True)
class Comparison:
    """`lead` is the IQM of `best` less that of `baseline`, and `verdict` follows from its interval.

    There is no verdict with fewer than five seeds. "unchanged" means that nothing was changed.
    """

    best: Estimate
    baseline: Estimate
    lead: float | None
    lead_ci95: Interval | None
    probability_of_improvement: float
    verdict: Verdict | None

    @property
    def favors_baseline(self) -> bool:
        return self.verdict == "worse" or (self.best.iqm is None and self.baseline.iqm is not None)


def estimate(scores: Scores) -> Estimate:
    values = _filled(scores)
    if values is None:
        return Estimate(None, None, len(scores), dict(scores))
    interval = statistics.iqm_interval(values) if len(values) > 1 else None
    return Estimate(statistics.iqm(values), interval, len(scores), dict(scores))


def compare_scores(best: Scores, baseline: Scores) -> Comparison:
    estimates = estimate(best), estimate(baseline)
    first, second = _filled(best), _filled(baseline)
    probability = statistics.probability_of_improvement(
        _worst_if_failed(best), _worst_if_failed(baseline)
    )
    if first is None or second is None:
        return Comparison(*estimates, None, None, probability, None)
    fewest = min(len(first), len(second))
    interval, verdict = None, None
    if fewest > 1:
        interval = statistics.lead_interval(first, second, paired=best.keys() == baseline.keys())
    if interval and fewest >= MIN_SEEDS:
        verdict = verdict_of(interval, float(np.abs([*first, *second]).max()))
    return Comparison(
        *estimates,
        lead=statistics.iqm(first) - statistics.iqm(second),
        lead_ci95=interval,
        probability_of_improvement=probability,
        verdict=verdict,
    )


def verdict_of(lead: Interval, scale: float) -> Verdict:
    rounding = 1e-9 * scale
    return "better" if lead[0] > rounding else "worse" if lead[1] < -rounding else "unclear"


def _worst_if_failed(scores: Scores) -> np.ndarray:
    """The scores in the order of their seeds, with minus infinity for a failure."""
    return np.array([-np.inf if at is None else at for _, at in sorted(scores.items())], float)


def _filled(scores: Scores) -> np.ndarray | None:
    """The scores with each failure at the lowest one, or None if the IQM would count a failure."""
    values = _worst_if_failed(scores)
    failed = np.isneginf(values)
    return None if failed.sum() > len(values) // 4 else values.clip(values[~failed].min())
