"""The one process that writes to MLflow. It follows the journal, so training never waits for it.

It leaves its reason on standard output if it has to give up.
"""

import importlib
import io
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from rollyard.experiment.secrets import scrub
from rollyard.tracking import journal
from rollyard.tracking.addresses import sqlite_file
from rollyard.tracking.outage import Outage
from rollyard.tracking.run_folder import RunFolder

BATCH_SECONDS = 5.0

VARIABLES = {
    # MLflow's own retries would block one call for minutes; the loop below does the retrying.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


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
    view, pending = None, reader.read()
    while True:
        end = journal.end_among(pending)
        try:
            if view is None:
                view = MlflowRun(run, uri, outage.timed)
                outage.is_checked = True
                for module in ("curve", "mlflow_model"):  # while there is time to spare
                    importlib.import_module(f"rollyard.tracking.{module}")
            if terminated.is_set() and end is None:  # SIGKILL may follow within seconds
                terminated.clear()
                view.mark_killed()
            view.send(pending)
            if end is not None:
                view.finish(end)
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
    while not (journal.end_among(events) or time.monotonic() > until or terminated.wait(0.2)):
        events += reader.read()
    if orphaned and not journal.end_among(events):  # the driver has not closed the journal either
        events.append({"kind": "end", "time": time.time(), "status": journal.KILLED})
    return events
