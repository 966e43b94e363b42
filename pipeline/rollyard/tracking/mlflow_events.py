"""A journal's events and a run's settings as MLflow's metrics, tags and parameters."""

from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from rollyard.tracking.entries import as_metrics, as_params
from rollyard.tracking.journal import Event, end_among

# One request's worth, so that a long backlog is not taken for one call that hangs.
_METRICS_AT_ONCE = 900


def log_events(
    client: MlflowClient,
    run_id: str,
    events: list[Event],
    tags: Mapping[str, str] = {},
    beyond: Mapping[str, int] = {},
) -> None:
    """Only points `beyond` a metric's step. MLflow may be ahead of a journal that lost its end."""
    metrics = [
        Metric(name, value, int(event["time"] * 1000), int(event["step"]))
        for event in events
        if event["kind"] == "metrics"
        for name, value in as_metrics(event["values"]).items()
        if event["step"] > beyond.get(name, -1)
    ]
    run_tags = [RunTag(*entry) for entry in (_tags_in(events) | dict(tags)).items()]
    for start in range(0, len(metrics) or 1, _METRICS_AT_ONCE):
        part = metrics[start : start + _METRICS_AT_ONCE]
        client.log_batch(run_id, part, tags=[] if start else run_tags, synchronous=True)


def latest_steps(run: Run) -> dict[str, int]:
    return {metric.key: metric.step for metric in run.data.to_proto().metrics}


def log_params(client: MlflowClient, run_id: str, settings: dict[str, Any], is_new: bool) -> None:
    """A parameter cannot change, and those of a run that is found again may have: its paths."""
    known = {} if is_new else client.get_run(run_id).data.params
    params = [Param(key, value) for key, value in as_params(settings).items() if key not in known]
    client.log_batch(run_id, params=params, synchronous=True)


def _tags_in(events: list[Event]) -> dict[str, str]:
    tags = {name: fact for event in events for name, fact in event.get("facts", {}).items()}
    end = end_among(events) or {}
    if warnings := end.get("result", {}).get("warnings"):
        tags["warnings"] = "\n".join(warnings)[:5000]
    if "error" in end:
        tags["error"] = end["error"][-5000:]
    return tags
