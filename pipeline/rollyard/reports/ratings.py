"""Elo ratings from the results of a tournament, by the model of Bradley and Terry (1952)."""

import math

import numpy as np
import scipy

# A lead of 400 points means odds of ten to one.
_POINTS = 400 / math.log(10)
# Each pair is taken to have had this much of a win, a draw and a loss, so that a rating is finite
# and has an interval even where every game ended the same way.
_PRIOR = 0.5
_DRAWS, _NEWTON_STEPS = 1000, 25


def ratings_with_intervals(results: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ratings, whose mean is 0, and their [players, 2] 95% intervals.

    `results` is [players, players, 3]: how often the first won, drew and lost against the second.
    The intervals come from drawing each pair's shares of the three from their Dirichlet posterior.
    """
    counts, rng = results + _PRIOR, np.random.default_rng(0)
    games = counts.sum(axis=2) * (1 - np.eye(len(results)))
    posterior_counts = rng.gamma(counts, size=(_DRAWS, *counts.shape))
    samples = [_fitted(games, _shares(each)) for each in posterior_counts]
    return _fitted(games, _shares(counts)), np.quantile(samples, [0.025, 0.975], axis=0).T


def _shares(counts: np.ndarray) -> np.ndarray:
    """Of the points between each pair, from the upper triangle alone. A draw is half a point."""
    upper = np.triu((counts[..., 0] + counts[..., 1] / 2) / counts.sum(axis=2), 1)
    shares: np.ndarray = upper + np.tril(1 - upper.T, -1)
    return shares


def _fitted(games: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The most likely ratings, by Newton's method."""
    strengths = np.zeros(len(games))
    for _ in range(_NEWTON_STEPS):
        expected = scipy.special.expit(strengths[:, None] - strengths)
        gradient = (games * (shares - expected)).sum(axis=1)
        curvature = games * expected * (1 - expected)
        # Adding 1 everywhere holds the mean at 0, which the results say nothing about.
        step = np.linalg.solve(np.diag(curvature.sum(axis=1)) - curvature + 1, gradient)
        strengths += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-6:
            break
    return _POINTS * strengths
