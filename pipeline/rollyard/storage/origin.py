"""The git commit and the package versions that a command runs with."""

import json
import os
import platform
import subprocess
from importlib.metadata import version
from typing import Any

from rollyard import __version__

ORIGIN_VARIABLE = "ROLLYARD_ORIGIN"
_PACKAGES = ("ray", "torch", "gymnasium", "numba", "numpy", "mlflow")


def origin() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "rollyard": __version__}
    return {"versions": versions | {name: version(name) for name in _PACKAGES}, "git": git_state()}


def git_state() -> dict[str, Any] | None:
    """The state of the repository that the command started in. A job is told its submitter's."""
    if told := os.environ.get(ORIGIN_VARIABLE):
        state: dict[str, Any] | None = json.loads(told)["git"]
        return state
    if not (commit := _git("rev-parse", "HEAD")):
        return None
    return {"commit": commit, "dirty": bool(_git("status", "--porcelain", "--untracked-files=no"))}


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
