"""Score against CPU time, on envs that chose no default: Rollyard, its release, and two peers.

python -m benchmarks.held_out [--seeds 1] [--plot FILE] [ENV ...]

Every contender has its default settings and one core. Rollyard and its release train for the same
steps. Each peer trains for as many CPU seconds as Rollyard's whole command took. A finished run is
kept in build/held-out, and is not run again.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.commands import (
    cpu_seconds_of_commands,
    last_line,
    last_line_of,
    refuse_unknown,
    release_folder,
    rollyard,
    started,
)
from benchmarks.default_peers import FINAL_EPISODES, Curve
from benchmarks.goals import checked_goals, iqm
from benchmarks.speed import jax_python
from benchmarks.workloads import SB3, SBX
from rollyard.storage.journal import JournalReader

FIRST_SEED = 800
OURS, RELEASE = "Rollyard", "Rollyard 0.2.0"
CONTENDERS = OURS, RELEASE, SB3, SBX
_ROOT = Path(__file__).parents[1]


class Case(NamedTuple):
    algorithm: str
    steps: int


CASES = {
    "InvertedDoublePendulum-v5": Case("ppo", 300_000),
    "BipedalWalker-v3": Case("sac", 100_000),
    "MinAtar/SpaceInvaders-v1": Case("dqn", 300_000),
}


def our_curve(env: str, steps: int, seed: int, package: Path | None) -> Curve:
    settings = {"algorithm": CASES[env].algorithm, "steps": steps, "seed": seed, "preset": "none"}
    command = rollyard("train", env, settings | {"evaluation.episodes": FINAL_EPISODES})
    began, cpu_before = time.time(), cpu_seconds_of_commands()
    with started(command, core=0, package=package) as (process, folder):
        result = json.loads(last_line(process, folder))
        seconds, cpu_seconds = time.time() - began, cpu_seconds_of_commands() - cpu_before
        events = JournalReader(Path(result["run_dir"], "journal.jsonl")).read()
    points = [
        ((event["time"] - began) * cpu_seconds / seconds, event["values"]["eval/return_mean"])
        for event in events
        if "eval/return_mean" in event.get("values", ())
    ]
    return Curve(points, result["eval_return_mean"], result["env_steps"], cpu_seconds)


@functools.cache
def compile_kernels(env: str, package: Path | None) -> None:
    our_curve(env, 2048, 0, package)


def measure(contender: str, env: str, seed: int) -> Curve:
    algorithm, steps = CASES[env]
    if contender in (OURS, RELEASE):
        package = release_folder() if contender == RELEASE else None
        compile_kernels(env, package)
        return our_curve(env, steps, seed, package)
    library, python = ("sbx", jax_python()) if contender == SBX else ("stable_baselines3", None)
    arguments = map(str, (library, algorithm, env, seed, curve_of(OURS, env, seed).cpu_seconds))
    command = ["-m", "benchmarks.default_peers", *arguments]
    return Curve(*json.loads(last_line_of(command, True, python or sys.executable)))


def curve_of(contender: str, env: str, seed: int) -> Curve:
    file = _ROOT / "build" / "held-out" / f"{env.rpartition('/')[2]} {contender} {seed}.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(measure(contender, env, seed)))
    return Curve(*json.loads(file.read_text()))


def plot(curves: dict[str, dict[str, list[Curve]]], file: Path) -> None:
    """A line for each run, with a dot at each of its evaluations."""
    figure = Figure((4 * len(curves), 3.4), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (env, by_contender) in zip(panels, curves.items(), strict=True):
        for contender, runs in by_contender.items():
            for index, run in enumerate(runs):
                style = {"color": f"C{CONTENDERS.index(contender)}", "marker": "o", "markersize": 4}
                axes.plot(
                    *zip(*run.points, strict=True), label=None if index else contender, **style
                )
        axes.set(title=f"{CASES[env].algorithm} on {env}", xlabel="CPU seconds", xlim=(0, None))
    panels[0].set_ylabel("greedy return")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    refuse_unknown(parser, arguments.envs, CASES)
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    curves = {
        env: {name: [curve_of(name, env, seed) for seed in seeds] for name in CONTENDERS}
        for env in arguments.envs
    }
    if arguments.plot:
        plot(curves, arguments.plot)
    print(f"| env | contender | IQM | each seed | steps | CPU seconds |\n{'|---' * 6}|")
    with checked_goals() as goals:
        for env, by_contender in curves.items():
            ours = iqm([run.score for run in by_contender[OURS]])
            for name, runs in by_contender.items():
                _, scores, steps, seconds = zip(*runs, strict=True)
                cells = [env, name, f"{iqm(scores):.4g}", "; ".join(f"{s:.4g}" for s in scores)]
                cells += [f"{statistics.median(column):,.0f}" for column in (steps, seconds)]
                print(f"| {' | '.join(cells)} |")
                goals.at_least(f"{env}: the IQM beside that of {name}", ours, iqm(scores))


if __name__ == "__main__":
    main()
