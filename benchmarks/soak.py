"""Kill a run's driver at random moments, and compare each resumed curve with the undisturbed one.

python -m benchmarks.soak [--kills 20] [--per-run 4] [--seed 0]
"""

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.commands import last_line, rollyard, started
from benchmarks.goals import checked_goals
from rollyard.core.variables import MLFLOW_NO_TELEMETRY, variables_set
from rollyard.storage.journal import Frontier, series
from rollyard.storage.run_folder import RunFolder, runs_under

STEPS = 400_000
SETTINGS = {"steps": STEPS, "evaluation.every": 10_000}
# Who is killed, by a word of their command line. Without one it is everybody, as in a power cut.
VICTIMS = {"the trial": "local_trial", "the command": "--json", "everything": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--per-run", type=int, default=4, help="kills before a run may finish")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kills, runs = random.Random(arguments.seed), 0, 0
    with tempfile.TemporaryDirectory() as whole:
        expected = record_of(disturbed(whole, 0, rng)[0])
    while kills < arguments.kills:
        with tempfile.TemporaryDirectory() as storage:
            run, landed = disturbed(storage, min(arguments.per_run, arguments.kills - kills), rng)
            found = record_of(run)
        differing = [key for key in expected | found if found.get(key) != expected.get(key)]
        with checked_goals() as goals:  # the first run that differs ends the benchmark
            goals.require(not differing, f"after {landed} kills, {', '.join(differing)} differ")
        kills, runs = kills + landed, runs + 1
        print("  the same curves, policy and MLflow run as without kills", flush=True)
    print(f"{kills} kills in {runs} runs, and each ended as the undisturbed run did")


def disturbed(storage: str, kills: int, rng: random.Random) -> tuple[RunFolder, int]:
    """A finished run, and how many kills found it still running."""
    command, landed = rollyard("train", "CartPole-v1", SETTINGS | {"storage": storage}), 0
    # A step to reach and a delay. Some fall in the start-up, and some after the last update.
    moments = sorted(
        (min(rng.uniform(-0.2, 1.2), 1) * STEPS, rng.random(), rng.choice(list(VICTIMS)))
        for _ in range(kills)
    )
    for step, delay, victim in moments:
        with started(command) as (process, _):
            while process.poll() is None and not has_reached(storage, step, process):
                time.sleep(0.05)
            time.sleep(delay * (10 if step < 0 else 2 if step == STEPS else 0.3))
            if kill(process, VICTIMS[victim]):
                landed += 1
                print(f"killed {victim} at step {steps_in(storage):,}", flush=True)
        command = ["-m", "rollyard", "resume", storage, "--json"]
    with started(command) as running:
        last_line(*running)
    (run,) = runs_under(Path(storage))
    return run, landed


def steps_in(storage: str) -> int:
    runs = runs_under(Path(storage))
    return Frontier(runs[0].events()).env_steps if runs else 0


def has_reached(storage: str, step: float, process: Any) -> bool:
    return bool(family(process, VICTIMS["the trial"])) and steps_in(storage) >= step


def family(process: Any, word: str) -> list[psutil.Process]:
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [top := psutil.Process(process.pid), *top.children(recursive=not word)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [each] * (word in " ".join(each.cmdline()))
    return found


def kill(process: Any, word: str) -> bool:
    victims = family(process, word) if process.poll() is None else []
    for each in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    return bool(victims)


def record_of(run: RunFolder) -> dict[str, Any]:
    """All that must not depend on the kills."""
    with variables_set(MLFLOW_NO_TELEMETRY):
        from rollyard.tracking.mlflow_store import open_client

    client, events = open_client(run.manifest()["tracking_uri"]), run.events()
    stored = client.search_runs([(run.mlflow_ids() or {})["experiment_id"]])
    record: dict[str, Any] = {
        "MLflow's runs": [each.info.status for each in stored],
        "the policy": (run.policy_dir / "weights.safetensors").read_bytes(),
    }
    for name in stored[0].data.metrics:
        history = client.get_metric_history(stored[0].info.run_id, name)
        points = series(events, name), sorted((point.step, point.value) for point in history)
        is_timed = name.startswith("speed/")
        record[name] = [[step for step, _ in each] for each in points] if is_timed else points
    return record


if __name__ == "__main__":
    main()
