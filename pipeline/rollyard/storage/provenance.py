"""What a run ran: a copy of the user's code, and digests of its data."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rollyard.config.places import local_path
from rollyard.core import trust
from rollyard.core.errors import InputError
from rollyard.storage import migrations
from rollyard.storage.files import write_whole
from rollyard.storage.run_folder import RunFolder

FORMAT_VERSION = 1
PROVENANCE_FILE = "provenance.json"
_MOST_NAMED = 5


@dataclass(frozen=True)
class Provenance:
    """Files are named by their `anchored_path`, and digests are SHA-256."""

    code: dict[str, str] = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)
    env_files: list[str] = field(default_factory=list)  # those that decide what a score means
    spaces: list[dict[str, Any]] = field(default_factory=list)  # observations and actions
    can_render: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    git: dict[str, Any] | None = None
    # Where in the run's folder the copy of each file of `code` is.
    copies: dict[str, str] = field(default_factory=dict)
    # What the run had before each resume that found something changed, and in which files.
    earlier: list[dict[str, Any]] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    # Data that changed while it ran. Such a file is more often an env's log than its input.
    changed_in_run: list[str] = field(default_factory=list)

    @property
    def digests(self) -> dict[str, str]:
        """The digests of the files that kept one content while the run went on."""
        return {k: v for k, v in (self.code | self.data).items() if k not in self.changed_in_run}


def digest_of(file: Path) -> str | None:
    try:
        return trust.digest_of_file(file)
    except OSError:
        return None


def changed_on_disk(digests: dict[str, str]) -> list[str]:
    return [name for name, digest in digests.items() if digest_of(local_path(name)) != digest]


def provenance_of(run: RunFolder) -> Provenance | None:
    """The run's record, if it has one, with today's paths. A trial has its sweep's."""
    run = run.sweep or run
    file = run.path / PROVENANCE_FILE
    if not file.is_file():
        return None
    try:
        fields = json.loads(file.read_bytes())
        migrations.require_known_version(fields.pop("format_version"), FORMAT_VERSION, file)
        return Provenance(**run.moves_since(fields.pop("storage")).settings(fields))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged. Copy it again, or delete it.") from None


def keep(run: RunFolder, used: Provenance, sources: dict[str, bytes]) -> None:
    """Store what a run is about to run. What it ran before a resume stays beside that."""
    before = provenance_of(run)
    if before is not None:
        then, now = before.digests, used.digests
        if (now, used.versions) == (then, before.versions):
            return
        changed = [name for name in then.keys() & now.keys() if then[name] != now[name]]
        earlier = [*before.earlier, asdict(replace(before, earlier=[], changed=[]))]
        used = replace(used, earlier=earlier, changed=sorted({*before.changed, *changed}))
    folder = f"code-{len(used.earlier) + 1}" if used.earlier else "code"
    copies = {name: f"{folder}/{_place_of_copy(run, name)}" for name in sources}
    for name, copy in copies.items():
        (run.path / copy).parent.mkdir(parents=True, exist_ok=True)
        (run.path / copy).write_bytes(sources[name])
    trust.remember(hashlib.sha256(source).hexdigest() for source in sources.values())
    _write(run, replace(used, copies=copies))


def _write(run: RunFolder, record: Provenance) -> None:
    stored = {"format_version": FORMAT_VERSION, "storage": str(run.storage)} | asdict(record)
    write_whole(run.path / PROVENANCE_FILE, json.dumps(stored, indent=1).encode())


def index_of_copies(run: RunFolder) -> Path:
    """Write the index that environment/loading/kept_code.py reads, with the run's current path."""
    copies = (provenance_of(run) or Provenance()).copies
    index = {
        str(local_path(name)): str(run.path / copy)
        for name, copy in copies.items()
        if (run.path / copy).is_file()
    }
    write_whole(file := run.path / ".kept_code.json", json.dumps(index).encode())
    return file


def warnings_about_files(run: RunFolder) -> list[str]:
    """Warnings for a run or a sweep that has just ended. Data that changed is also recorded."""
    if run.sweep is not None or (kept := provenance_of(run)) is None:
        return []
    warnings = []
    if kept.changed:
        warnings.append(
            f"{listed(run, kept.changed)} changed before a resume, so the earlier and the later "
            "parts did not train on the same thing."
        )
    if changed := changed_on_disk(kept.data):
        _write(run, replace(kept, changed_in_run=changed))
        warnings.append(
            f"{listed(run, changed)} changed while this ran. If the env reads that, scores from "
            "before and after cannot be compared."
        )
    return warnings


def short_name(project: Path, name: str) -> str:
    file = local_path(name)
    return str(file.relative_to(project) if file.is_relative_to(project) else file)


def listed(run: RunFolder, names: Iterable[str]) -> str:
    project = run.project
    short = [short_name(project, name) for name in names]
    more = f" and {len(short) - _MOST_NAMED} more" if len(short) > _MOST_NAMED else ""
    return ", ".join(short[:_MOST_NAMED]) + more


def _place_of_copy(run: RunFolder, name: str) -> str:
    """The file's path within the project. Each step up out of that is a folder named `_up`."""
    parts = Path(os.path.relpath(local_path(name), run.project)).parts
    return "/".join("_up" if part == ".." else part for part in parts)
