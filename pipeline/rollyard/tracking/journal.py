"""The record of a run: one JSON object a line, only ever appended to.

{"kind": "metrics", "time": ..., "step": env steps, "values": {name: number}}
{"kind": "phase",   "time": ..., "text": what the run is doing, "facts": {name: text}}
{"kind": "notice",  "time": ..., "subject": what it is about, "text": for the user}
{"kind": "trial",   "time": ..., the fields of a `TrialRecord`; only in a sweep's journal}
{"kind": "end",     "time": ..., "status": FINISHED | FAILED | KILLED, "result" or "error"}
"""

import json
import time
from pathlib import Path
from typing import Any

Event = dict[str, Any]

FINISHED, FAILED, KILLED = "FINISHED", "FAILED", "KILLED"


def append(file: Path, *events: Event) -> None:
    lines = "".join(json.dumps({"time": time.time()} | event) + "\n" for event in events)
    with file.open("a+b") as stream:
        if stream.tell() > 0:  # a writer that was killed may have left half a line
            stream.seek(-1, 2)
            lines = lines if stream.read(1) == b"\n" else "\n" + lines
        stream.write(lines.encode())


class JournalReader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._offset = 0

    def read(self) -> list[Event]:
        """The whole lines written since the last call."""
        with self._file.open("rb") as stream:
            stream.seek(self._offset)
            text, newline, _ = stream.read().rpartition(b"\n")
        self._offset += len(text) + len(newline)
        events = []
        for line in text.splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue  # torn
        return events


def series(events: list[Event], name: str) -> list[tuple[int, float]]:
    """The (env steps, value) points of one metric."""
    rows = (event for event in events if event["kind"] == "metrics")
    return [(row["step"], row["values"][name]) for row in rows if name in row["values"]]
