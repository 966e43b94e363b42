"""The one process that writes to MLflow. It follows the journal, so training never waits for it.

It leaves its reason on standard output if it has to give up.
"""

import importlib
import io
import os
import sys
import threading
import time
from pathlib import Path

from rollyard.experiment.secrets import scrub
from rollyard.tracking import journal
from rollyard.tracking.run_folder import RunFolder

BATCH_SECONDS = 5.0
# How long a store may stay out of reach after the run has ended.
PATIENCE_SECONDS = 30.0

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
    reasons = sys.stdout
    sys.stdout = sys.stderr = _Scrubbed(sys.stderr.buffer, "utf-8", line_buffering=True)
    run, uri = RunFolder(Path(run_path)), os.environ["MLFLOW_TRACKING_URI"]
    if run.kind == "train":  # a sweep leaves no core idle, and the writer would fall behind
        os.nice(5)
    try:
        follow(run, uri, launcher_gone)
    except Exception as error:
        print(scrub(f"{type(error).__name__}: {error}")[:1000], file=reasons)
        return 1
    return 0


def follow(run: RunFolder, uri: str, launcher_gone: threading.Event) -> None:
    # Only now: MLflow's loggers keep the stream that they find at import.
    from rollyard.tracking.mlflow_run import MlflowRun

    mlflow_run = MlflowRun(run, uri)
    for module in ("curve", "mlflow_model"):  # while there is time to spare
        importlib.import_module(f"rollyard.tracking.{module}")
    reader = journal.JournalReader(run.journal_file)
    pending: list[journal.Event] = []
    end, deadline, failing = None, float("inf"), False
    while True:
        if end is None:
            pending += _next_batch(reader, launcher_gone)
            end = next((event for event in pending if event["kind"] == "end"), None)
            deadline = time.monotonic() + PATIENCE_SECONDS if end else deadline
        try:
            mlflow_run.send(pending)
            pending, failing = [], False
            if end is not None:
                mlflow_run.finish(end)
                return
        except Exception as error:
            if time.monotonic() > deadline:
                raise
            if not failing:
                print(f"Cannot write to MLflow, and will keep trying: {error}")
            failing = True
            time.sleep(1)


def _next_batch(
    reader: journal.JournalReader, launcher_gone: threading.Event
) -> list[journal.Event]:
    """The events of the next few seconds, or up to the end of the run."""
    events: list[journal.Event] = []
    orphaned, until = launcher_gone.is_set(), time.monotonic() + BATCH_SECONDS
    while time.monotonic() < until:
        events += reader.read()
        if any(event["kind"] == "end" for event in events):
            return events
        time.sleep(0.2)
    if orphaned:  # and the driver has not closed the journal either
        events.append({"kind": "end", "time": time.time(), "status": journal.KILLED})
    return events
