"""How memory grows with a run's length and its envs.

python -m benchmarks.growth

Memory must stay flat over a longer run, and grow no faster than the batch with more envs.
"""

from dataclasses import replace

from benchmarks.commands import last_line, rollyard, started, watch
from benchmarks.goals import checked_goals
from benchmarks.workloads import WORKLOADS, Workload

# Each process, by a part of its command line.
PROCESSES = {"trial": "launch.local_trial", "writer": "tracking.writer"}


def measure(name: str, workload: Workload) -> dict[str, float]:
    """Print and return each process's peak of resident MiB."""
    with started(rollyard("train", workload.env, workload.settings)) as (process, folder):
        held = watch(process, PROCESSES).memory
        last_line(process, folder)
    peaks = {process: max(figures.values()) for process, figures in held.items()}
    print(f"| {name} | {' | '.join(f'{peak:.0f}' for peak in peaks.values())} |", flush=True)
    return peaks


def main() -> None:
    base = replace(WORKLOADS["wide"], rollyard_steps=1_024_000)
    # Each larger run, and the most memory that it may take, as a multiple of the base's.
    larger = {
        "ten times the steps": (replace(base, rollyard_steps=10 * base.rollyard_steps), 1.1),
        "ten times the envs": (replace(base, num_envs=10 * base.num_envs), 10),
    }
    print(f"| peak MiB | {' | '.join(PROCESSES)} |\n{'|---' * 3}|")
    at_base = measure("256 envs, 1M steps", base)
    with checked_goals() as goals:
        for name, (workload, most) in larger.items():
            for process, peak in measure(name, workload).items():
                growth = peak / at_base[process]
                goals.at_most(f"the growth of the {process}'s memory with {name}", growth, most)


if __name__ == "__main__":
    main()
