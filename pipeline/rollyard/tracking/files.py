"""Writing so that neither a crash nor a full disk leaves half a file."""

import errno
import os
from pathlib import Path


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
