"""Three estimates of a policy's return from the episodes of another.

Each gives a number for each episode, whose mean is the estimate.
Their spread gives the interval.
"""

import numpy as np

from rollyard.data.tables.logs import Logs
from rollyard.tasks.logs.fitted_q import ActionValues

_LEAST_RATIO = 1e-200


def effective_count(weights: np.ndarray) -> float:
    """How many equal weights would give as precise a mean (Kish, 1965)."""
    if not weights.any():
        return 0.0
    weights = weights / weights.max()
    return float(weights.sum() ** 2 / (weights @ weights))


def windowed_weights(logs: Logs, ratios: np.ndarray, least_count: int) -> tuple[np.ndarray, int]:
    """Each row's product of the last few ratios, and how many those are.

    With all of an episode's ratios so far, nearly every late weight would be zero, and an interval
    could not show the errors that go uncorrected there. The window grows while its weights are
    worth `least_count` decisions, so in large logs it spans the episode (Guo et al., 2017).
    """
    times, weights, window = logs.times(), ratios, 1
    while window <= times.max():
        longer = weights * np.where(times >= window, np.roll(ratios, window), 1)
        if effective_count(longer[times >= window]) < min(least_count, (times >= window).sum() / 2):
            break
        weights, window = longer, window + 1
    return weights, window


def direct(logs: Logs, values: ActionValues) -> np.ndarray:
    """What the fitted values say of each episode's first state."""
    return np.asarray(values.own[logs.times() == 0])


def doubly_robust(logs: Logs, values: ActionValues, weights: np.ndarray) -> np.ndarray:
    """The direct estimate, corrected by its weighted errors (Jiang and Li, 2016)."""
    later = np.where(logs.steps.ends, 0, np.roll(values.own, -1))
    errors = logs.steps.rewards + later - values.logged
    return np.asarray(direct(logs, values) + logs.sums(weights * errors))


def episode_weights(logs: Logs, ratios: np.ndarray) -> np.ndarray:
    """The product of each episode's ratios, up to a common factor."""
    logarithms = logs.sums(np.log(np.maximum(ratios, _LEAST_RATIO)))
    return np.where(logs.sums(ratios == 0) > 0, 0, np.exp(logarithms - logarithms.max()))


def self_normalized(logs: Logs, weights: np.ndarray) -> np.ndarray:
    """The weighted mean of the returns, plus each episode's influence on that mean."""
    mean = np.average(logs.returns, weights=weights)
    return np.asarray(mean + weights / weights.mean() * (logs.returns - mean))
