"""Where a path in the settings leads, on this machine and on a cluster."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollyard.variables import variables_set

# Ray sets this for the command that a job runs. It holds the job's runtime environment.
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
LOCAL_STORAGE = "runs"
# Set wherever an env is made, since the env may change the current folder.
START_FOLDER_VARIABLE = "ROLLYARD_START_FOLDER"

# Stands for the folder where the command started, which each node and each job has elsewhere.
_START_FOLDER = "$PWD"
_FILE_REFERENCE = re.compile(r"(?P<file>.+\.(?:py|pkl))(?::(?P<name>[\w./-]*))?")


def cluster_address() -> str | None:
    """Of a running cluster to join, by Ray's own convention."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


def is_job() -> bool:
    return JOB_VARIABLE in os.environ


def start_folder() -> Path:
    """Where the relative paths of an experiment, and of its env, start from."""
    return Path(os.environ.get(START_FOLDER_VARIABLE) or Path.cwd())


@contextlib.contextmanager
def starting_from(folder: Path) -> Iterator[None]:
    """Afterwards the current folder is what it was, whatever an env has done meanwhile."""
    with contextlib.chdir(folder), variables_set({START_FOLDER_VARIABLE: str(folder)}):
        yield


def default_storage() -> str:
    return os.environ.get("ROLLYARD_STORAGE") or LOCAL_STORAGE


def is_address(location: object) -> bool:
    return "://" in str(location)


def lasting_path(path: str | os.PathLike[str]) -> Path:
    """Absolute. In a job, whose own folder is temporary, a relative one starts from home."""
    return ((Path.home() if is_job() else Path.cwd()) / Path(path).expanduser()).resolve()


def local_storage(storage: str) -> Path:
    """The folder that runs are written to. An object store is sent a copy from there."""
    return lasting_path(LOCAL_STORAGE if is_address(storage) else storage)


def split_file_reference(reference: str) -> tuple[Path, str] | None:
    """The file and the name in `file.py:Name`; None for any other kind of reference."""
    if not (match := _FILE_REFERENCE.fullmatch(reference)):
        return None
    return local_path(match["file"]), match["name"] or ""


def local_path(path: str) -> Path:
    """Where an `anchored_path` is for this process."""
    file = Path(path)
    is_moved = file.is_relative_to(_START_FOLDER)
    return start_folder() / file.relative_to(_START_FOLDER) if is_moved else file


def anchored_path(path: str | Path, folder: Path) -> str:
    """Written so that every process finds the same. A relative one starts from `folder`."""
    file = (folder / local_path(str(path).replace("\\", "/")).expanduser()).resolve()
    if cluster_address() and file.is_relative_to(start_folder()):
        file = _START_FOLDER / file.relative_to(start_folder())
    return str(file)


def anchored_reference(reference: Any, folder: Path) -> Any:
    """With its file, if it names one, written so that every process finds the same."""
    is_text = isinstance(reference, str)
    if not is_text or not (parts := split_file_reference(reference.replace("\\", "/"))):
        return reference
    return f"{anchored_path(parts[0], folder)}:{parts[1]}".removesuffix(":")
