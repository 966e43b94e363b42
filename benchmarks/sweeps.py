"""Trials an hour on every core: `rollyard tune` beside stock RLlib, Tune and Ray's MLflow callback.

python -m benchmarks.sweeps [--stock-trials 2] [--long 320]
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from benchmarks.commands import Usage, last_line, rollyard, started, watch
from benchmarks.goals import Goals, checked_goals
from benchmarks.workloads import SWEEP, SWEEP_SPACE, SWEEP_STEPS
from rollyard.storage.journal import JournalReader

TRIALS = 32
GOAL = 60  # times the peer's trials an hour
# In a long sweep, the cost of the last fifth of the trials over that of the first.
MOST_GROWTH = 1.1


def ours(trials: int) -> tuple[float, list[float], Usage]:
    """The whole command's seconds, when each trial ended, and what the processes used."""
    settings = {
        "steps": SWEEP_STEPS,
        "params.num_envs": SWEEP.num_envs,
        "params.rollout_steps": SWEEP.rollout_steps,
        "params.minibatch_size": SWEEP.minibatch_size,
        "params.epochs": SWEEP.epochs,
        "search": {"method": "random", "trials": trials, "prune": "off", "space": SWEEP_SPACE},
        "search.finalist_seeds": 0,
        "search.confirm_seeds": 0,
    }
    began = time.time()
    with started(rollyard("tune", SWEEP.env, settings)) as (process, folder):
        usage = watch(process, {"driver": "rollyard.launch.driver"})
        seconds, result = time.time() - began, json.loads(last_line(process, folder))
        events = JournalReader(Path(result["run_dir"], "journal.jsonl")).read()
    ends = [
        event["time"] for event in events if event.get("score") and event["status"] == "finished"
    ]
    if (result["trials"], len(ends)) != (trials, trials):
        raise SystemExit(f"only {len(ends)} of {trials} trials finished")
    return seconds, ends, usage


def stock(trials: int) -> tuple[float, float]:
    """The peer's seconds and CPU seconds, without its imports and Ray's start."""
    with started(["-m", "benchmarks.stock_sweep", str(trials)]) as (process, folder):
        usage = watch(process)
        start, end = map(float, last_line(process, folder).split())
    return end - start, usage.cpu_seconds(start, end)


def trials_an_hour(name: str, trials: int, seconds: float, cpu_seconds: float) -> float:
    """Print a contender's row, and return its rate."""
    rate = trials * 3600 / seconds
    cells = f"{trials} | {seconds:.0f} | {rate:,.1f} | {cpu_seconds / trials:.2f}"
    print(f"| {name} | {cells} |", flush=True)
    return rate


def compare(stock_trials: int, goals: Goals) -> None:
    print(f"| | trials | seconds | trials an hour | CPU seconds a trial |\n{'|---' * 5}|")
    seconds, ends, usage = ours(TRIALS)
    rate = trials_an_hour("Rollyard", TRIALS, seconds, usage.cpu_seconds())
    span = ends[0], ends[-1]
    trials_an_hour("Rollyard, under way", TRIALS - 1, span[1] - span[0], usage.cpu_seconds(*span))
    if stock_trials:
        ratio = rate / trials_an_hour("stock", stock_trials, *stock(stock_trials))
        print(f"\nRollyard runs {ratio:.1f} times as many trials an hour.", flush=True)
        goals.at_least("the ratio of trials an hour to the peer's", ratio, GOAL)


def long_sweep(trials: int, goals: Goals) -> None:
    _, ends, usage = ours(trials)
    print(f"\n| trials | CPU seconds a trial | driver's memory, MiB |\n{'|---' * 3}|")
    costs, memory = [], []
    for fifth in range(5):
        first, last = fifth * trials // 5, (fifth + 1) * trials // 5
        start, end = ends[first], ends[last - 1]
        costs.append(usage.cpu_seconds(start, end) / (last - first - 1))
        held = [mib for at, mib in usage.memory["driver"].items() if start <= at <= end]
        memory.append(statistics.median(held))
        print(f"| {first + 1} to {last} | {costs[-1]:.2f} | {memory[-1]:.0f} |")
    goals.at_most("the growth of a trial's CPU time", costs[-1] / costs[0], MOST_GROWTH)
    goals.at_most("the growth of the driver's memory", memory[-1] / memory[0], MOST_GROWTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--stock-trials", type=int, default=cores, help="0 leaves the peer out")
    parser.add_argument("--long", type=int, default=320, help="trials of the long sweep, or 0")
    arguments = parser.parse_args()
    with checked_goals() as goals:
        compare(arguments.stock_trials, goals)
        if arguments.long:
            long_sweep(arguments.long, goals)


if __name__ == "__main__":
    main()
