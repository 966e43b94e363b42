"""Reaching a run's disk, and writing so that neither a crash nor a full disk leaves half a file."""

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

# Linux's AT_FDCWD and RENAME_EXCHANGE.
_HERE, _RENAME_EXCHANGE = -100, 2

Result = TypeVar("Result")


class Disk:
    """The disk that holds a run's folder. A subclass reaches it from another machine."""

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run `function` in a process that sees the disk."""
        return function(*arguments)

    def open(self, file: Path, mode: Literal["rb", "wb"]) -> IO[bytes]:
        return file.open(mode)

    def fetch_folder(self, folder: Path, local: Path) -> None:
        for name in self.call(files_under, folder):
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            with self.open(folder / name, "rb") as source, (local / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)


def files_under(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]


def write_whole(file: Path, content: bytes) -> None:
    """A reader sees the old content or the new."""
    draft = file.with_name(f".{file.name}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def written_together(folder: Path, outdated: Collection[str] = ()) -> Iterator[Path]:
    """Yields a draft, whose files all reach `folder` at once, or none.

    The folder's other files stay, apart from those that are named as `outdated`.
    """
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        yield draft
        # `shutil.copytree` would turn a full disk's error into text.
        for path in sorted(folder.rglob("*")):
            kept = draft / path.relative_to(folder)
            if path.is_dir() and not path.is_symlink():
                kept.mkdir(exist_ok=True)
            elif not (kept.exists() or str(path.relative_to(folder)) in outdated):
                shutil.copy2(path, kept, follow_symlinks=False)
        _swap(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _swap(draft: Path, folder: Path) -> None:
    """In one step where the file system can. Elsewhere the folder is gone for a moment."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_HERE, bytes(draft), _HERE, bytes(folder), _RENAME_EXCHANGE) == 0:
        return
    old = folder.with_name(f".{folder.name}.old")
    if folder.is_dir():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def sync(file: Path) -> None:
    with file.open("ab") as stream:
        os.fsync(stream.fileno())


def is_full_disk(error: BaseException | None) -> bool:
    """Whether a full disk is the cause of `error`, however it has been wrapped."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        error = error.__cause__ or error.__context__
    return False
