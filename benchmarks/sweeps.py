"""Trials an hour on every core: `rollyard tune` beside stock RLlib, Tune and Ray's MLflow callback.

python -m benchmarks.sweeps [--stock-trials 2] [--long 320]
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from benchmarks.commands import last_line, last_line_of, rollyard, started, watch_memory
from benchmarks.workloads import SWEEP, SWEEP_SPACE, SWEEP_STEPS
from rollyard.storage.journal import JournalReader

TRIALS = 32


def ours(trials: int) -> tuple[float, list[float], dict[float, float]]:
    """The whole command's seconds, when each trial ended, and the driver's MiB over time."""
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
        memory = watch_memory(process, {"driver": "rollyard.launch.driver"})["driver"]
        seconds, result = time.time() - began, json.loads(last_line(process, folder))
        events = JournalReader(Path(result["run_dir"], "journal.jsonl")).read()
    ends = [
        event["time"] for event in events if event.get("score") and event["status"] == "finished"
    ]
    if (result["trials"], len(ends)) != (trials, trials):
        raise SystemExit(f"only {len(ends)} of {trials} trials finished")
    return seconds, ends, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--stock-trials", type=int, default=cores, help="0 leaves the peer out")
    parser.add_argument("--long", type=int, default=320, help="trials of the long sweep, or 0")
    arguments = parser.parse_args()
    rate = TRIALS * 3600 / (seconds := ours(TRIALS)[0])
    print(f"Rollyard: {TRIALS} trials in {seconds:.0f} s, {rate:,.0f} an hour", flush=True)
    if count := arguments.stock_trials:
        seconds = float(last_line_of(["-m", "benchmarks.stock_sweep", str(count)], one_core=False))
        stock = count * 3600 / seconds
        print(f"Stock: {count} trials in {seconds:.0f} s, {stock:,.1f} an hour")
        print(f"Ratio: {rate / stock:.1f}x", flush=True)
    if count := arguments.long:
        seconds, ends, memory = ours(count)
        print(f"\n{count} trials in {seconds:.0f} s\n")
        print("| trials | seconds a trial | driver's memory, MiB |\n|---|---|---|")
        for fifth in range(5):
            part = ends[fifth * count // 5 : (fifth + 1) * count // 5]
            held = statistics.median(mib for at, mib in memory.items() if part[0] <= at <= part[-1])
            span = f"{fifth * count // 5 + 1} to {(fifth + 1) * count // 5}"
            print(f"| {span} | {(part[-1] - part[0]) / (len(part) - 1):.2f} | {held:.0f} |")


if __name__ == "__main__":
    main()
