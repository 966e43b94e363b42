"""From what the user typed to the stored run that they mean."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rollyard.config.places import (
    default_storage,
    is_address,
    lasting_path,
    newest_if_an_experiment,
)
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError
from rollyard.core.scratch import Scratch
from rollyard.storage.bucket import Bucket, address_under, names_in
from rollyard.storage.provenance import PROVENANCE_FILE
from rollyard.storage.run_folder import (
    EXPERIMENT_FILE,
    JOURNAL_FILE,
    MANIFEST_FILE,
    RunFolder,
    runs_under,
)

_MARKS = {MANIFEST_FILE, "policy.json"}  # of a run's folder, and of a policy's
_PLAYED = "policy/", "objects/"
_RECORDS = MANIFEST_FILE, EXPERIMENT_FILE, JOURNAL_FILE, PROVENANCE_FILE, "env.pkl"


def find_run(location: str | None) -> Path | str:
    """The run or sweep at `location`, or else the newest in it."""
    location = location or default_storage()
    run = _in_bucket(location) if is_address(location) else _in_folder(lasting_path(location))
    if run is None:
        where = scrub(location) if is_address(location) else lasting_path(location)
        raise InputError(
            f"There is no run in {where}. Give the run folder that `rollyard train` or "
            "`rollyard tune` printed."
        )
    return run


@contextlib.contextmanager
def fetched(address: str) -> Iterator[Path]:
    """A temporary copy of a run or a policy in an object store, without trials or checkpoints."""
    bucket = Bucket(address)
    with Scratch() as scratch:
        with bucket.explained("read"):
            top = bucket.names(is_deep=False)
            if not _MARKS & set(top):
                raise InputError(f"{bucket.address} is neither a run's folder nor a policy's.")
            names = bucket.names()
            if MANIFEST_FILE in top:
                names = [name for name in names if "/" not in name or name.startswith(_PLAYED)]
            bucket.download(names, scratch)
        yield scratch


@contextlib.contextmanager
def fetched_records(address: str, with_policies: bool = False) -> Iterator[Path]:
    """A temporary copy of the settings and the curves of every run and trial under an address."""
    bucket = Bucket(address)
    with Scratch() as scratch:
        folder = Path(scratch, *names_in(address)[-2:])
        with bucket.explained("read"):
            stored = bucket.names()
            # Teams are compared by playing each other.
            with_policies |= any("/policy/policies/" in f"/{name}" for name in stored)
            names = [
                name
                for name in stored
                if Path(name).name in _RECORDS
                or (with_policies and any(f"/{each}" in f"/{name}" for each in _PLAYED))
            ]
            if not names:
                raise InputError(f"There is no run in {bucket.address}.")
            bucket.download(names, folder)
        yield folder


def folders_in_bucket(bucket: Bucket) -> list[str]:
    """Those that may be runs, in a storage or in one experiment's folder."""
    above = bucket.names(is_deep=False)
    return [*above, *(name for each in above[:1000] for name in _folders_in(bucket, each))]


def _in_folder(folder: Path) -> Path | None:
    run = RunFolder(folder)
    if not run.manifest_file.is_file():
        return next((each.path for each in reversed(runs_under(folder))), None)
    if run.sweep is not None:
        raise InputError(f"{folder} is one trial. Give its sweep: {run.sweep.resume_command}")
    return folder


def _in_bucket(address: str) -> str | None:
    bucket = Bucket(address)
    with bucket.explained("read"):
        if bucket.read(MANIFEST_FILE) is not None:
            if names_in(address)[-2:-1] == ["trials"]:
                raise InputError(f"{bucket.address} is one trial. Give its sweep's address.")
            return address
        return _newest_among(folders_in_bucket(bucket), bucket, address)


def _newest_among(folders: list[str], bucket: Bucket, address: str) -> str | None:
    newest_first = sorted(folders, key=lambda name: name.rpartition("/")[2], reverse=True)
    runs = (name for name in newest_first if bucket.read(f"{name}/{MANIFEST_FILE}") is not None)
    return next((address_under(address, name) for name in runs), None)


def _folders_in(bucket: Bucket, name: str) -> list[str]:
    with contextlib.suppress(NotADirectoryError):
        return bucket.names(name, is_deep=False)
    return []


def newest_at(address: str) -> str:
    """The address of the newest run under an experiment's address. Any other stays as it is."""
    bucket = Bucket(address)
    with bucket.explained("read"):
        top = bucket.names(is_deep=False)
        if _MARKS & set(top):
            return address
        return _newest_among(top, bucket, address) or address


def policy_folder_in(path: Path) -> Path:
    """`path` is a run's folder, a policy's, or an experiment's, which means its newest run."""
    path = newest_if_an_experiment(path)
    run = RunFolder(path)
    if run.manifest_file.is_file():
        run.manifest()
        if not run.policy_dir.is_dir():
            has_ended = "result" in (run.end() or {})
            reason = "it named no winner" if has_ended else "it has not reached a checkpoint"
            raise InputError(f"The run {path} has no policy: {reason}.")
    for folder in (path, run.policy_dir):
        if (folder / "policy.json").is_file():
            return folder
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that `rollyard train` printed.")
    newest = "".join(f" The newest run in it is {run.path}" for run in runs_under(path)[-1:])
    raise InputError(f"{path} is neither a run's folder nor a policy's.{newest}")
