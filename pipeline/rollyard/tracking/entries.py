"""Nested values of any kind as the flat names, numbers and strings that MLflow accepts."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_KEY = 250
MAX_PARAM = 6000


def clean_key(key: str) -> str:
    """`key` if MLflow takes it. A changed key ends in a digest, so that two never become one."""
    parts = (re.sub(r"[^\w.\- ]", "_", part) for part in key.split("/"))
    cleaned = "/".join(part.lstrip(".") or "_" for part in parts)
    if cleaned == key and len(key) <= MAX_KEY:
        return key
    return f"{cleaned[: MAX_KEY - 7]}_{hashlib.sha256(key.encode()).hexdigest()[:6]}"


def as_metrics(values: Mapping[Any, Any]) -> dict[str, float]:
    """The numbers among `values`; what is not one is left out, and costs nothing else."""
    metrics = {}
    for key, value in _flatten(values, "/"):
        try:
            number = value.item() if hasattr(value, "item") else value
            if isinstance(number, int | float):
                metrics[key] = float(number)
        except (ValueError, OverflowError):  # an array of several numbers, an enormous integer
            continue
    return metrics


def as_params(values: Mapping[Any, Any]) -> dict[str, str]:
    params = {}
    for key, value in _flatten(values, "."):
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        params[key] = text if len(text) <= MAX_PARAM else text[: MAX_PARAM - 3] + "..."
    return params


def _flatten(values: Mapping[Any, Any], separator: str) -> Iterator[tuple[str, Any]]:
    seen: set[str] = set()
    pending = [(str(key), value) for key, value in values.items()]
    for name, value in pending:
        if isinstance(value, Mapping):
            pending += [(f"{name}{separator}{key}", item) for key, item in value.items()]
            continue
        while (key := clean_key(name)) in seen:  # {"a.b": 1} beside {"a": {"b": 2}}
            name += "'"
        seen.add(key)
        yield key, value
