"""Running a contender in a process of its own, in a scratch folder, with no network use."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rollyard.offline import MLFLOW_OFFLINE, RAY_OFFLINE


def last_line_of(arguments: list[str], one_core: bool) -> str:
    """The last line that `python ARGUMENTS` prints."""
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if one_core else []
    variables = os.environ | RAY_OFFLINE | MLFLOW_OFFLINE
    for name in ("MLFLOW_TRACKING_URI", "ROLLYARD_STORAGE"):
        variables.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        variables |= {
            "HOME": scratch,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        done = subprocess.run(
            [*pin, sys.executable, *arguments],
            cwd=scratch,
            env=variables,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr[-3000:]}")
    return done.stdout.splitlines()[-1]


def rollyard_train(env: str, settings: dict[str, Any], one_core: bool = False) -> dict[str, Any]:
    overrides = [f"{key}={value}" for key, value in settings.items()]
    return json.loads(
        last_line_of(["-m", "rollyard", "train", env, *overrides, "--json"], one_core)
    )
