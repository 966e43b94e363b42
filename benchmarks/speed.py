"""Steps a second: `rollyard train` beside its peers on one core, taking turns; then on two cores.

python -m benchmarks.speed [--repeats 3] [WORKLOAD ...]
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

from benchmarks.commands import (
    in_turns,
    last_line,
    last_line_of,
    median_ratio,
    ratio_with_spread,
    refuse_unknown,
    rollyard,
    rollyard_train,
    started,
)
from benchmarks.goals import Goals, checked_goals
from benchmarks.peers import PEERS
from benchmarks.workloads import (
    BARE,
    ON_TWO_CORES,
    REJAX,
    RLLIB,
    RSL,
    SB3,
    SBX,
    WORKLOADS,
    Workload,
)

TWO_CORES = "two-cores"
# The least ratio to a peer. Rollyard must be at least as fast as every other peer that trains.
GOALS: dict[str, dict[str, float]] = {
    "classic": {RLLIB: 60, REJAX: 1.33},
    "wide": {RLLIB: 15, REJAX: 1.4},
    "wide-plain": {BARE: 0.6},
    "mujoco": {RLLIB: 9, SBX: 3},
    "dict": {RLLIB: 10, SB3: 5},
    **{name: {SB3: 2} for name in ("torch-mlp", "torch-lstm")},
    **{name: {SB3: 20} for name in ("dqn", "dqn-wide", "dqn-one-env")},
    **{name: {RSL: 2} for name in ("simulator", "simulator-wide")},
    "sets": {SB3: 3},
}
TWO_CORE_GOALS = {"Humanoid-v5": 1.6, "wide": 1}  # the least ratio to one core


@functools.cache
def jax_python() -> str:
    folder = Path(__file__).parents[1] / "build" / "jax-peers"
    python, requirements = folder / "bin" / "python", Path(__file__).with_name("jax-peers.txt")
    if not python.exists():
        venv.create(folder, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", "--requirement", requirements]
    subprocess.run(install, check=True, stdout=sys.stderr)
    return str(python)


def our_speed(workload: Workload, one_core: bool = True) -> float:
    return rollyard_train(workload.env, workload.settings, one_core)["steps_per_second"]


def speed_of_a_run_on_each_core(workload: Workload) -> float:
    """Added up: what the machine gives when no process waits for another."""
    command = rollyard("train", workload.env, workload.settings)
    with contextlib.ExitStack() as stack:
        cores = range(len(os.sched_getaffinity(0)))
        runs = [stack.enter_context(started(command, core)) for core in cores]
        return sum(json.loads(last_line(*run))["steps_per_second"] for run in runs)


def peer_speed(peer: str, name: str) -> float:
    python = jax_python() if peer in (SBX, REJAX) else sys.executable
    return float(last_line_of(["-m", "benchmarks.peers", peer, name], True, python))


def row(name: str, repeats: int, goals: Goals) -> str:
    workload = WORKLOADS[name]
    peers = {peer: functools.partial(peer_speed, peer, name) for peer in workload.peers}
    speeds = in_turns({name: functools.partial(our_speed, workload)} | peers, repeats)
    least = {peer: 1.0 for peer in peers if peer != BARE} | GOALS.get(name, {})
    for peer, goal in least.items():
        ratio = median_ratio(speeds[name], speeds[peer])
        goals.at_least(f"{name}: the ratio to {peer}", ratio, goal)
    cells = [
        ratio_with_spread(speeds[name], speeds[peer]) if peer in peers else "" for peer in PEERS
    ]
    return f"| {name} | {statistics.median(speeds[name]):,.0f} | {' | '.join(cells)} |"


def two_cores_row(name: str, repeats: int, goals: Goals) -> str:
    workload = ON_TWO_CORES[name]
    contenders = {
        "one core": functools.partial(our_speed, workload),
        "all cores": functools.partial(our_speed, workload, one_core=False),
        "a run on each core": functools.partial(speed_of_a_run_on_each_core, workload),
    }
    one, *others = in_turns(contenders, repeats).values()
    gain = median_ratio(others[0], one)
    goals.at_least(f"{name}: the ratio of all cores to one", gain, TWO_CORE_GOALS[name])
    cells = [ratio_with_spread(speeds, one) for speeds in others]
    return f"| {name} | {statistics.median(one):,.0f} | {' | '.join(cells)} |"


def main() -> None:
    names = [*WORKLOADS, TWO_CORES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=names)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    refuse_unknown(parser, arguments.workloads, names)
    our_speed(replace(WORKLOADS["classic"], rollyard_steps=512))  # so that the kernels are compiled
    print(f"| workload | Rollyard | {' | '.join(PEERS)} |")
    print("|---" * (2 + len(PEERS)) + "|")
    with checked_goals() as goals:
        for name in arguments.workloads:
            if name in WORKLOADS:
                print(row(name, arguments.repeats, goals), flush=True)
        if TWO_CORES in arguments.workloads:
            print(f"\n| workload | one core | all cores | a run on each core |\n{'|---' * 4}|")
            for name in ON_TWO_CORES:
                print(two_cores_row(name, arguments.repeats, goals), flush=True)


if __name__ == "__main__":
    main()
