"""A search's ranked trials as rows, and which settings decided their ranks."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.config.distributions import is_number
from rollyard.core.records import merit
from rollyard.storage.trials import TrialRecord, ranked, value_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_MIN_TRIALS = 10


def trial_rows(records: Iterable[TrialRecord], keys: Sequence[str]) -> list[dict[str, Any]]:
    """`keys` are the searched ones."""
    best_first = ranked(records)
    has_violations = any(record.violation for record in best_first)
    return [
        {
            "rank": rank,
            "trial": record.trial,
            "status": record.status,
            "rerun_score": record.rerun_score,
            "search_score": record.score,
            **({"meets_constraints": not record.violation} if has_violations else {}),
            **{key: record.settings.get(key) for key in keys},
            "env_steps": record.env_steps,
            "seconds": round(record.seconds, 2),
            "device": record.device,
            "error": record.cause,
        }
        for rank, record in enumerate(best_first, 1)
    ]


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    stream = io.StringIO()
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    csv.writer(stream).writerows([_cell(value) for value in line] for line in lines)
    return stream.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet shows text that starts with an apostrophe, and does not run it."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" \n").startswith(_FORMULA_STARTS) else value
    return value_text(value) if isinstance(value, list | dict) else value


class Importance(NamedTuple):
    """`shares` add up to one even in pure noise, so `explained` says how far to trust them."""

    shares: dict[str, float]  # by key, the largest first
    explained: float  # of the variance in the ranks of trials that the model has not seen


def importance(records: Sequence[TrialRecord], keys: Sequence[str]) -> Importance | str:
    """Estimate it with a forest of trees that predicts a trial's rank, or say why that fails."""
    if len(records) < _MIN_TRIALS:
        return f"This takes at least {_MIN_TRIALS} trials."
    from scipy.stats import rankdata
    from sklearn.ensemble import ExtraTreesRegressor  # both are slow to import

    ranks = rankdata([-np.inf if r.score is None else merit(r.score, r.violation) for r in records])
    if ranks.min() == ranks.max():
        return "All trials had the same score."

    columns = [_codes([record.settings.get(key) for record in records]) for key in keys]
    forest = ExtraTreesRegressor(min_samples_leaf=2, bootstrap=True, oob_score=True, random_state=0)
    forest.fit(np.transpose(columns), ranks)
    shares = zip(keys, forest.feature_importances_.tolist(), strict=True)
    return Importance(dict(sorted(shares, key=lambda pair: -pair[1])), max(forest.oob_score_, 0))


def _codes(values: list[Any]) -> np.ndarray:
    ordered = values if all(map(is_number, values)) else [value_text(value) for value in values]
    return np.unique(ordered, return_inverse=True)[1]
