"""Running a contender in a process of its own, in a scratch folder, with no network use."""

import argparse
import compileall
import contextlib
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from rollyard.core.variables import MLFLOW_NO_TELEMETRY, RAY_NO_TELEMETRY

RELEASE_COMMIT = "5761752"
_ROOT = Path(__file__).parents[1]


def chosen_names(names: Collection[str], description: str | None) -> list[str]:
    """The names on a benchmark's command line, or all of them if it has none."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(names))
    chosen = parser.parse_args().names
    refuse_unknown(parser, chosen, names)
    return chosen


def refuse_unknown(
    parser: argparse.ArgumentParser, chosen: Collection[str], names: Collection[str]
) -> None:
    """A mistyped name would measure nothing, and so would miss no goal."""
    if unknown := set(chosen) - set(names):
        parser.error(f"there is no {unknown.pop()}; there are {', '.join(names)}")


@functools.cache
def compile_package() -> None:
    """As pip does for the peers. Where Python may write no bytecode, each process would again."""
    compileall.compile_dir(_ROOT / "pipeline", quiet=2)


@functools.cache
def release_folder() -> Path:
    """The folder that the release's package is imported from."""
    folder = _ROOT / "build" / RELEASE_COMMIT
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "pipeline"], cwd=_ROOT)
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-qq", folder], check=True)
    return folder / "pipeline"


def import_peers_from(name: str) -> None:
    """Those of benchmarks/NAME.txt, which are installed apart since they pin other versions."""
    folder, requirements = _ROOT / "build" / name, Path(__file__).with_name(f"{name}.txt")
    if not folder.is_dir():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, "--target", folder, "-r", requirements], check=True)
    sys.path.append(str(folder))


@contextlib.contextmanager
def started(
    arguments: list[str],
    core: int | None = None,
    python: str = sys.executable,
    package: Path | None = None,
) -> Iterator[tuple[Any, Path]]:
    """`python ARGUMENTS` and its folder, where its output goes to the files `out` and `err`.

    `package` is a folder with another version of Rollyard.
    """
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
            "PYTHONPATH": str(package or _ROOT),
        }
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            command = [*pin, python, *arguments]
            with subprocess.Popen(
                command, cwd=folder, env=variables, stdout=out, stderr=err
            ) as run:
                yield run, folder


class Usage(NamedTuple):
    """What a command's processes used. The innermost keys are the times of the samples."""

    memory: dict[str, dict[float, float]]  # the resident MiB of each named process
    cpu: dict[float, float]  # the CPU seconds of all its processes so far

    def cpu_seconds(self, start: float = 0, end: float = math.inf) -> float:
        before, after = np.interp([start, end], list(self.cpu), list(self.cpu.values()), left=0)
        return float(after - before)


def watch(process: Any, part_of_command: dict[str, str] | None = None) -> Usage:
    """Sample `process` and those below it until it ends.

    `part_of_command` names the processes whose memory is kept. CPU time is sampled too, since the
    system's own count would leave out Ray's workers, for which no parent waits.
    """
    names = part_of_command or {}
    usage, seconds = Usage({name: {} for name in names}, {}), {}
    top = psutil.Process(process.pid)
    while process.poll() is None:
        now = time.time()
        for each in [top, *top.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                seconds[each] = sum(each.cpu_times()[:2])
                for name, part in names.items():
                    if part in " ".join(each.cmdline()):
                        usage.memory[name][now] = each.memory_info().rss / 2**20
        usage.cpu[now] = sum(seconds.values())
        time.sleep(0.25)
    return usage


def cpu_seconds_of_commands() -> float:
    """Of all that have ended so far. Use `watch` for a command that starts Ray."""
    times = os.times()
    return times.children_user + times.children_system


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


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def ratio_with_spread(ours: list[float], theirs: list[float]) -> str:
    """The median of the turns' ratios, and the lowest and the highest of them."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    digits = 1 if min(ratios) >= 3 else 2
    low, middle, high = (f"{each(ratios):.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle}x ({low} to {high})"
