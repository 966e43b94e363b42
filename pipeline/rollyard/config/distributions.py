"""Reading one distribution, as `search.space` and `randomize` write it."""

import difflib
from typing import Any

from rollyard.config.fields import unquoted

_KINDS = "uniform", "log_uniform", "int_uniform", "choice"
# What Tune and Optuna call them.
_OTHER_NAMES = {"grid_search": "choice", "categorical": "choice", "randint": "int_uniform"}
_MAX_OPTIONS = 1000


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def read_distribution(entry: Any) -> tuple[str, list[Any]]:
    if not (isinstance(entry, dict) and len(entry) == 1):
        raise ValueError(
            "expected one of {choice: [A, B, ...]}, {uniform: [LOW, HIGH]}, "
            "{log_uniform: [LOW, HIGH]} or {int_uniform: [LOW, HIGH]}"
        )
    ((name, values),) = entry.items()
    if (kind := str(name).lower()) not in _KINDS:
        near = _OTHER_NAMES.get(kind) or next(iter(difflib.get_close_matches(kind, _KINDS)), None)
        fix = f"Did you mean {near}?" if near else f"There are {', '.join(_KINDS)}"
        raise ValueError(f"unknown distribution {name}. {fix}")
    if kind == "choice":
        if not (isinstance(values, list) and 1 <= len(values) <= _MAX_OPTIONS):
            raise ValueError(f"choice takes a list of 1 to {_MAX_OPTIONS:,} values")
        return kind, values
    ends = [unquoted(end) for end in values] if isinstance(values, list) else []
    if len(ends) != 2 or not all(is_number(end) and abs(end) < 1e100 for end in ends):
        raise ValueError(f"{kind} takes two finite numbers, as [LOW, HIGH]")
    if ends[0] >= ends[1]:
        raise ValueError("the first number must be below the second. For one value, use a choice")
    if kind == "log_uniform" and ends[0] < 1e-100:
        raise ValueError("log_uniform needs a LOW above 0. To reach 0, use a choice")
    if kind == "int_uniform" and any(end % 1 for end in ends):
        raise ValueError("int_uniform takes whole numbers. For others, use uniform")
    return kind, [int(end) if kind == "int_uniform" else end for end in ends]
