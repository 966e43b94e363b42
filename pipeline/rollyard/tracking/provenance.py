"""Which code produced a run."""

import json
import os
import platform
import subprocess
from importlib.metadata import distribution, version
from typing import Any

from rollyard.experiment.secrets import scrub

ORIGIN_VARIABLE = "ROLLYARD_ORIGIN"
_PACKAGES = ("ray", "torch", "gymnasium", "numba", "numpy", "mlflow")


def provenance() -> dict[str, Any]:
    """Package versions, and the state of the git repository that the command was started in."""
    here = origin()
    versions = {"python": platform.python_version(), "rollyard": here["version"]}
    return {"versions": versions | {name: version(name) for name in _PACKAGES}, "git": here["git"]}


def origin() -> dict[str, Any]:
    """A job is told by its submitter, since it has neither a .git nor an installed Rollyard."""
    if told := os.environ.get(ORIGIN_VARIABLE):
        return dict(json.loads(told))
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("status", "--porcelain", "--untracked-files=no")
    return {
        "git": commit and {"commit": commit, "dirty": bool(changes)},
        "version": version("rollyard"),
        "requirement": _requirement(),
    }


def _requirement() -> str:
    """Rollyard from where it was installed, since its name alone may be another's on an index."""
    package = distribution("rollyard")
    source = json.loads(package.read_text("direct_url.json") or "null")
    if source is None:
        return f"rollyard=={package.version}"
    url = scrub(source["url"])
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"rollyard @ {url}"


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
