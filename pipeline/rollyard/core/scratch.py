"""Temporary folders that do not stay for good when their process is killed.

Each has a file beside it, which its process keeps locked. The system frees that lock however the
process ends, and whoever next makes such a folder removes those whose lock is free.
"""

import contextlib
import fcntl
import os
import platform
import shutil
import tempfile
import weakref
from pathlib import Path

_LOCK_SUFFIX = ".rollyard-lock"


class Scratch:
    """The folder lasts to the end of a `with` block, or else as long as this object."""

    def __init__(self, prefix: str = "rollyard-", parent: str | None = None) -> None:
        _remove_abandoned(Path(parent or tempfile.gettempdir()))
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        lock = os.open(f"{self.path}{_LOCK_SUFFIX}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._end = weakref.finalize(self, _release, self.path, lock, os.getpid())
        with contextlib.suppress(OSError):  # without locks it stays unsigned, and is left alone
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.write(lock, _signature())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._end()


def _signature() -> bytes:
    """Some disks that several machines share keep each one's locks to itself."""
    return f"locked on {platform.node()}".encode()


def _release(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        _remove(folder)
    os.close(lock)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():  # or a later process tries again
        Path(f"{folder}{_LOCK_SUFFIX}").unlink(missing_ok=True)


def _remove_abandoned(parent: Path) -> None:
    for file in parent.glob(f"?*{_LOCK_SUFFIX}"):
        with contextlib.suppress(OSError):
            if file.lstat().st_uid != os.geteuid():
                continue
            with file.open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if lock.read() == _signature():
                    _remove(file.with_suffix(""))
