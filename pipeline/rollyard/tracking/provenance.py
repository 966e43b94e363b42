"""Which code produced a run."""

import platform
import subprocess
from importlib.metadata import version
from typing import Any

_PACKAGES = ("rollyard", "ray", "torch", "gymnasium", "numba", "numpy", "mlflow")


def provenance() -> dict[str, Any]:
    """Package versions, and the state of the git repository that the command was started in."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("status", "--porcelain", "--untracked-files=no")
    return {"versions": versions, "git": commit and {"commit": commit, "dirty": bool(changes)}}


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
