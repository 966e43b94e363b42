"""Which searched settings decided how trials ranked."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from rollyard.experiment.space import is_number
from rollyard.tracking.trials import PRUNED, TrialRecord, value_text

MIN_TRIALS = 10


def importance(records: Sequence[TrialRecord], keys: Sequence[str]) -> dict[str, float] | None:
    """Each key's share of the variance in the trials' ranks, largest first. The rest is luck.

    A random forest predicts the ranks, and its shares are scaled by how well it predicts trials
    that it has not seen. Shares that must add up to one would find causes in pure noise.
    """
    if len(records) < MIN_TRIALS:
        return None
    from sklearn.ensemble import RandomForestRegressor  # slow to import

    # Re-runs are left out, and equal scores rank equal.
    standings = [
        (record.score is not None, record.status != PRUNED, record.score or 0) for record in records
    ]
    order = {standing: place for place, standing in enumerate(sorted(set(standings)))}
    if len(order) == 1:
        return dict.fromkeys(keys, 0.0)
    ranks = rankdata([order[standing] for standing in standings])
    columns = [_codes([record.settings.get(key) for record in records]) for key in keys]
    forest = RandomForestRegressor(min_samples_leaf=2, oob_score=True, random_state=0)
    forest.fit(np.transpose(columns), ranks)
    shares = forest.feature_importances_ * max(forest.oob_score_, 0)
    return dict(sorted(zip(keys, shares.tolist(), strict=True), key=lambda pair: -pair[1]))


def _codes(values: list[Any]) -> np.ndarray:
    ordered = values if all(map(is_number, values)) else [value_text(value) for value in values]
    return np.unique(ordered, return_inverse=True)[1]
