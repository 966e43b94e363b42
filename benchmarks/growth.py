"""How memory grows with a run's length and its envs, and what each env runner costs a trial.

python -m benchmarks.growth
"""

import contextlib
import sys
import time
from dataclasses import replace
from typing import Any

import psutil

from benchmarks.commands import last_line, last_line_of, rollyard, started
from benchmarks.workloads import WORKLOADS, Workload

# Each process, by a part of its command line.
PROCESSES = {
    "trial": "ray::ResourceTrainable",  # the class that Tune wraps ours in
    "driver": "rollyard.sweep.driver",
    "writer": "tracking.writer",
}
_UPDATES = 100


def peak_memory(workload: Workload) -> dict[str, float]:
    """Resident MiB."""
    peaks = dict.fromkeys(PROCESSES, 0.0)
    with started(rollyard("train", workload.env, workload.settings)) as (process, folder):
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    command, held = " ".join(child.cmdline()), child.memory_info().rss / 2**20
                    for name in (name for name, part in PROCESSES.items() if part in command):
                        peaks[name] = max(peaks[name], held)
            time.sleep(0.2)
        last_line(process, folder)
    return peaks


def costs() -> str:
    """In a process of its own, which has the settings that Ray must be imported under."""
    from rollyard.cluster.local import local_ray
    from rollyard.rllib import PPOConfig

    def timed(env: str, runners: int, updates: int) -> tuple[float, Any]:
        """This process's CPU seconds for one update of 8 x 256 steps, and each one's timers."""
        config = PPOConfig().environment(env).env_runners(num_env_runners=runners)
        algorithm = config.training(num_envs=8, rollout_fragment_length=256).build_algo()
        algorithm.train()
        began = time.process_time()
        timers = [algorithm.train()["timers"] for _ in range(updates)]
        seconds = (time.process_time() - began) / updates
        algorithm.stop()
        return seconds, timers

    with local_ray(5, {}):
        one, four = (timed("CartPole-v1", runners, _UPDATES)[0] for runners in (1, 4))
        timers = timed("HalfCheetah-v5", 0, 20)[1]
    sampling, learning = (
        1e6 * sum(each[name] for each in timers) / (len(timers) * 8 * 256)
        for name in ("sampling_seconds", "learning_seconds")
    )
    return (
        f"HalfCheetah-v5: sampling {sampling:.1f} and learning {learning:.1f} microseconds a step. "
        f"Each env runner costs the trial {1e3 * (four - one) / 3:.2f} ms of CPU an update."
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
