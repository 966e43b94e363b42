"""Running a contender in a process of its own, in a scratch folder, with no network use."""

import compileall
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from rollyard.core.variables import MLFLOW_NO_TELEMETRY, RAY_NO_TELEMETRY


@functools.cache
def compile_package() -> None:
    """As pip does for the peers. Where Python may write no bytecode, each process would again."""
    compileall.compile_dir(Path(__file__).parents[1] / "pipeline", quiet=2)


@contextlib.contextmanager
def started(
    arguments: list[str], core: int | None = None, python: str = sys.executable
) -> Iterator[tuple[Any, Path]]:
    """`python ARGUMENTS` and its folder, where its output goes to the files `out` and `err`."""
    compile_package()
    pin = [] if core is None else ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[core])]
    variables = os.environ | RAY_NO_TELEMETRY | MLFLOW_NO_TELEMETRY
    for name in ("MLFLOW_TRACKING_URI", "ROLLYARD_STORAGE", "RAY_ADDRESS"):
        variables.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        variables |= {
            "HOME": scratch,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            command = [*pin, python, *arguments]
            with subprocess.Popen(
                command, cwd=folder, env=variables, stdout=out, stderr=err
            ) as run:
                yield run, folder


def watch_memory(process: Any, part_of_command: dict[str, str]) -> dict[str, dict[float, float]]:
    """Until `process` ends: the resident MiB of each named process below it, by the clock."""
    held: dict[str, dict[float, float]] = {name: {} for name in part_of_command}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                command = " ".join(child.cmdline())
                for name in (name for name, part in part_of_command.items() if part in command):
                    held[name][time.time()] = child.memory_info().rss / 2**20
        time.sleep(0.5)
    return held


def last_line(process: Any, folder: Path) -> str:
    if process.wait():
        sys.exit(f"{' '.join(process.args)} failed:\n{(folder / 'err').read_text()[-3000:]}")
    return (folder / "out").read_text().splitlines()[-1]


def last_line_of(arguments: list[str], one_core: bool, python: str = sys.executable) -> str:
    with started(arguments, 0 if one_core else None, python) as running:
        return last_line(*running)


def rollyard(command: str, env: str, settings: dict[str, Any]) -> list[str]:
    overrides = [f"{key}={value}" for key, value in settings.items()]
    return ["-m", "rollyard", command, env, *overrides, "--json"]


def rollyard_train(env: str, settings: dict[str, Any], one_core: bool = False) -> dict[str, Any]:
    return json.loads(last_line_of(rollyard("train", env, settings), one_core))


def rollyard_json(command: str, *arguments: Any, **settings: Any) -> dict[str, Any]:
    """Any command, on one core. Give `train` a `storage` if its run is to outlast the command."""
    first, *others = map(str, arguments)
    return json.loads(last_line_of([*rollyard(command, first, settings), *others], one_core=True))


def score_of(found: dict[str, Any]) -> float:
    """From the JSON of `train` or of `evaluate`."""
    return found["eval_return_mean" if "eval_return_mean" in found else "return_mean"]


def in_turns(contenders: dict[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Each one's figures. They take turns, so that a slow spell of the machine falls on all."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            figures[name].append(measure())
            print(f"{name}: {figures[name][-1]:,.1f}", file=sys.stderr)
    return figures


def ratio_with_spread(ours: list[float], theirs: list[float]) -> str:
    """The median of the turns' ratios, and the lowest and the highest of them."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    digits = 1 if min(ratios) >= 3 else 2
    low, middle, high = (f"{each(ratios):.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle}x ({low} to {high})"
