"""The runs that need another run's folder, and would no longer open without it."""

import contextlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rollyard.config import yaml_text
from rollyard.config.places import default_storage, local_path, local_storage
from rollyard.core.errors import InputError
from rollyard.storage.bucket import Bucket, address_under, names_in
from rollyard.storage.finding import folders_in_bucket
from rollyard.storage.listing import row_in_bucket, row_on_disk
from rollyard.storage.run_folder import EXPERIMENT_FILE, MANIFEST_FILE, RunFolder, runs_under
from rollyard.storage.trials import FINISHED

# In a run's folder, a line for each run that has named it. Those may lie in any storage.
_NAMED_BY = ".named_by"
_NOT_READ_FROM = "name", "tags", "storage", "tracking_uri"


def note_dependent(run: RunFolder, settings: dict[str, Any]) -> None:
    """Leave word of a new run with each run whose folder its settings name."""
    paths = (local_path(text) for _, text in _texts_in(settings))
    folders = {f for path in paths if path.is_absolute() for f in (path, *path.parents)}
    for folder in folders - {run.path}:
        # A folder that cannot be written to cannot be deleted either.
        with contextlib.suppress(OSError):
            if (folder / MANIFEST_FILE).is_file():
                with (folder / _NAMED_BY).open("ab") as file:
                    file.write(bytes(run.path) + b"\n")


def dependents_on_disk(run: RunFolder) -> dict[str, list[str]]:
    """Where each is, and its settings that lead into the folder of `run`."""
    others = [*runs_under(run.storage), *runs_under(local_storage(default_storage()))]
    with contextlib.suppress(FileNotFoundError):
        lines = (run.path / _NAMED_BY).read_bytes().splitlines()
        others += [RunFolder(Path(os.fsdecode(line))) for line in lines]
    # Parsing takes far longer than looking for this, which YAML neither escapes nor folds.
    mark = max(re.findall(r"[\w-]*", run.path.name, re.ASCII), key=len).encode()
    dependents = {}
    for other in map(RunFolder, sorted({other.path.resolve() for other in others} - {run.path})):
        with contextlib.suppress(FileNotFoundError):
            if other.manifest_file.is_file() and mark in other.experiment_file.read_bytes():
                keys = _keys_leading_into(run.path, other)
                if keys and _is_in_need(keys, row_on_disk(other.path)):
                    dependents[_place_of(other)] = keys
    return dependents


def dependents_in_bucket(address: str) -> dict[str, list[str]]:
    """They name the run by its address, or by the working copy on the machine that ran them."""
    if len(names := names_in(address)) < 3:  # it lies in no storage
        return {}
    base, mark, options = address.partition("?")
    bucket = Bucket(base.rstrip("/").rsplit("/", 2)[0] + mark + options)
    own = "/".join(names[-2:])
    leads_into = re.compile(rf"/{re.escape(own)}($|[/?])").search

    def keys_of(folder: str) -> list[str]:
        content = bucket.read(name := f"{folder}/{EXPERIMENT_FILE}") or b""
        if names[-1].encode() not in content:
            return []
        settings = yaml_text.parse(content, name).value
        keys = [key for key, text in _texts_in(settings) if leads_into(text)]
        row = row_in_bucket(bucket, folder)
        return keys if row is not None and _is_in_need(keys, row) else []

    with bucket.explained("read"), ThreadPoolExecutor(16) as pool:
        folders = [each for each in folders_in_bucket(bucket) if "/" in each and each != own]
        pairs = zip(folders, pool.map(keys_of, folders), strict=True)
        return {address_under(bucket.address, folder): keys for folder, keys in pairs if keys}


def _place_of(run: RunFolder) -> str:
    """As `delete` takes it: for a working copy, the address."""
    with contextlib.suppress(InputError):
        return str(run.located(run.path))
    return str(run.path)


def _is_in_need(keys: list[str], row: dict[str, Any]) -> bool:
    """A run that has finished has no more use for the policy that it started from."""
    return keys != ["init_from"] or row["status"] != FINISHED


def _keys_leading_into(folder: Path, other: RunFolder) -> list[str]:
    try:
        settings, project = other.experiment().model_dump(), other.project
    except InputError:  # it is damaged, or of a newer Rollyard
        is_named = "/".join(folder.parts[-2:]).encode() in other.experiment_file.read_bytes()
        return [EXPERIMENT_FILE] if is_named else []
    return [
        key
        for key, text in _texts_in(settings)
        if Path(os.path.realpath(project / text.removeprefix("$PWD/"))).is_relative_to(folder)
    ]


def _texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text in the settings, with its key. An env's own arguments may name a run too."""
    if isinstance(value, dict):
        for name, item in value.items():
            if key or name not in _NOT_READ_FROM:
                yield from _texts_in(name, key)  # a wrapper's or a constraint's reference
                yield from _texts_in(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, key)
    elif isinstance(value, str) and "/" in value and "\0" not in value:
        yield key, value
