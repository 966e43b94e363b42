"""The one process that writes to MLflow, from the journal, so that training never waits for it.

If the writer has to give up, it prints the reason on standard output.
"""

import contextlib
import importlib
import io
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from rollyard.config.secrets import scrub
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.tracking.addresses import sqlite_file

# How long a store may fail, or one call may hang, after the run has ended.
_PATIENCE_SECONDS = 30.0
# How long one call may take when the store is first opened, or a finished run is caught up.
_LONG_CALL_SECONDS = 120.0

BATCH_SECONDS = 5.0

VARIABLES = {
    # MLflow's own retries would block one call for minutes; the loop below does the retrying.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class Outage:
    """Decides how long to retry a store that fails or hangs, and warns of the outage once."""

    def __init__(self, run: RunFolder, uri: str) -> None:
        self._run, self._uri = run, scrub(uri)
        self._reader = journal.JournalReader(run.journal_file)
        self._reading, events = threading.Lock(), self._reader.read()
        self._is_catching_up = journal.end_among(events) is not None
        self._ended = time.monotonic() if self._is_catching_up else math.inf
        self._call_began = self._first_failure = math.inf
        self._has_warned = self._is_catching_up
        # A new run's store is checked at once. A resumed run goes on without it.
        self.is_checked = self._is_catching_up or journal.attempts_in(events) > 1

    @contextlib.contextmanager
    def timed(self, extra_seconds: float) -> Iterator[None]:
        """Wrap each call to the store in this."""
        self._call_began = time.monotonic() + extra_seconds
        try:
            yield
        finally:
            self._call_began = math.inf

    def is_worth_another_try(self, error: Exception) -> bool:
        self._first_failure = min(self._first_failure, now := time.monotonic())
        if self.is_checked:
            self._warn(f"{type(error).__name__}: {error}")
        # A slow store may first fail long after the run's end, so the wait counts from the later.
        waited = min(self._seconds_since_end(), now - self._first_failure)
        return self.is_checked and waited < _PATIENCE_SECONDS

    def watch(self, give_up: Callable[[str], None]) -> None:
        """Run this in a thread, since a database or an artifact store may never time out."""
        while True:
            time.sleep(0.5)
            hung = time.monotonic() - self._call_began
            if self.is_checked and hung > _PATIENCE_SECONDS:
                self._warn("it does not answer")
            if self._is_catching_up or not self.is_checked:
                is_over = hung > _LONG_CALL_SECONDS
            else:
                is_over = self._seconds_since_end() > _PATIENCE_SECONDS and hung > 10
            if is_over:
                give_up(f"no answer in {hung:.0f} s")

    def _seconds_since_end(self) -> float:
        with self._reading:
            if self._ended == math.inf and journal.end_among(self._reader.read()):
                self._ended = time.monotonic()
        return time.monotonic() - self._ended

    def _warn(self, reason: str) -> None:
        if self._has_warned or self._seconds_since_end() >= 0:
            return
        self._has_warned = True
        text = (
            f"Cannot write to MLflow at {self._uri} ({scrub(reason)[:200]}). Training goes on, "
            "and MLflow is caught up when it returns."
        )
        with contextlib.suppress(OSError):
            journal.append(self._run.journal_file, journal.notice(text))


class _Scrubbed(io.TextIOWrapper):
    def write(self, text: str) -> int:
        return super().write(scrub(text))


def main(run_path: str, launcher_gone: threading.Event) -> int:
    reasons, terminated = sys.stdout, threading.Event()
    sys.stdout = sys.stderr = _Scrubbed(sys.stderr.buffer, "utf-8", line_buffering=True)
    # A job or a service is stopped by a signal to all its processes, and this one has work left.
    signal.signal(signal.SIGTERM, lambda number, frame: terminated.set())
    run, uri = RunFolder(Path(run_path)), os.environ["MLFLOW_TRACKING_URI"]
    if run.kind == "train":  # a sweep leaves no core idle, and the writer would fall behind
        os.nice(5)

    def give_up(reason: str) -> NoReturn:
        try:
            print(scrub(reason)[:1000], file=reasons, flush=True)
        finally:
            os._exit(1)  # the main thread may be held in a call

    outage = Outage(run, uri)
    if sqlite_file(uri) is None:  # which has a timeout of its own
        threading.Thread(target=outage.watch, args=(give_up,), daemon=True).start()
    try:
        follow(run, uri, launcher_gone, outage, terminated)
    except Exception as error:
        give_up(f"{type(error).__name__}: {error}")
    return 0


def follow(
    run: RunFolder,
    uri: str,
    launcher_gone: threading.Event,
    outage: Outage | None = None,
    terminated: threading.Event | None = None,
) -> None:
    # Only now: MLflow's loggers keep the stream that they find at import.
    from rollyard.tracking.mlflow_run import MlflowRun

    outage, terminated = outage or Outage(run, uri), terminated or threading.Event()
    reader = journal.JournalReader(run.journal_file)
    mlflow_run, pending = None, reader.read()
    while True:
        end = journal.end_among(pending)
        try:
            if mlflow_run is None:
                mlflow_run = MlflowRun(run, uri, outage.timed)
                outage.is_checked = True
                for module in ("reports.report", "tracking.mlflow_model"):
                    importlib.import_module(f"rollyard.{module}")  # while there is time to spare
            if terminated.is_set() and end is None:  # SIGKILL may follow within seconds
                terminated.clear()
                mlflow_run.mark_killed()
            mlflow_run.send(pending)
            if end is not None:
                mlflow_run.finish(end)
                return
            pending = []
        except Exception as error:
            if not outage.is_worth_another_try(error):
                raise
            time.sleep(1)
        if end is None:
            pending += _next_batch(reader, launcher_gone, terminated)


def _next_batch(
    reader: journal.JournalReader, launcher_gone: threading.Event, terminated: threading.Event
) -> list[journal.Event]:
    """The events of the next few seconds, or up to the end of the run."""
    orphaned, until = launcher_gone.is_set(), time.monotonic() + BATCH_SECONDS
    events = reader.read()
    while not (journal.end_among(events) or time.monotonic() > until or terminated.wait(0.05)):
        events += reader.read()
    if orphaned and not journal.end_among(events):  # the driver has not closed the journal either
        events.append({"kind": "end", "time": time.time(), "status": journal.KILLED})
    return events
