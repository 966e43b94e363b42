"""The memory and the time of `rollyard check` on a thousand chats and on a million.

python -m benchmarks.language_memory [--model NAME]

It fails if the million need 1 GB more than the thousand.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.commands import last_line, rollyard, started
from benchmarks.goals import checked_goals
from benchmarks.language_speed import MODEL, download

_SIZES, _MOST_ADDED_MB = (1000, 100_000, 1_000_000), 1000


def write_chats(file: Path, count: int) -> None:
    with file.open("w") as stream:
        for at in range(count):
            turns = [("system", "You do sums for a shop, and you answer in one short sentence.")]
            for other in (7, 12):
                turns.append(("user", f"What do {at} apples and {other} more apples make?"))
                turns.append(("assistant", f"Together they make {at + other} apples."))
            messages = [{"role": role, "content": content} for role, content in turns]
            stream.write(f"{json.dumps({'messages': messages})}\n")


def peak_of_check(model: str, file: Path) -> int:
    """The resident bytes of the command and of all its processes together."""
    peak, settings = 0, {"algorithm": "sft", "dataset": file, "evaluation.periodic_episodes": 2}
    with started(rollyard("check", model, settings)) as (process, folder):
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                command = psutil.Process(process.pid)
                family = [command, *command.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.1)
        assert json.loads(last_line(process, folder))["ok"]
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    download(model)
    print(f"| chats | MB of the file | peak MB | seconds |\n{'|---' * 4}|")
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in _SIZES:
            write_chats(file := Path(scratch, "chats.jsonl"), count)
            began = time.perf_counter()
            peaks.append(peak_of_check(model, file))
            cells = count, file.stat().st_size / 1e6, peaks[-1] / 1e6, time.perf_counter() - began
            print(f"| {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)
    with checked_goals() as goals:
        goals.at_most("the added memory in MB", (peaks[-1] - peaks[0]) / 1e6, _MOST_ADDED_MB)


if __name__ == "__main__":
    main()
