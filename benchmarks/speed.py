"""Steps a second: `rollyard train` beside its peers on one core, taking turns; then on two cores.

python -m benchmarks.speed [--repeats 3] [WORKLOAD ...]
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.commands import last_line, last_line_of, medians, rollyard, rollyard_train, started
from benchmarks.peers import PEERS
from benchmarks.workloads import REJAX, SBX, SIMULATOR, WORKLOADS, Workload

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
    speeds = medians({name: functools.partial(our_speed, workload)} | peers, repeats)
    cells = [
        f"{speeds[peer]:,.0f} ({speeds[name] / speeds[peer]:.1f}x)" if peer in peers else ""
        for peer in PEERS
    ]
    return f"| {name} | {speeds[name]:,.0f} | {' | '.join(cells)} |"


def main() -> None:
    names = [*WORKLOADS, TWO_CORES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=names)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(names):
        parser.error(f"no workload {unknown.pop()}; there are {', '.join(names)}")
    print(f"| workload | Rollyard | {' | '.join(PEERS)} |")
    print("|---" * (2 + len(PEERS)) + "|")
    for name in arguments.workloads:
        if name in WORKLOADS:
            print(row(name, arguments.repeats), flush=True)
    if TWO_CORES in arguments.workloads:
        contenders = {
            "one core": functools.partial(our_speed, SIMULATOR),
            "all cores": functools.partial(our_speed, SIMULATOR, one_core=False),
            "a run on each core": functools.partial(speed_of_a_run_on_each_core, SIMULATOR),
        }
        speeds = medians(contenders, arguments.repeats)
        print(f"\n| {SIMULATOR.env} | steps a second |\n|---|---|")
        for name, speed in speeds.items():
            print(f"| {name} | {speed:,.0f} ({speed / speeds['one core']:.2f}x) |")


if __name__ == "__main__":
    main()
