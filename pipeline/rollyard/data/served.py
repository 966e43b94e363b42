"""The log that `rollyard serve --log` writes, and reading it as a sheet.

Each server appends to a file of its own, with a line of JSON for each record. The first line names
the columns. A decision's id is its file's name and its offset there, so any server on the folder
can check an id, with nothing in memory.
"""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollyard.config.places import SERVED_SUFFIX
from rollyard.core.errors import InputError
from rollyard.data.columns import MASK
from rollyard.data.sheet import Sheet
from rollyard.environment.spaces.layout import EVERYTHING
from rollyard.storage import migrations

FORMAT_VERSION, _VERSION_KEY = 1, "rollyard_served_version"
_ID = re.compile(r"(?P<file>\d{8}-\d{6}-[0-9a-f]{8})-(?P<offset>\d{1,15})", re.ASCII)
_PARTS = "episode", "step", "reward", "probability", "terminated"
MASK_COLUMN = "allowed actions"  # of a policy that speaks a table's language
_MOST_LOST = 0.05


class DecisionLog:
    """`columns` has those keys of the setting `columns` that describe the cells of a decision."""

    def __init__(self, folder: Path, columns: dict[str, Any]) -> None:
        self._folder = folder
        self._name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for file in folder.glob(f"*{SERVED_SUFFIX}"):
                _require_same_columns(file, next(_records(file), None), columns)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
            self._file, self._size = os.open(self._path(self._name), flags, 0o600), 0
            self._append({_VERSION_KEY: FORMAT_VERSION, "columns": columns})
        except OSError as error:
            raise InputError(f"--log: cannot write in {folder}: {error.strerror}.") from None

    def add_decision(
        self, cells: dict[str, Any], probability: float | None, session: str | None, starts: bool
    ) -> str:
        """Returns its id once it is on the disk. `starts` is for the first step of an episode."""
        decision = {"id": f"{self._name}-{self._size}", "time": time.time(), "cells": cells}
        self._append(decision | {"probability": probability, "session": session, "starts": starts})
        return str(decision["id"])

    def has_decision(self, name: str) -> bool:
        if (parts := _ID.fullmatch(name)) is None or not (
            file := self._path(parts["file"])
        ).is_file():
            return False
        start = f'{{"id": "{name}", '.encode()
        with file.open("rb") as stream:
            stream.seek(int(parts["offset"]))
            return stream.read(len(start)) == start

    def add_reward(self, name: str, reward: float, terminated: bool) -> None:
        self._append({"for": name, "time": time.time(), "reward": reward, "terminated": terminated})

    def end_session(self, session: str) -> None:
        self._append({"time": time.time(), "session": session})

    def close(self) -> None:
        os.close(self._file)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{SERVED_SUFFIX}"

    def _append(self, record: dict[str, Any]) -> None:
        line, written = (json.dumps(record, allow_nan=False) + "\n").encode(), 0
        try:
            while written < len(line):
                written += os.write(self._file, line[written:])
            os.fsync(self._file)
        except OSError:
            os.ftruncate(self._file, self._size)
            raise
        self._size += len(line)


def read_served(files: Sequence[Path], most_rows: int) -> Sheet | None:
    """The decisions in the order of their times. Returns None if there are too many."""
    columns, decisions, rewards = dict[str, Any](), list[dict[str, Any]](), list[dict[str, Any]]()
    for file in files:
        if (header := next(records := _records(file), None)) is None:
            continue
        columns = columns or header["columns"]
        _require_same_columns(file, header, columns)
        for record in records:
            (rewards if "for" in record else decisions).append(record)
            if len(decisions) > most_rows:
                return None
    events = sorted(decisions, key=lambda record: record["time"])
    decisions = [record for record in events if "id" in record]
    latest = {record["for"]: record for record in sorted(rewards, key=lambda each: each["time"])}
    names = list(dict.fromkeys(name for each in decisions for name in each["cells"]))
    # A decision that came with no mask allowed everything.
    absent = {name: True for name in names if name.startswith(MASK[0])} | {MASK_COLUMN: EVERYTHING}
    table: dict[str, Sequence[Any]] = {
        name: [each["cells"].get(name, absent.get(name)) for each in decisions] for name in names
    }
    # A table may have observed a column of its own with one of these names.
    own = {part: f"served {part}" if part in map(str.lower, names) else part for part in _PARTS}
    table |= dict(zip(own.values(), zip(*_outcomes(events, latest), strict=True), strict=False))
    arrays = [(name, _as_column(cells)) for name, cells in table.items()]
    sheet = Sheet(files[0].parent, arrays, [each["id"] for each in decisions], "decision")
    sheet.declared = columns | own | {"mask": MASK_COLUMN if MASK_COLUMN in names else None}
    return sheet


def answered_rows(has_reward: np.ndarray) -> np.ndarray:
    """Which decisions are in order: those with a reward, the newest, and any few that lost theirs.

    If many lack one, rewards may have been sent only for successes, which would mislead.
    """
    waiting_from = len(has_reward) - int(has_reward[::-1].argmax()) if has_reward.any() else 0
    is_lost = ~has_reward & (np.arange(len(has_reward)) < waiting_from)
    return ~is_lost | (is_lost.sum() <= _MOST_LOST * waiting_from)


def _outcomes(
    events: list[dict[str, Any]], rewards: dict[str, dict[str, Any]]
) -> Iterator[tuple[Any, ...]]:
    """Each decision's `_PARTS`. An episode has the name of its first decision."""
    open_episodes: dict[str, tuple[str, int]] = {}
    for decision in events:
        if "id" not in decision:  # the session was ended
            open_episodes.pop(decision["session"], None)
            continue
        session, outcome = decision["session"], rewards.get(decision["id"], {})
        episode, step = open_episodes.pop(session, (decision["id"], 0))
        if decision["starts"]:
            episode, step = decision["id"], 0
        terminated = session is None or outcome.get("terminated", False)
        if not terminated:
            open_episodes[session] = episode, step + 1
        yield episode, step, outcome.get("reward"), decision["probability"], terminated


def _as_column(cells: Sequence[Any]) -> pa.ChunkedArray:
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {int, float}:
        return pa.chunked_array([cells], pa.float64())
    return pa.chunked_array([["" if cell is None else str(cell) for cell in cells]], pa.string())


def _records(file: Path) -> Iterator[dict[str, Any]]:
    with file.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if not line.endswith(b"\n"):  # its server was killed, and never gave that answer
                return
            try:
                yield json.loads(line)
            except ValueError:
                raise InputError(f"{file}, line {number} is damaged. Take that line out.") from None


def _require_same_columns(
    file: Path, header: dict[str, Any] | None, columns: dict[str, Any]
) -> None:
    if header is None:
        return
    migrations.require_known_version(header[_VERSION_KEY], FORMAT_VERSION, file)
    if any(header["columns"][key] != columns[key] for key in ("observation", "action")):
        raise InputError(
            f"{file} is the log of a policy with other columns. Give each such policy a folder of "
            "its own."
        )
