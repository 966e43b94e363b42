"""How memory grows with a run's length and its envs.

python -m benchmarks.growth
"""

from dataclasses import replace

from benchmarks.commands import last_line, rollyard, started, watch_memory
from benchmarks.workloads import WORKLOADS, Workload

# Each process, by a part of its command line.
PROCESSES = {"trial": "launch.local_trial", "writer": "tracking.writer"}


def peak_memory(workload: Workload) -> dict[str, float]:
    """Resident MiB."""
    with started(rollyard("train", workload.env, workload.settings)) as (process, folder):
        held = watch_memory(process, PROCESSES)
        last_line(process, folder)
    return {name: max(figures.values()) for name, figures in held.items()}


def main() -> None:
    base = replace(WORKLOADS["wide"], rollyard_steps=1_024_000)
    runs = {
        "256 envs, 1M steps": base,
        "ten times the steps": replace(base, rollyard_steps=10 * base.rollyard_steps),
        "ten times the envs": replace(base, num_envs=10 * base.num_envs),
    }
    print(f"| peak MiB | {' | '.join(PROCESSES)} |\n{'|---' * 3}|")
    for name, workload in runs.items():
        cells = (f"{held:.0f}" for held in peak_memory(workload).values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
