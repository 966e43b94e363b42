"""A line about each run in a storage. Little of each is read, since there may be thousands."""

import functools
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rollyard.config import yaml_text
from rollyard.config.places import is_address, lasting_path
from rollyard.core.errors import InputError
from rollyard.storage import journal, migrations, trials
from rollyard.storage.bucket import Bucket, address_under
from rollyard.storage.finding import folders_in_bucket
from rollyard.storage.mirror import is_leased
from rollyard.storage.ownership import is_in_use
from rollyard.storage.run_folder import (
    EXPERIMENT_FILE,
    JOURNAL_FILE,
    MANIFEST_FILE,
    TAGS_FILE,
    RunFolder,
    runs_under,
    tags_from_json,
)

COLUMNS = (
    *("run_dir", "name", "kind", "status", "algorithm", "seed", "env_steps", "eval_return_mean"),
    *("tags", "started"),
)
_STATUSES = {
    journal.FINISHED: trials.FINISHED,
    journal.FAILED: trials.FAILED,
    journal.KILLED: trials.STOPPED,
}
# Parsing the whole file takes ten times as long. Rollyard wrote it, with these on one line each.
_LISTED_SETTING = re.compile(rb"(?m)^(?:name|algorithm|seed|steps): .*$")
_TAIL_BYTES = 2**18

# Gives at least the last so many bytes of one of the run's files, or None if it has no such file.
Read = Callable[[str, int | None], bytes | None]


def list_runs(storage: str) -> list[dict[str, Any]]:
    """Oldest first. A sweep is one line."""
    if is_address(storage):
        bucket = Bucket(storage)
        with bucket.explained("read"), ThreadPoolExecutor(16) as pool:
            fetched = pool.map(functools.partial(row_in_bucket, bucket), folders_in_bucket(bucket))
            rows = list(filter(None, fetched))
    else:
        here = RunFolder(lasting_path(storage))
        runs = [here] if here.manifest_file.is_file() else runs_under(here.path)
        rows = [row_on_disk(run.path) for run in runs]
    return sorted(rows, key=lambda row: row["started"] or 0)


def row_on_disk(folder: Path) -> dict[str, Any]:
    def read(name: str, last: int | None) -> bytes | None:
        try:
            with (folder / name).open("rb") as stream:
                size = stream.seek(0, 2)
                stream.seek(max(size - (last or size), 0))
                return stream.read()
        except OSError:
            return None

    return _row(str(folder), read, lambda: is_in_use(folder))


def row_in_bucket(bucket: Bucket, folder: str) -> dict[str, Any] | None:
    if bucket.read(f"{folder}/{MANIFEST_FILE}") is None:
        return None
    return _row(
        address_under(bucket.address, folder),
        lambda name, last: bucket.read(f"{folder}/{name}"),
        lambda: is_leased(bucket, folder),
    )


def _row(location: str, read: Read, is_live: Callable[[], bool]) -> dict[str, Any]:
    """One damaged run does not keep the others from being listed."""
    row: dict[str, Any] = dict.fromkeys(COLUMNS) | {"run_dir": location, "tags": {}}
    try:
        manifest = json.loads(read(MANIFEST_FILE, None) or b"")
        row |= {"kind": manifest.get("kind", "train"), "started": manifest.get("started")}
        settings: dict[str, Any] = {}
        for line in _LISTED_SETTING.findall(read(EXPERIMENT_FILE, None) or b""):
            settings |= _parsed(line)
        row |= {key: settings[key] for key in ("name", "algorithm", "seed")}
        row["tags"] = tags_from_json(read(TAGS_FILE, None))
        end, env_steps = _latest(read(JOURNAL_FILE, _TAIL_BYTES) or b"")
        row["env_steps"] = env_steps if row["kind"] == "train" else settings["steps"]
        if end is None:
            return row | {"status": trials.RUNNING if is_live() else trials.STOPPED}
        if "score" in (result := end.get("result", {})):
            mean = result["score"]["return_mean"]
            row["eval_return_mean"] = None if mean is None else float(mean)
        else:
            row["eval_return_mean"] = migrations.mean_of_sweep(result)
        return row | {"status": _STATUSES[end["status"]]}
    except (ValueError, LookupError, TypeError, AttributeError, InputError):
        return row | {"status": "damaged"}


@functools.lru_cache(maxsize=4096)
def _parsed(line: bytes) -> dict[str, Any]:
    return dict(yaml_text.parse(line, EXPERIMENT_FILE).value)


def _latest(tail: bytes) -> tuple[journal.Event | None, int]:
    """The end that stands, and the last step. Only the lines back to that step are parsed."""
    events: list[journal.Event] = []
    for line in reversed(tail.splitlines()):
        try:
            events.insert(0, json.loads(line))
        except ValueError:
            continue  # torn, or the first line of the tail
        if events[0]["kind"] == "metrics":
            return journal.end_among(events), events[0]["step"]
        if events[0]["kind"] == "trial":
            break
    return journal.end_among(events), 0
