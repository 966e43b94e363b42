"""A language model's episodes as traces of MLflow, with a span for each message."""

import json
from collections.abc import Sequence
from typing import Any

from mlflow import MlflowClient

from rollyard.core.variables import variables_set

# Otherwise a thread of MLflow's sends them, which the process may not outlast.
_AT_ONCE = {"MLFLOW_ENABLE_ASYNC_TRACE_LOGGING": "false"}
_MOST_DELETED = 100  # in one request


def log_traces(client: MlflowClient, run_id: str, samples: Sequence[dict[str, Any]]) -> None:
    """MLflow sends a trace to MLFLOW_TRACKING_URI, whichever store the client has."""
    if not (episodes := [sample for sample in samples if "messages" in sample]):
        return
    experiment_id = client.get_run(run_id).info.experiment_id
    with variables_set(_AT_ONCE):
        for sample in episodes:
            _log_trace(client, experiment_id, run_id, sample)


def delete_traces(client: MlflowClient, experiment_id: str, run_id: str) -> None:
    while traces := client.search_traces(
        locations=[experiment_id], run_id=run_id, max_results=_MOST_DELETED, include_spans=False
    ):
        client.delete_traces(experiment_id, trace_ids=[trace.info.trace_id for trace in traces])


def _log_trace(
    client: MlflowClient, experiment_id: str, run_id: str, sample: dict[str, Any]
) -> None:
    """The spans have the order of the episode, and not its times."""
    messages, calls = json.loads(sample["messages"]), dict[str, Any]()
    first = next((at for at, each in enumerate(messages) if each["role"] == "assistant"), None)
    root = client.start_trace(
        "episode",
        "AGENT",
        {"messages": messages[:first]},
        tags={name: str(sample[name]) for name in ("step", "reward", "finished")},
        experiment_id=experiment_id,
        run_id=run_id,
    )
    for at in range(first or len(messages), len(messages)):
        message = messages[at]
        calls |= {call.get("id"): call["function"] for call in message.get("tool_calls", ())}
        name, kind, inputs, outputs = "env", "UNKNOWN", messages[at - 1], message["content"]
        if message["role"] == "assistant":
            name, kind, inputs = "model", "CHAT_MODEL", {"messages": [messages[at - 1]]}
            outputs = {"messages": [message]}
        elif call := calls.get(message.get("tool_call_id")):
            name, kind, inputs = call["name"][:100], "TOOL", call["arguments"]
        span = client.start_span(name, root.trace_id, root.span_id, kind, inputs)
        client.end_span(root.trace_id, span.span_id, outputs)
    client.end_trace(root.trace_id, {"messages": messages[first or len(messages) :]})
