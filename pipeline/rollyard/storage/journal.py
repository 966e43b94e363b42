"""The record of a run: one JSON object a line, only ever appended to.

{"kind": "metrics", "time": ..., "step": env steps, "values": {name: number}}
{"kind": "phase",   "time": ..., "text": what the run is doing, "facts": {name: text}}
{"kind": "notice",  "time": ..., "subject": what it is about, "text": for the user}
{"kind": "samples", "time": ..., "step": env steps, "rows": a language model's completions}
{"kind": "trial",   "time": ..., the fields of a `TrialRecord`; only in a sweep's journal}
{"kind": "rung" or "round", ...}: what a sweep's pruning or population has decided
{"kind": "resumed", "time": ...}: any end before this no longer stands
{"kind": "end",     "time": ..., "status": FINISHED | FAILED | KILLED, "result" or "error"}
"""

import json
import time
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

from rollyard.config.secrets import scrub
from rollyard.core.records import Event

FINISHED, FAILED, KILLED = "FINISHED", "FAILED", "KILLED"


def append(file: Path, *events: Event) -> None:
    lines = "".join(json.dumps({"time": time.time()} | event) + "\n" for event in events)
    with file.open("a+b") as stream:
        if stream.tell() > 0:  # a writer that was killed may have left half a line
            stream.seek(-1, 2)
            lines = lines if stream.read(1) == b"\n" else "\n" + lines
        stream.write(lines.encode())


def notice(text: str) -> Event:
    return {"kind": "notice", "text": text}


def scrubbed(events: list[Event], secrets: Collection[str]) -> list[Event]:
    """A notice may quote what the env gave, and a sample what the dataset holds."""

    def scrubbed_texts(values: dict[str, Any]) -> dict[str, Any]:
        return {k: scrub(v, secrets) if isinstance(v, str) else v for k, v in values.items()}

    def scrubbed_event(event: Event) -> Event:
        if event["kind"] == "samples":
            return event | {"rows": list(map(scrubbed_texts, event["rows"]))}
        if event["kind"] == "notice":
            return event | scrubbed_texts({k: event[k] for k in ("text", "subject") if k in event})
        return event

    return list(map(scrubbed_event, events))


def notices_in(events: list[Event]) -> list[str]:
    """The first text on each subject. A check and training may both find the same thing."""
    texts: dict[str, str] = {}
    for event in events:
        if event["kind"] == "notice":
            texts.setdefault(event.get("subject") or event["text"], event["text"])
    return list(dict.fromkeys(texts.values()))


class JournalReader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.offset = 0

    def read(self) -> list[Event]:
        """The whole lines written since the last call."""
        with self._file.open("rb") as stream:
            stream.seek(self.offset)
            text, newline, _ = stream.read().rpartition(b"\n")
        self.offset += len(text) + len(newline)
        events = []
        for line in text.splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue  # torn
        return events


def end_among(events: list[Event]) -> Event | None:
    """The first "end" event since the run was last resumed, if there is one."""
    end = None
    for event in events:
        if event["kind"] == "resumed":
            end = None
        elif event["kind"] == "end":
            end = end or event
    return end


def attempts_in(events: list[Event]) -> int:
    return 1 + sum(event["kind"] == "resumed" for event in events)


def seconds_spent(events: list[Event], started: float) -> float:
    """The seconds from the start until now, without the pauses before a resume."""
    pauses = (
        event["time"] - before["time"]
        for before, event in pairwise([{"time": started}, *events])
        if event["kind"] == "resumed"
    )
    return float(time.time() - started - sum(pauses))


class Frontier:
    """How far each metric has been recorded. What a restored run does over again is left out."""

    def __init__(self, events: list[Event]) -> None:
        self._steps: dict[str, int] = {}
        self.beyond(events)

    @property
    def env_steps(self) -> int:
        return max(self._steps.values(), default=0)

    def beyond(self, events: list[Event]) -> list[Event]:
        kept = []
        for event in events:
            if event["kind"] == "metrics":
                step, steps = event["step"], self._steps
                values = {k: v for k, v in event["values"].items() if step > steps.get(k, -1)}
                steps.update(dict.fromkeys(values, step))
                if values:
                    kept.append(event | {"values": values})
            elif event["kind"] != "samples" or event["step"] > self.env_steps:
                kept.append(event)
        return kept


def series(events: list[Event], name: str) -> list[tuple[int, float]]:
    """The (env steps, value) points of one metric."""
    rows = (event for event in events if event["kind"] == "metrics")
    return [(row["step"], row["values"][name]) for row in rows if name in row["values"]]
