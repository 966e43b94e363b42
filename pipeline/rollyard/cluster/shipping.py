"""What a cluster is sent: the project less its results, Rollyard, and the packages it lacks."""

import collections
import contextlib
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import requires
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pathspec import GitIgnoreSpec

from rollyard.core.errors import InputError
from rollyard.core.scratch import Scratch

# Ray's limit for a job's upload.
LARGEST_UPLOAD = 100 * 2**20

_PACKAGE = Path(__file__).parents[1]
_IGNORE_FILES = (".gitignore", ".rayignore")
_NEVER_SENT = (".git", "__pycache__", "mlruns", "mlartifacts", "mlflow.db*", "ray_results", "/runs")
# A folder that holds all of one of these is a virtual environment or a run.
_MARKER_FILES = (("pyvenv.cfg",), ("conda-meta",), ("run.json", "journal.jsonl"))
_LARGEST_PARTS_SHOWN = 5

# Patterns, with the folder that they start from.
_Rules = list[tuple[Path, GitIgnoreSpec]]

# As the `config` of a runtime environment. Ray's own ten minutes are too few to download torch.
INSTALL_TIMEOUT = {"setup_timeout_seconds": 3600}


@contextlib.contextmanager
def shipment(storage: Path) -> Iterator[dict[str, Any]]:
    """Yield the fields of a runtime environment that send `files_to_send` and Rollyard."""
    folder = Path.cwd()
    files = files_to_send(folder, storage)
    with Scratch() as scratch:
        archive_file = Path(scratch, "code.zip")
        with zipfile.ZipFile(archive_file, "w", strict_timestamps=False) as archive:
            archive.writestr(zipfile.ZipInfo(".shipped"), "")  # Ray strips a lone top folder
            for file in files:
                archive.write(file, file.relative_to(folder))
        yield {
            "working_dir": str(archive_file),
            "py_modules": [str(_PACKAGE)],
            "excludes": ["__pycache__"],
        }


def files_to_send(folder: Path, storage: Path) -> list[Path]:
    sizes: collections.Counter[str] = collections.Counter()
    files, total = [], 0
    for file in _walk(folder, [(folder, GitIgnoreSpec.from_lines(_NEVER_SENT))], [], storage):
        first, *rest = parts = file.relative_to(folder).parts
        size = file.stat().st_size + 100 + 2 * len("/".join(parts))  # with its entry in the archive
        sizes[f"{first}/" if rest else first] += size
        files.append(file)
        total += size
        if total > 100 * LARGEST_UPLOAD or (total > LARGEST_UPLOAD and len(files) > 100_000):
            break  # enough is known to name the cause
    if total > LARGEST_UPLOAD:
        largest = "".join(
            f"\n  {size / 2**20:8,.1f} MiB  {name}"
            for name, size in sizes.most_common(_LARGEST_PARTS_SHOWN)
        )
        raise InputError(
            f"{folder} is too large to send to the cluster: at least {total / 2**20:,.0f} MiB, "
            f"where the limit is {LARGEST_UPLOAD // 2**20}. The largest parts:{largest}\n"
            "List what the env does not need in a .rayignore file. Put large data where the "
            "workers can read it."
        )
    return files


def _walk(folder: Path, rules: _Rules, ancestors: Sequence[Path], storage: Path) -> Iterator[Path]:
    for file in (folder / name for name in _IGNORE_FILES):
        if file.is_file():
            lines = file.read_text("utf-8-sig", errors="replace").splitlines()
            rules = [*rules, (folder, GitIgnoreSpec.from_lines(filter(_is_a_pattern, lines)))]
    ancestors = [*ancestors, folder.resolve()]  # a link may lead back up
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, rules):
            continue
        if path.exists() and not os.access(path, os.R_OK):
            raise InputError(f"{path} cannot be read, and so not sent. List it in a .rayignore.")
        if path.is_file():
            yield path
        elif (
            path.is_dir()
            and path.resolve() not in (*ancestors, storage)
            and not _is_venv_or_run(path)
        ):
            yield from _walk(path, rules, ancestors, storage)


def _is_a_pattern(line: str) -> bool:
    """Git ignores a line that is not a valid pattern."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _is_venv_or_run(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in names) for names in _MARKER_FILES)


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """The last pattern that matches decides, so a .rayignore can override a .gitignore."""
    for start, patterns in reversed(rules):
        name = path.relative_to(start).as_posix() + ("/" if path.is_dir() else "")
        if (is_ignored := patterns.check_file(name).include) is not None:
            return is_ignored
    return False


def rollyards_requirements(extra: str = "") -> dict[str, Requirement]:
    """Rollyard's requirements by name, with those that Ray's extras add to plain Ray."""
    own = _requirements_of("rollyard", [extra])
    (ray,) = (each for each in own if each.name == "ray")
    joined: dict[str, Requirement] = {}
    for each in [*own, *_requirements_of("ray", sorted(ray.extras))]:
        first = joined.setdefault(canonicalize_name(each.name), each)
        first.specifier &= each.specifier
        first.extras |= each.extras
        first.marker = None
    return joined


def to_install(installed: Mapping[str, str | None], extra: str = "") -> list[str]:
    """The requirements that the head lacks. `installed` has its version of each, or None."""
    needed = rollyards_requirements(extra)
    unmet = {
        name: each
        for name, each in needed.items()
        if (version := installed.get(name)) is None
        or not each.specifier.contains(version, prereleases=True)
    }
    if "ray" in unmet:  # a job cannot bring another Ray than its cluster's
        raise InputError(
            f"The cluster runs Ray {installed.get('ray')}, and Rollyard needs "
            f"{needed['ray'].specifier}. Start the cluster with that version."
        )
    return list(map(str, unmet.values()))


def _requirements_of(name: str, extras: list[str]) -> list[Requirement]:
    listed = map(Requirement, requires(name) or [])
    return [
        each
        for each in listed
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in extras)
    ]
