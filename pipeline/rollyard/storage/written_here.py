"""Knowing a run that was written on this disk, as those of releases that kept no digests were.

The evidence is the time at which each file last changed status. The system sets that to the moment
of any copying, unpacking or downloading, and nothing in a folder can set it. Renaming a folder
leaves that of its files as it is.
"""

import os
from pathlib import Path

from rollyard.storage.run_folder import NOT_FOR_JOBS, RunFolder

# From a run's first file to the start that its manifest gives, with git's answer in between.
_SECONDS_TO_START = 3.0
# A run that is killed may have stored a checkpoint or a policy after its journal's last line.
_SECONDS_TO_STORE = 2.0


def was_written_here(run: RunFolder, files: list[Path]) -> bool:
    """Whether this user's run made its folder, and those files have not changed since it ran."""
    manifest = run.manifest()
    try:
        first, journal = (run.path / NOT_FOR_JOBS).lstat(), run.journal_file.lstat()
        states = [first, journal, *(file.lstat() for file in files)]
        is_on_time = 0 <= manifest["started"] - first.st_ctime <= _SECONDS_TO_START
    except (OSError, KeyError, TypeError):
        return False
    # Whoever can write to a bucket decides what its working copy holds.
    if "address" in manifest or not is_on_time or first.st_mtime_ns != first.st_ctime_ns:
        return False
    last = min(journal.st_mtime, journal.st_ctime) + (0 if run.end() else _SECONDS_TO_STORE)
    are_inside = all(file.resolve().is_relative_to(run.path.resolve()) for file in files)
    return (
        bool(files)
        and are_inside
        and all(state.st_uid == os.geteuid() for state in states)
        and all(state.st_ctime <= last for state in states[2:])
    )


def original_of(run: RunFolder) -> RunFolder | None:
    """The run that this is a copy of, if it still lies where it was made."""
    original = RunFolder(Path(run.former_storage, *run.path.resolve().parts[-2:]))
    is_there = original.manifest_file.is_file() and original.path != run.path.resolve()
    return original if is_there else None
