"""How long the whole of `rollyard runs --json` takes on 1,000 copies of a real run.

python -m benchmarks.listing
"""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.commands import in_turns, last_line, rollyard_train, started
from benchmarks.goals import checked_goals

RUNS, MOST_SECONDS = 1000, 2


def seconds_to_list(storage: str) -> float:
    began = time.perf_counter()
    with started(["-m", "rollyard", "runs", storage, "--json"]) as (process, folder):
        last_line(process, folder)
        seconds = time.perf_counter() - began
        statuses = [row["status"] for row in json.loads((folder / "out").read_bytes())["runs"]]
    assert statuses == ["finished"] * RUNS
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as storage:
        run = Path(rollyard_train("CartPole-v1", {"storage": storage})["run_dir"])
        for number in range(1, RUNS):
            shutil.copytree(run, run.with_name(f"{run.name}-{number}"))
        times = in_turns({"seconds": lambda: seconds_to_list(storage)}, repeats=5)["seconds"]
        median = statistics.median(times)
    print(f"Listing {RUNS:,} runs takes {median:.2f} seconds.")
    with checked_goals() as goals:
        goals.at_most("the time to list them, in seconds", median, MOST_SECONDS)


if __name__ == "__main__":
    main()
