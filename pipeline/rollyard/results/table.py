"""The ranked trials as rows, for a DataFrame, a CSV file and the report."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from rollyard.tracking.trials import TrialRecord, ranked, value_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def trial_rows(records: Iterable[TrialRecord], keys: Sequence[str]) -> list[dict[str, Any]]:
    """`keys` are the searched ones."""
    return [
        {
            "rank": rank,
            "trial": record.trial,
            "status": record.status,
            "rerun_score": record.rerun_score,
            "search_score": record.score,
            **{key: record.settings.get(key) for key in keys},
            "env_steps": record.env_steps,
            "seconds": round(record.seconds, 2),
            "device": record.device,
            "error": record.cause,
        }
        for rank, record in enumerate(ranked(records), 1)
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
