"""A journal's events and a run's settings as the metrics, tags and parameters of MLflow."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from rollyard.config.goals import EXTENDABLE
from rollyard.storage.journal import Event, end_among
from rollyard.tracking.mlflow_traces import log_traces

# One request's worth, so that a long backlog is not taken for one call that hangs.
_METRICS_AT_ONCE = 900

SAMPLES_FILE = "samples.json"
MAX_KEY = 250
MAX_PARAM = 6000
MAX_TAG = 5000


def log_events(
    client: MlflowClient,
    run_id: str,
    events: list[Event],
    tags: Mapping[str, str] = {},
    logged_steps: Mapping[str, int] = {},
) -> None:
    """Log only the points after `logged_steps`, since MLflow may be ahead of the journal."""
    metrics = [
        Metric(name, value, int(event["time"] * 1000), int(event["step"]))
        for event in events
        if event["kind"] == "metrics"
        for name, value in as_metrics(event["values"]).items()
        if event["step"] > logged_steps.get(name, -1)
    ]
    run_tags = [RunTag(*entry) for entry in (_tags_in(events) | dict(tags)).items()]
    for start in range(0, len(metrics) or 1, _METRICS_AT_ONCE):
        part = metrics[start : start + _METRICS_AT_ONCE]
        client.log_batch(run_id, part, tags=[] if start else run_tags, synchronous=True)
    samples = [
        {"step": event["step"]} | row
        for event in events
        if event["kind"] == "samples" and event["step"] > max(logged_steps.values(), default=-1)
        for row in event["rows"]
    ]
    if samples:  # MLflow adds them to the rows that the table has
        names = dict.fromkeys(name for row in samples for name in row if name != "messages")
        columns = {name: [row.get(name) for row in samples] for name in names}
        client.log_table(run_id, columns, SAMPLES_FILE)
        log_traces(client, run_id, samples)


def latest_steps(run: Run) -> dict[str, int]:
    return {metric.key: metric.step for metric in run.data.to_proto().metrics}


def log_params(client: MlflowClient, run_id: str, settings: dict[str, Any], is_new: bool) -> None:
    """Log only new parameters: MLflow refuses a change, and a resumed run's paths may differ."""
    known = {} if is_new else client.get_run(run_id).data.params
    untagged = {key: value for key, value in settings.items() if key != "tags"}  # they can change
    params = [Param(key, value) for key, value in as_params(untagged).items() if key not in known]
    extended = [
        RunTag(f"resumed.{key}", value)
        for key, value in as_params(untagged).items()
        if key in EXTENDABLE and known.get(key, value) != value
    ]
    client.log_batch(run_id, params=params, tags=extended, synchronous=True)


def _tags_in(events: list[Event]) -> dict[str, str]:
    tags = {name: fact for event in events for name, fact in event.get("facts", {}).items()}
    end = end_among(events) or {}
    if warnings := end.get("result", {}).get("warnings"):
        tags["warnings"] = "\n".join(warnings)[:MAX_TAG]
    if "stopped_by" in end.get("result", {}):
        tags["stopped_by"] = end["result"]["stopped_by"] or "steps"
    if "error" in end:
        tags["error"] = end["error"][-MAX_TAG:]
    return tags


def clean_key(key: str) -> str:
    """`key` if MLflow takes it. A changed key ends in a digest, so that two never become one."""
    parts = (re.sub(r"[^\w.\- ]", "_", part) for part in key.split("/"))
    cleaned = "/".join(part.lstrip(".") or "_" for part in parts)
    if cleaned == key and len(key) <= MAX_KEY:
        return key
    return f"{cleaned[: MAX_KEY - 7]}_{hashlib.sha256(key.encode()).hexdigest()[:6]}"


def as_metrics(values: Mapping[Any, Any]) -> dict[str, float]:
    """The numbers among `values`. Any other value is left out without an error."""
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
