"""How far the old policy did what a new one would do, and the importance weights that follow.

A row *agrees* with the new policy if it has the same choices. A continuous amount agrees by
degrees, through a Gaussian kernel (Kallus and Zhou, 2018, arXiv:1802.06037).
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from rollyard.data.tables.logs import Logs

FOLDS = 3
_MOST_ROWS = 30_000  # to fit a model on
_LEAST_LEAF = 20
# The least chance of agreeing that counts as support, where there are few options.
_LEAST_CHANCE = 0.01


class Overlap(NamedTuple):
    """A number for each row. Where it is not supported, `actions` has the logged one instead."""

    actions: np.ndarray
    ratios: np.ndarray  # the new policy's probability of the logged action, over the old one's
    chances: np.ndarray  # that the old policy agrees, as a share of the most that it could
    is_supported: np.ndarray
    agreement: np.ndarray  # from 0 to 1


def folds_of(logs: Logs) -> np.ndarray:
    """Each row's. A model is used only on the fold that it was not fitted on."""
    return (np.arange(len(logs.keys)) % FOLDS).repeat(logs.lengths)


def usual_actions(logs: Logs) -> np.ndarray:
    """[rows, outputs]: the old policy's mean action in states like each row's, encoded."""
    encoded = logs.layout.decoder.encoded(logs.steps.raw_actions)
    return cross_fitted_tree(logs.steps.features, encoded, folds_of(logs))


def cross_fitted_tree(inputs: np.ndarray, outputs: np.ndarray, folds: np.ndarray) -> np.ndarray:
    from sklearn.tree import DecisionTreeRegressor  # slow to import

    predicted = np.zeros(outputs.shape)
    for fold in np.unique(folds):
        rows = _fitting_rows(folds, fold)
        tree = DecisionTreeRegressor(min_samples_leaf=_LEAST_LEAF, random_state=0)
        own = tree.fit(inputs[rows], outputs[rows]).predict(inputs[folds == fold])
        predicted[folds == fold] = own.reshape(-1, *outputs.shape[1:])
    return predicted


def noise_of(logs: Logs) -> np.ndarray:
    """The deviation of each continuous action, around the old policy's usual one."""
    decoder = logs.layout.decoder
    if not decoder.num_continuous:
        return np.zeros(0)
    amounts = logs.steps.raw_actions[:, len(decoder.choices) :]
    errors = amounts - usual_actions(logs)[:, decoder.num_options :]
    return np.maximum(np.sqrt(np.square(errors).mean(axis=0)), 1e-3)


def overlap_of(logs: Logs, actions: np.ndarray, noise: np.ndarray) -> Overlap:
    decoder, logged = logs.layout.decoder, logs.steps.raw_actions
    choices, controls = len(decoder.choices), decoder.num_continuous
    is_known = ~np.isnan(actions).any(axis=1)
    actions = np.where(is_known[:, None], actions, logged)
    # Wider with more amounts, or no logged action would be near in all of them.
    width = 0.4 * math.sqrt(controls)
    bandwidths = width * noise
    distances = (logged - actions)[:, choices:] / bandwidths
    agreement = (logged == actions)[:, :choices].all(axis=1) * np.exp(-0.5 * (distances**2).sum(1))
    agreement = agreement * is_known
    inputs = np.hstack([logs.steps.features, logs.times()[:, None], decoder.encoded(actions)])
    expected = _expected(inputs, agreement, folds_of(logs))
    chances = is_known * expected / (width / math.hypot(width, 1)) ** controls
    is_supported = chances >= min(_LEAST_CHANCE, 0.05 / math.prod(decoder.choices.tolist()))
    ratios = agreement / np.maximum(expected, 1e-12)
    is_logged = ~np.isnan(logs.probabilities)
    exact = agreement / (logs.probabilities * _kernel_mass(logs, actions, bandwidths))
    ratios[is_logged] = exact[is_logged]
    # The mean of a true ratio is one. Only logged probabilities of choices are held to that.
    if (ratios[is_modelled := is_supported & (~is_logged | (controls > 0))]).any():
        ratios[is_modelled] /= ratios[is_modelled].mean()
    ratios[~is_supported], actions[~is_supported] = 1, logged[~is_supported]
    return Overlap(actions, ratios, chances, is_supported, agreement)


def _kernel_mass(logs: Logs, actions: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
    """The integral of the agreement over the amounts within their bounds, in the table's units."""
    decoder = logs.layout.decoder
    amounts = slice(len(decoder.choices), None)
    ends = decoder.to_raw_actions(np.array([decoder.scaling.low, decoder.scaling.high]))
    below, above = scipy.special.ndtr((ends[:, None, amounts] - actions[:, amounts]) / bandwidths)
    masses = (above - below) * math.sqrt(math.tau) * bandwidths * decoder.scaling.scale[amounts]
    return np.asarray(np.maximum(masses, 1e-30).prod(axis=1))


def _expected(inputs: np.ndarray, agreement: np.ndarray, folds: np.ndarray) -> np.ndarray:
    from sklearn.ensemble import HistGradientBoostingRegressor  # slow to import

    expected = np.zeros(len(agreement))
    for fold in np.unique(folds):
        rows = _fitting_rows(folds, fold)
        if np.ptp(agreement[rows]) < 1e-9:
            expected[folds == fold] = agreement[rows].mean()
            continue
        # With its logarithmic link, the Poisson loss tells a rare action from one never taken.
        model = HistGradientBoostingRegressor(
            loss="poisson",
            learning_rate=0.3,
            max_iter=25,
            max_leaf_nodes=8,
            min_samples_leaf=max(_LEAST_LEAF, round(math.sqrt(len(rows)))),
            l2_regularization=3.0,
            max_bins=63,
            early_stopping=False,
        )
        expected[folds == fold] = model.fit(inputs[rows], agreement[rows]).predict(
            inputs[folds == fold]
        )
    return expected.clip(max=1)


def _fitting_rows(folds: np.ndarray, fold: int) -> np.ndarray:
    rows = np.flatnonzero(folds != fold)
    if len(rows) > _MOST_ROWS:
        return np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False)
    return rows if len(rows) else np.arange(len(folds))
