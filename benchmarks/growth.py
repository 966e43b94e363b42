"""How memory grows with a run's length and its envs, and what each env runner costs a trial.

python -m benchmarks.growth
"""

import statistics
import sys
import time
from dataclasses import replace

from benchmarks.commands import last_line, last_line_of, rollyard, started, watch_memory
from benchmarks.workloads import WORKLOADS, Workload

# Each process, by a part of its command line.
PROCESSES = {
    "trial": "ray::ResourceTrainable",  # the class that Tune wraps ours in
    "driver": "rollyard.launch.driver",
    "writer": "tracking.writer",
}
_UPDATES, _RUNNER_STEPS = 30, 2048


def peak_memory(workload: Workload) -> dict[str, float]:
    """Resident MiB."""
    with started(rollyard("train", workload.env, workload.settings)) as (process, folder):
        held = watch_memory(process, PROCESSES)
        last_line(process, folder)
    return {name: max(figures.values()) for name, figures in held.items()}


def costs() -> str:
    """In a process of its own, which has the settings that Ray must be imported under."""
    from rollyard.cluster.local import local_ray
    from rollyard.rllib import PPOConfig

    def timed(runners: int) -> tuple[float, float]:
        """This process's CPU milliseconds to get a batch, and to learn from it."""
        config = PPOConfig().environment("HalfCheetah-v5").env_runners(num_env_runners=runners)
        config.training(num_envs=8 * max(runners, 1), rollout_fragment_length=_RUNNER_STEPS // 8)
        algorithm, getting, learning = config.build_algo(), [], []
        for _ in range(_UPDATES):
            began = time.process_time()
            rollout = algorithm._sample()
            getting.append((sampled := time.process_time()) - began)
            algorithm._learn(rollout)
            learning.append(time.process_time() - sampled)
        algorithm.stop()
        return 1e3 * statistics.median(getting), 1e3 * statistics.median(learning)

    with local_ray(5, {}):
        (sampling, update), (one, _), (four, _) = map(timed, (0, 1, 4))
    return (
        f"CPU ms for each env runner's {_RUNNER_STEPS:,} steps of HalfCheetah-v5: "
        f"sampling {sampling:.0f}, transfer {(four - one) / 3:.1f}, update {update:.0f}"
    )


def main() -> None:
    base = replace(WORKLOADS["wide"], rollyard_steps=1_024_000)
    runs = {
        "256 envs, 1M steps": base,
        "ten times the steps": replace(base, rollyard_steps=10 * base.rollyard_steps),
        "ten times the envs": replace(base, num_envs=10 * base.num_envs),
    }
    print(f"| peak MiB | {' | '.join(PROCESSES)} |\n{'|---' * 4}|")
    for name, workload in runs.items():
        cells = (f"{held:.0f}" for held in peak_memory(workload).values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{last_line_of(['-m', __spec__.name, 'costs'], one_core=False)}")


if __name__ == "__main__":
    if sys.argv[1:] == ["costs"]:
        print(f"\n{costs()}")
    else:
        main()
