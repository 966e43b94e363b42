"""Which searched settings decided how trials ranked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from rollyard.experiment.space import is_number
from rollyard.tracking.trials import TrialRecord, value_text

_MIN_TRIALS = 10


class Importance(NamedTuple):
    """`shares` add up to one even in pure noise, so `explained` says how far to trust them."""

    shares: dict[str, float]  # by key, the largest first
    explained: float  # of the variance in the ranks of trials that the model has not seen


def importance(records: Sequence[TrialRecord], keys: Sequence[str]) -> Importance | str:
    """By a forest of trees that predicts the rank of a trial's score. Or why it cannot be told."""
    if len(records) < _MIN_TRIALS:
        return f"This takes at least {_MIN_TRIALS} trials."
    ranks = rankdata([-np.inf if record.score is None else record.score for record in records])
    if ranks.min() == ranks.max():
        return "All trials had the same score."
    from sklearn.ensemble import ExtraTreesRegressor  # slow to import

    columns = [_codes([record.settings.get(key) for record in records]) for key in keys]
    forest = ExtraTreesRegressor(min_samples_leaf=2, bootstrap=True, oob_score=True, random_state=0)
    forest.fit(np.transpose(columns), ranks)
    shares = zip(keys, forest.feature_importances_.tolist(), strict=True)
    return Importance(dict(sorted(shares, key=lambda pair: -pair[1])), max(forest.oob_score_, 0))


def _codes(values: list[Any]) -> np.ndarray:
    ordered = values if all(map(is_number, values)) else [value_text(value) for value in values]
    return np.unique(ordered, return_inverse=True)[1]
