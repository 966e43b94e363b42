"""Seeing a run to its end.

Ray and MLflow each get a process of their own. They start side by side, their settings and their
chatter stay out of the caller's process, and the journal is all that connects them.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollyard.cluster.variables import driver_variables
from rollyard.errors import InputError, RunError
from rollyard.experiment.secrets import scrub
from rollyard.offline import MLFLOW_OFFLINE
from rollyard.sweep.child import Child
from rollyard.tracking import journal, writer
from rollyard.tracking.addresses import sqlite_file, store_under
from rollyard.tracking.files import is_full_disk
from rollyard.tracking.mirror import Mirror
from rollyard.tracking.run_folder import RunFolder

_POLL_SECONDS = 0.1
_DRIVER_EXIT_SECONDS = 30
# For a store that is slow but works. One that is down or hangs is given up by the writer itself.
_WRITER_EXIT_SECONDS = 300
_RESERVED_BYTES = 2**21

# Hears the journal's events, and {"kind": "started", "run_dir": ..., "past": the earlier events}.
Listener = Callable[[journal.Event], None]


@dataclass
class Supervisor:
    run: RunFolder
    tracking_uri: str
    lock: int
    mirror: Mirror | None
    listen: Listener

    def run_to_end(self, is_resumed: bool = False) -> None:
        run = self.run
        try:
            run.reserve_file.write_bytes(bytes(_RESERVED_BYTES))
            reader = journal.JournalReader(run.journal_file)
            self.listen(
                {"kind": "started", "run_dir": run.located(run.path), "past": reader.read()}
            )
            if is_resumed:
                journal.append(run.journal_file, {"kind": "resumed"})
            end = self._supervise(reader, is_resumed)
        except (OSError, InputError) as error:
            if not run.manifest_file.exists():
                raise RunError(
                    f"{run.path} was renamed, moved or deleted while the run was going, so the run "
                    "has stopped. If the folder still exists, give its new place to `rollyard "
                    "resume`."
                ) from None
            if not is_full_disk(error):
                raise
            end = {"status": journal.FAILED, "error": full_disk_text(run)}
        finally:
            run.reserve_file.unlink(missing_ok=True)
        if end.get("bad_input"):
            raise InputError(end["error"])
        if end["status"] != journal.FINISHED:
            cause = end.get("error", "The run was stopped.")
            raise RunError(f"{cause}\nLog: {run.located(run.log_file)}\n{self._what_is_kept()}")

    def catch_up(self) -> None:
        self.listen(journal.notice("This run has already finished. Bringing MLflow up to date."))
        tracker = self._start_writer()
        try:
            if reason := tracker.wait(None):
                raise RunError(self._behind(reason))
        finally:
            tracker.wait(0)

    def _supervise(self, reader: journal.JournalReader, is_resumed: bool) -> journal.Event:
        run, tracker, driver = self.run, self._start_writer(), None

        def check() -> None:
            if not (is_resumed or tracker.running or run.mlflow_ids() or run.end()):
                raise InputError(
                    f"tracking_uri: cannot record a run in {scrub(self.tracking_uri)}: "
                    f"{tracker.wait(0)}\nCheck that the store is up and can be written to, or set "
                    "another tracking_uri."
                )
            if self.mirror is not None and self.mirror.is_superseded:
                raise RunError("Another machine has resumed this run, so it is stopped here.")

        try:
            # A store of the user's is checked before Ray starts; ours is beside the run.
            is_ours = self.tracking_uri == store_under(run.storage)
            while not (is_ours or is_resumed or run.mlflow_ids()):
                check()
                time.sleep(_POLL_SECONDS)
            driver = Child("rollyard.sweep.driver", run, driver_variables(), self.lock)
            end = self._follow(reader, driver, check)
            self.listen({"kind": "phase", "text": "saving"})
            driver.wait(_DRIVER_EXIT_SECONDS)
            if reason := tracker.wait(_WRITER_EXIT_SECONDS):
                self.listen(journal.notice(self._behind(reason)))
        except BaseException as error:
            self._stop(driver, tracker, is_interrupted=not isinstance(error, Exception))
            raise
        finally:  # at once, after a second Ctrl-C
            for child in filter(None, (driver, tracker)):
                child.wait(0)
        return end

    def _stop(self, driver: Child | None, tracker: Child, is_interrupted: bool) -> None:
        self.listen({"kind": "phase", "text": "stopping"})
        if driver is not None:
            driver.dismiss()
            driver.wait(_DRIVER_EXIT_SECONDS)
        try:
            self._close_journal(journal.KILLED if is_interrupted else journal.FAILED)
        finally:
            tracker.dismiss()
            reason = tracker.wait(_WRITER_EXIT_SECONDS)
        if is_interrupted:
            for text in [self._behind(reason)] * bool(reason) + [self._what_is_kept()]:
                self.listen(journal.notice(text))

    def _start_writer(self) -> Child:
        variables = MLFLOW_OFFLINE | writer.VARIABLES | {"MLFLOW_TRACKING_URI": self.tracking_uri}
        return Child("rollyard.tracking.writer", self.run, variables, self.lock, replies=True)

    def _follow(
        self, reader: journal.JournalReader, driver: Child, check: Callable[[], None]
    ) -> journal.Event:
        while True:
            was_running = driver.running
            for event in reader.read():
                if event["kind"] == "end":
                    return event
                self.listen(event)
            if not was_running:
                text = f"Ray's driver died ({driver.wait(0)})."
                if shutil.disk_usage(self.run.path).free < _RESERVED_BYTES:
                    text = full_disk_text(self.run)
                self._close_journal(
                    journal.KILLED if driver.was_killed else journal.FAILED, error=text
                )
            check()
            time.sleep(_POLL_SECONDS)

    def _close_journal(self, status: str, **details: str) -> None:
        self.run.reserve_file.unlink(missing_ok=True)
        if self.run.end() is None:
            journal.append(self.run.journal_file, {"kind": "end", "status": status, **details})

    def _what_is_kept(self) -> str:
        run, kept = self.run, ""
        if run.policy_dir.is_dir():
            kept = f"The best policy so far is in {run.located(run.policy_dir)}\n"
        return f"{kept}To go on from here: {run.resume_command}"

    def _behind(self, reason: str | None) -> str:
        login = " Give any login that it needs in MLFLOW_TRACKING_URI."
        return (
            f"MLflow does not have all of this run ({reason}). The run's folder is complete."
            f"{login * (sqlite_file(self.tracking_uri) is None)} To catch up once the store is "
            f"back: {self.run.resume_command}"
        )


def full_disk_text(run: RunFolder) -> str:
    return (
        f"The disk is full: that of {run.path}, or else the one for temporary files. Free some "
        "space; the run can then be resumed from its last checkpoint."
    )
