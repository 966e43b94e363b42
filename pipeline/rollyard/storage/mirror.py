"""Keeping an object store's copy of a run's folder up to date, and fit to be resumed from."""

import contextlib
import json
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rollyard.core.errors import InputError, RunError
from rollyard.storage.bucket import Bucket
from rollyard.storage.ownership import still_running
from rollyard.storage.run_folder import JOURNAL_FILE, MANIFEST_FILE, RunFolder, resume_command

# In the store, this file names the writer and holds a count that rises while it lives. In the
# folder, it names the writer that last ran on this machine.
_LEASE = ".owner"
_BEAT_SECONDS, _SILENT_SECONDS = 3.0, 20.0
_PASS_SECONDS, _PATIENCE_SECONDS = 5.0, 30.0
_MOST_OPEN_FILES = 200


class Mirror:
    def __init__(self, run: RunFolder, bucket: Bucket) -> None:
        self._run, self._bucket = run, bucket
        self._owner = secrets.token_hex(8)
        self._sent: dict[str, tuple[int, int] | None] = {}  # the size and time that each had
        self._stopping = threading.Event()
        self.is_superseded = False

    def take_over(self, say: Callable[[str], None]) -> None:
        """Make the folder the newest copy there is, unless another machine is at work on it."""
        folder, bucket = self._run.path, self._bucket
        with bucket.explained("read"):
            lease, mine = _lease_in(self._bucket), folder / _LEASE
            was_mine = not lease or (mine.is_file() and mine.read_text() == lease["owner"])
            if not was_mine and lease["beat"] is not None:
                say("Waiting to be sure that no other machine is still at work on this run.")
                require_idle(bucket)
            names = [name for name in bucket.names() if name != _LEASE]
            if not (was_mine and self._run.manifest_file.is_file()):
                if MANIFEST_FILE not in names:
                    raise InputError(f"There is no run at {bucket.address}.")
                self._set_aside(say)
            missing = {name for name in names if not (folder / name).exists()}
            bucket.download(sorted(missing), folder)
        self._sent = dict.fromkeys(names)
        self._sent |= {name: stamp for name, stamp in self._files() if name in missing}

    def _set_aside(self, say: Callable[[str], None]) -> None:
        """An earlier copy here may hold work that the store never got."""
        if earlier := list(self._run.path.glob("[!.]*")):
            aside = Path(tempfile.mkdtemp(prefix=".earlier-", dir=self._run.path))
            for path in earlier:
                path.rename(aside / path.name)
            say(f"The run has gone on elsewhere. This machine's earlier copy is now in {aside}")

    @contextlib.contextmanager
    def running(self, warn: Callable[[str], None]) -> Iterator[None]:
        """The first pass is the check of the store. After it, nothing waits for it but the end."""
        with self._bucket.explained("write to"):
            self._write_lease(0)
            (self._run.path / _LEASE).write_text(self._owner)
            self.send()
        threads = [
            threading.Thread(target=self._beat, daemon=True),
            threading.Thread(target=self._send_often, args=(warn,), daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        except BaseException:
            if fault := self._finish(threads):
                warn(fault)
            raise
        if fault := self._finish(threads):
            raise RunError(fault)

    def send(self) -> None:
        """Whenever this is cut short, the store holds nothing that depends on what it lacks.

        A checkpoint depends on the journal's curve, a sweep's journal on its trials', and a journal
        on the policy. So each is noted before what it depends on, and sent after it. A checkpoint
        never changes and a journal only grows, so a note of the size is as good as a copy.
        """
        files, known = dict(self._files()), set(self._sent)
        with contextlib.ExitStack() as stack:
            noted = [each for each in self._changed() if _is_checkpoint(each[0])]
            opened = {}  # so that a quick run cannot delete each checkpoint before its turn
            for name, _ in noted[:_MOST_OPEN_FILES]:
                with contextlib.suppress(FileNotFoundError):
                    opened[name] = stack.enter_context((self._run.path / name).open("rb"))
            noted += [each for each in self._changed() if each[0] == JOURNAL_FILE]
            noted += [each for each in self._changed() if _is_trials_journal(each[0])]
            for name, stamp in self._changed():
                if not (_is_checkpoint(name) or _is_trials_journal(name) or name == JOURNAL_FILE):
                    self._upload(name, stamp, size=sys.maxsize)  # it may have been replaced since
            for name, stamp in reversed(noted):
                self._upload(name, stamp, stamp[0], opened.get(name))
        # Old checkpoints stay while the ones that replace them have not arrived.
        behind = {Path(name).parent for name in files.keys() - self._sent.keys()}
        for name in known - files.keys():
            if _is_checkpoint(name) and Path(name).parent not in behind:
                self._bucket.delete(name)
                del self._sent[name]

    def _files(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """The name, size and time of each file. Hidden ones are locks and drafts, and left out."""
        for folder, inner, names in os.walk(self._run.path):
            inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
            for path in (Path(folder, name) for name in names if not name.startswith(".")):
                with contextlib.suppress(FileNotFoundError):
                    state = path.stat()
                    name = path.relative_to(self._run.path).as_posix()
                    yield name, (state.st_size, state.st_mtime_ns)

    def _changed(self) -> list[tuple[str, tuple[int, int]]]:
        return [(name, stamp) for name, stamp in self._files() if self._sent.get(name) != stamp]

    def _upload(
        self, name: str, stamp: tuple[int, int], size: int, opened: IO[bytes] | None = None
    ) -> None:
        try:
            source = opened or (self._run.path / name).open("rb")
        except FileNotFoundError:
            return
        with source:
            size = min(size, os.fstat(source.fileno()).st_size)
            self._bucket.upload(name, source, size, has_checksums=_is_checkpoint(name))
        self._sent[name] = stamp

    def _send_often(self, warn: Callable[[str], None]) -> None:
        has_warned = False
        while not self._stopping.wait(_PASS_SECONDS):
            try:
                if self._is_mine():
                    self.send()
            except OSError as error:
                if not has_warned:
                    warn(
                        f"Cannot write to {self._bucket.address} ({self._bucket.reason(error)}). "
                        "Training goes on, and the store is caught up when it returns."
                    )
                has_warned = True

    def _beat(self) -> None:
        beat = 0
        while not self._stopping.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                if self._is_mine():
                    self._write_lease(beat := beat + 1)

    def _finish(self, threads: list[threading.Thread]) -> str | None:
        """What went wrong, if the store does not have everything."""
        self._stopping.set()
        for thread in threads:
            thread.join()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                if self._is_mine():
                    self.send()
                    self._write_lease(None)
                return None
            except OSError as error:
                if time.monotonic() > deadline:
                    return (
                        f"{self._bucket.address} does not have all of this run "
                        f"({self._bucket.reason(error)}). It is whole in {self._run.path}, on the "
                        f"machine that ran it. To send the rest from there: "
                        f"{resume_command(self._run.path)}"
                    )
                time.sleep(1)

    def _is_mine(self) -> bool:
        self.is_superseded |= _lease_in(self._bucket).get("owner", self._owner) != self._owner
        return not self.is_superseded

    def _write_lease(self, beat: int | None) -> None:
        self._bucket.write(_LEASE, json.dumps({"owner": self._owner, "beat": beat}).encode())


def require_idle(bucket: Bucket) -> None:
    """A lease counts while it changes. Its age says nothing, since two clocks may differ."""
    with bucket.explained("read"):
        deadline, lease = time.monotonic() + _SILENT_SECONDS, _lease_in(bucket)
        if lease.get("beat") is None:
            return
        while (now := _lease_in(bucket)) == lease and time.monotonic() < deadline:
            time.sleep(1)
    if now != lease and now.get("beat") is not None:
        raise still_running(bucket.address)


def is_leased(bucket: Bucket, folder: str) -> bool:
    """Whether a machine is at work on that run, or died while it was."""
    return _lease_in(bucket, f"{folder}/{_LEASE}").get("beat") is not None


def _lease_in(bucket: Bucket, name: str = _LEASE) -> dict[str, object]:
    return dict(json.loads(bucket.read(name) or b"{}"))


def _is_checkpoint(name: str) -> bool:
    return Path(name).parent.name == "checkpoints"


def _is_trials_journal(name: str) -> bool:
    return name.endswith(f"/{JOURNAL_FILE}")
