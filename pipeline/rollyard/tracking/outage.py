"""How long the writer bears with an MLflow store that fails or hangs, and its one warning."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from rollyard.experiment.secrets import scrub
from rollyard.tracking import journal
from rollyard.tracking.run_folder import RunFolder

# For a store that fails after the run has ended, and for one call that hangs then.
_PATIENCE_SECONDS = 30.0
# For one call where nothing else is waiting: to open the store, or to catch a finished run up.
_LONG_CALL_SECONDS = 120.0


class Outage:
    def __init__(self, run: RunFolder, uri: str) -> None:
        self._run, self._uri = run, scrub(uri)
        self._reader = journal.JournalReader(run.journal_file)
        self._reading, events = threading.Lock(), self._reader.read()
        self._is_catching_up = journal.end_among(events) is not None
        self._ended = time.monotonic() if self._is_catching_up else math.inf
        self._call_began = math.inf
        self._has_warned = self._is_catching_up
        # A new run's store is checked at once. A resumed run goes on without it.
        self.is_checked = self._is_catching_up or journal.attempts_in(events) > 1

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Around each call to the store."""
        self._call_began = time.monotonic()
        try:
            yield
        finally:
            self._call_began = math.inf

    def is_worth_another_try(self, error: Exception) -> bool:
        if self.is_checked:
            self._warn(f"{type(error).__name__}: {error}")
        return self.is_checked and self._seconds_since_end() < _PATIENCE_SECONDS

    def watch(self, give_up: Callable[[str], None]) -> None:
        """In a thread, since a database or an artifact store may never time out."""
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
