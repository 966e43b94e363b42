"""Writing so that neither a crash nor a full disk leaves half a file."""

import ctypes
import errno
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

# Linux's AT_FDCWD and RENAME_EXCHANGE.
_HERE, _RENAME_EXCHANGE = -100, 2


def write_whole(file: Path, content: bytes, is_synced: bool = False) -> None:
    """A reader sees the old content or the new. `is_synced`: even after a power cut."""
    draft = file.with_name(f".{file.name}.draft")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            if is_synced:
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """The folder gets all of `files` at once, or none. Whatever else it holds stays in it."""
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        # `shutil.copytree` would turn a full disk's error into text.
        for path in sorted(folder.rglob("*")):
            inside = path.relative_to(folder)
            if path.is_dir() and not path.is_symlink():
                (draft / inside).mkdir()
            elif inside.as_posix() not in files:
                shutil.copy2(path, draft / inside, follow_symlinks=False)
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        _swap(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _swap(draft: Path, folder: Path) -> None:
    """In one step where the file system can. Elsewhere there is a moment without the folder."""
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
    """Whether that is behind `error`, however it has been wrapped."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        error = error.__cause__ or error.__context__
    return False
