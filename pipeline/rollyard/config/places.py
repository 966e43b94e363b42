"""Where a path in the settings leads: here, on a cluster, and after a project has moved."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollyard.core.variables import variables_set

# Ray sets this for the command that a job runs. It holds the job's runtime environment.
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
LOCAL_STORAGE = "runs"
PARQUET_SUFFIXES = ".parquet", ".pq"
TABLE_SUFFIXES = (*PARQUET_SUFFIXES, ".csv", ".tsv")
SERVED_SUFFIX = ".decisions.jsonl"  # of the files that `rollyard serve --log` writes
# Set wherever an env is made, since the env may change the current folder.
START_FOLDER_VARIABLE = "ROLLYARD_START_FOLDER"

# Stands for the folder where the command started, which each node and each job has elsewhere.
_START_FOLDER = "$PWD"
_FILE_REFERENCE = re.compile(r"(?P<file>.+\.(?:py|pkl))(?::(?P<name>[\w./-]*))?")
_HUB_DATASET = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:(?::([\w.-]*))?:([\w.+-]+(?:\[[\d%:-]*\])?))?")

SQLITE = "sqlite:///"


def cluster_address() -> str | None:
    """The address of a running cluster to join, by Ray's own convention."""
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
    """An absolute path. A job's own folder is temporary, so there a relative one starts at home."""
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
    """A path by which every process finds the same file. A relative one starts from `folder`."""
    file = (folder / local_path(str(path).replace("\\", "/")).expanduser()).resolve()
    if cluster_address() and file.is_relative_to(start_folder()):
        file = _START_FOLDER / file.relative_to(start_folder())
    return str(file)


def hub_dataset(name: str) -> tuple[str, str | None, str | None] | None:
    """The repository, the config and the split in OWNER/NAME[[:CONFIG]:SPLIT]. None for a path."""
    match = _HUB_DATASET.fullmatch(name)
    if match is None or re.search(r"\.(jsonl?|ndjson|[ct]sv|parquet|pq|arrow|gz)$", match[1]):
        return None
    return match[1], match[2], match[3]


def anchored_dataset(name: str, folder: Path) -> str:
    """A name on the Hugging Face Hub stays as it is, unless its owner is a folder here."""
    is_on_hub = hub_dataset(name) and not (folder / name.partition("/")[0]).exists()
    return name if is_on_hub else anchored_path(name, folder)


def anchored_reference(reference: Any, folder: Path) -> Any:
    """The reference with its file, if it names one, as an `anchored_path`."""
    is_text = isinstance(reference, str)
    if not is_text or not (parts := split_file_reference(reference.replace("\\", "/"))):
        return reference
    return f"{anchored_path(parts[0], folder)}:{parts[1]}".removesuffix(":")


@dataclass(frozen=True)
class Moves:
    """Each pair is a folder as it was, and where it is now."""

    pairs: tuple[tuple[Path, Path], ...] = ()

    @classmethod
    def of_storage(cls, stored: Any, now: Path) -> "Moves":
        """The names that both paths end in have moved along, and so has all that lay beside."""
        old, new = Path(str(stored)), now
        if is_address(stored) or not old.is_absolute() or old.resolve() == new:
            return cls()
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        return cls(((Path(stored), now), (old, new)))

    def path(self, path: Path) -> Path:
        """A file that was left behind is still looked for where it was."""
        for old, new in self.pairs:
            if path.is_relative_to(old) and os.path.exists(new / path.relative_to(old)):  # noqa: PTH110
                return new / path.relative_to(old)
        return path

    def settings(self, value: Any) -> Any:
        """Nested settings with every absolute path in them followed."""
        if isinstance(value, dict):
            return {self.settings(key): self.settings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.settings(item) for item in value]
        if isinstance(value, str) and value.startswith(SQLITE):
            return SQLITE + self.settings(value.removeprefix(SQLITE))
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        file, _ = split_file_reference(value) or (Path(value), "")
        return value.replace(str(file), str(self.path(file)), 1)


def sweep_around(run_path: Path) -> Path | None:
    """A sweep's trial lies in the sweep's folder, at trials/NAME."""
    path = run_path.resolve()
    is_trial = path.parent.name == "trials" and (path.parent.parent / "run.json").is_file()
    return path.parent.parent if is_trial else None


def storage_around(run_path: Path) -> Path:
    """A run or a sweep lies at STORAGE/NAME/ID."""
    return (sweep_around(run_path) or run_path.resolve()).parent.parent


def newest_if_an_experiment(folder: Path) -> Path:
    """An experiment's folder, STORAGE/NAME, stands for its newest run. Any other for itself."""
    if any(os.path.exists(folder / name) for name in ("run.json", "policy.json")):  # noqa: PTH110
        return folder
    runs = [file.parent for file in folder.glob("*/run.json")] if os.path.isdir(folder) else []  # noqa: PTH112
    return max((run for run in runs if sweep_around(run) is None), default=folder)


def anchored_run(path: str, folder: Path) -> str:
    """The run is chosen now, or an experiment could come to name the very run that it starts."""
    return anchored_path(newest_if_an_experiment(local_path(anchored_path(path, folder))), folder)
