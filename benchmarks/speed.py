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
    ratio_with_spread,
    rollyard,
    rollyard_train,
    started,
)
from benchmarks.peers import PEERS
from benchmarks.workloads import ON_TWO_CORES, REJAX, SBX, WORKLOADS, Workload

TWO_CORES = "two-cores"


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


def row(name: str, repeats: int) -> str:
    workload = WORKLOADS[name]
    peers = {peer: functools.partial(peer_speed, peer, name) for peer in workload.peers}
    speeds = in_turns({name: functools.partial(our_speed, workload)} | peers, repeats)
    cells = [
        ratio_with_spread(speeds[name], speeds[peer]) if peer in peers else "" for peer in PEERS
    ]
    return f"| {name} | {statistics.median(speeds[name]):,.0f} | {' | '.join(cells)} |"


def two_cores_row(name: str, repeats: int) -> str:
    workload = ON_TWO_CORES[name]
    contenders = {
        "one core": functools.partial(our_speed, workload),
        "all cores": functools.partial(our_speed, workload, one_core=False),
        "a run on each core": functools.partial(speed_of_a_run_on_each_core, workload),
    }
    one, *others = in_turns(contenders, repeats).values()
    cells = [ratio_with_spread(speeds, one) for speeds in others]
    return f"| {name} | {statistics.median(one):,.0f} | {' | '.join(cells)} |"


def main() -> None:
    names = [*WORKLOADS, TWO_CORES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=names)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(names):
        parser.error(f"no workload {unknown.pop()}; there are {', '.join(names)}")
    our_speed(replace(WORKLOADS["classic"], rollyard_steps=512))  # so that the kernels are compiled
    print(f"| workload | Rollyard | {' | '.join(PEERS)} |")
    print("|---" * (2 + len(PEERS)) + "|")
    for name in arguments.workloads:
        if name in WORKLOADS:
            print(row(name, arguments.repeats), flush=True)
    if TWO_CORES in arguments.workloads:
        print(f"\n| workload | one core | all cores | a run on each core |\n{'|---' * 4}|")
        for name in ON_TWO_CORES:
            print(two_cores_row(name, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
