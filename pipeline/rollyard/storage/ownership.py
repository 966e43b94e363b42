"""One command at a time works on a run's folder. The system frees its locks however it ends."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rollyard.core.errors import InputError

# The helpers of a command that was killed take up to about a minute to wind down.
_HELPER_SECONDS = 120


@contextlib.contextmanager
def owned(folder: Path, on_waiting: Callable[[], None] = lambda: None) -> Iterator[int]:
    """Returns a file descriptor for the command's helper processes to hold while they live."""
    if not os.access(folder, os.W_OK):
        raise InputError(
            f"{folder} cannot be written to, and a run goes on in its own folder. Make it "
            "writable, or copy the project to where you can write and resume there."
        )
    with (
        (folder / ".command.lock").open("ab") as command,
        (folder / ".helpers.lock").open("ab") as helpers,
    ):
        if not _locked(command):
            raise still_running(folder)
        deadline, is_first = time.monotonic() + _HELPER_SECONDS, True
        while not _locked(helpers):
            if time.monotonic() > deadline:
                raise still_running(folder)
            if is_first:
                on_waiting()
            is_first = False
            time.sleep(0.2)
        try:
            yield helpers.fileno()
        finally:
            for file in (command, helpers):  # a process that the env forked may hold them open
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)


def is_in_use(folder: Path) -> bool:
    """Looking does not keep a command from starting, since `owned` waits for this lock."""
    try:
        with (folder / ".helpers.lock").open("rb") as helpers:
            return not _locked(helpers, fcntl.LOCK_SH)
    except OSError:
        return False


def still_running(location: object) -> InputError:
    return InputError(f"{location} is still running. Wait for it to end, or stop it first.")


def _locked(file: IO[bytes], kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # this file system has no locks, which is no reason not to train
        pass
    return True
