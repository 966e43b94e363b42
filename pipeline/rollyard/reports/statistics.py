"""The interquartile mean (IQM) over training seeds, and intervals that hold with few of them.

Agarwal et al. (2021) propose the IQM and the probability of improvement. Their bootstrap needs many
runs, so the intervals are those of Tukey and McLaughlin (1963) and Yuen (1974) for trimmed means.
`scipy.stats` has some of these, but importing it would add most of a second to every command.
"""

import math

import numpy as np
import scipy  # it imports `special` on first use, which most commands never make

from rollyard.core.scores import Interval

_TAIL = 0.025


def iqm(scores: np.ndarray) -> float:
    """The mean without the lowest and the highest quarter, each rounded down."""
    cut = len(scores) // 4
    return float(np.sort(scores)[cut : len(scores) - cut].mean())


def iqm_interval(scores: np.ndarray) -> Interval:
    """A 95% interval from two or more scores.

    Tukey and McLaughlin's alone covers only about two times in three where seeds either solve a
    task or fail at it, since the middle half may all be of one kind. So the margin is at least
    Student's, and the interval holds the sign test's.
    """
    count, centre = len(scores), iqm(scores)
    margin = max(
        _margin(_squared_error(_winsorized(scores)), _kept(count) - 1),
        _margin(scores.var(ddof=1) / count, count - 1),
    )
    skipped = int((scipy.special.bdtr(np.arange(1, count), count, 0.5) <= _TAIL).sum())
    ordered = np.sort(scores).tolist()
    return min(centre - margin, ordered[skipped]), max(centre + margin, ordered[-1 - skipped])


def mean_interval(samples: np.ndarray, groups: np.ndarray | None = None) -> Interval:
    """Student's 95% interval for the mean of two or more samples, such as episodes.

    Samples with the same number in `groups` may depend on each other. The margin is then at least
    the cluster-robust one of Liang and Zeger (1986), which counts each group as one observation.
    """
    count, mean = len(samples), float(samples.mean())
    margin = _margin(samples.var(ddof=1) / count, count - 1)
    if groups is not None and (kinds := len(np.unique(groups))) > 1:
        squares = (np.bincount(groups, samples - mean) ** 2).sum()
        margin = max(margin, _margin(squares / count**2 * kinds / (kinds - 1), kinds - 1))
    return mean - margin, mean + margin


def share_interval(share: float, count: int) -> Interval:
    """Wilson's 95% interval. Unlike Student's, it has a width even if every case succeeds."""
    z = float(scipy.special.ndtri(1 - _TAIL))
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    margin = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return min(max(centre - margin, 0.0), share), max(min(centre + margin, 1.0), share)


def lead_interval(first: np.ndarray, second: np.ndarray, paired: bool) -> Interval:
    """Yuen's 95% interval for `iqm(first) - iqm(second)`.

    `paired`: both hold the same seeds in the same order, so the luck that they share cancels.
    """
    if paired:
        variance = _squared_error(_winsorized(first) - _winsorized(second))
        freedom = float(_kept(len(first)) - 1)
    else:
        parts = [(_squared_error(_winsorized(side)), _kept(len(side))) for side in (first, second)]
        variance = sum(part for part, _ in parts)
        shares = sum((part / variance) ** 2 / (kept - 1) for part, kept in parts) if variance else 1
        freedom = 1 / shares
    lead, margin = iqm(first) - iqm(second), _margin(variance, freedom)
    return lead - margin, lead + margin


def probability_of_improvement(first: np.ndarray, second: np.ndarray) -> float:
    """The probability that a run of `first` beats a run of `second`. A tie counts half."""
    rows = first[:, None]
    return float((rows > second).mean() + (rows == second).mean() / 2)


def _kept(count: int) -> int:
    return count - 2 * (count // 4)


def _winsorized(scores: np.ndarray) -> np.ndarray:
    """The scores, with each one that the IQM leaves out moved to the nearest that it keeps."""
    ordered, cut = np.sort(scores), len(scores) // 4
    return scores.clip(ordered[cut], ordered[-1 - cut])


def _squared_error(winsorized: np.ndarray) -> float:
    kept = _kept(len(winsorized))
    return float(((winsorized - winsorized.mean()) ** 2).sum()) / (kept * (kept - 1))


def _margin(variance: float, freedom: float) -> float:
    return float(scipy.special.stdtrit(freedom, 1 - _TAIL)) * math.sqrt(variance)
