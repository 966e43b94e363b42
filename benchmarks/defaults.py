"""What the defaults score with `preset=none`, on seeds that chose nothing.

python -m benchmarks.defaults [--seeds N] [--first-seed 600] [--no-peer] [WORD ...]

Each WORD is part of an algorithm's or an env's name, and a row must have them all. A run is the
whole command on one core, with no setting but the algorithm and the budget. `--no-peer` leaves out
the timing of Stable-Baselines3's default SAC, and that of the last release with its presets.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import (
    cpu_seconds_of_commands,
    last_line,
    release_folder,
    rollyard,
    rollyard_train,
    started,
)
from benchmarks.goals import Goals, checked_goals, iqm
from benchmarks.scores import GOALS as GOALS_OF_PRESETS
from benchmarks.speed import peer_speed
from benchmarks.workloads import DEFAULT_SAC, SB3

FIRST_SEED = 600
BIT_FLIPS = f"{Path(__file__).with_name('bit_flips.py')}:BitFlips"
BREAKOUT = "MinAtar/Breakout-v1"  # the one row that keeps its preset


class Row(NamedTuple):
    algorithm: str
    env: str
    steps: int
    goal: float
    slowdown: float | None = None  # the most CPU time, over that of the release with its preset

    @property
    def name(self) -> str:
        return f"{self.algorithm} on {self.env.rpartition(':')[2]}"

    @property
    def settings(self) -> dict[str, Any]:
        preset = "auto" if self.env == BREAKOUT else "none"
        settings = {"algorithm": self.algorithm, "steps": self.steps, "preset": preset}
        hindsight = {"params.her": True, "objective.maximize": "info.is_success"}
        return settings | (hindsight if self.env == BIT_FLIPS else {})


_SAC_GOALS = [3000, 4500, 4000, 3000, 9000, 5000, 700]  # for the envs of DEFAULT_SAC
_PPO_STEPS = {"CartPole-v1": 10**5, "Pendulum-v1": 10**5}
_PPO_STEPS |= {"MountainCarContinuous-v0": 200_000, "MiniGrid-DoorKey-5x5-v0": 200_000}
_PPO_GOALS = GOALS_OF_PRESETS | {"Walker2d-v5": 4000, "Ant-v5": 2500}
# Of the goals that the presets were made for, PPO may miss this many, but none of these.
_MOST_PPO_MISSES, _NEEDED_OF_PPO = 2, ("HalfCheetah-v5", "Walker2d-v5", "Ant-v5", BREAKOUT)
_LEAST_SPEEDUPS = dict.fromkeys(DEFAULT_SAC, 5) | {"Humanoid-v4": 3}

ROWS = [
    *(
        Row("ppo", env, _PPO_STEPS.get(env, 10**6), goal, None if env == "Ant-v5" else 1.5)
        for env, goal in _PPO_GOALS.items()
    ),
    Row("ppo", BREAKOUT, 10**7, 28),
    Row("dqn", "CartPole-v1", 50_000, 500),
    Row("dqn", "MountainCar-v0", 120_000, -110),
    Row("dqn", "LunarLander-v3", 300_000, 200),
    Row("dqn", BIT_FLIPS, 300_000, 0.95),
    *(Row(name, "Pendulum-v1", 20_000, -170, 2) for name in ("sac", "td3")),
    *(Row(name, "MountainCarContinuous-v0", 50_000, 90, 2) for name in ("sac", "td3")),
    *(
        Row(name, env, 300_000, share * goal)
        for name, share in (("sac", 1), ("td3", 0.8))
        for env, goal in zip(DEFAULT_SAC, _SAC_GOALS, strict=True)
    ),
]


def measure(row: Row, seed: int) -> tuple[float, float, float]:
    """The score, the CPU seconds of the whole command, and the steps a second of its training."""
    before = cpu_seconds_of_commands()
    result = rollyard_train(row.env, row.settings | {"seed": seed}, one_core=True)
    score = result["objective"]["mean"] if row.env == BIT_FLIPS else result["eval_return_mean"]
    return score, cpu_seconds_of_commands() - before, result["steps_per_second"]


def release_seconds(row: Row, seed: int) -> float:
    """The CPU seconds of the release's command, after a short run has compiled its kernels."""
    for steps in (2000, row.steps):
        before, settings = cpu_seconds_of_commands(), {"steps": steps, "seed": seed}
        command = rollyard("train", row.env, {"algorithm": row.algorithm} | settings)
        with started(command, core=0, package=release_folder()) as running:
            last_line(*running)
    return cpu_seconds_of_commands() - before


def report(row: Row, seeds: range, with_peer: bool, goals: Goals) -> None:
    scores, seconds, speeds = zip(*(measure(row, seed) for seed in seeds), strict=True)
    goals.over_seeds(row.name, scores, row.goal)
    if row.algorithm == "dqn" and row.env != BIT_FLIPS:
        goals.at_least(f"{row.name}: the worst seed", min(scores), row.goal)
    speed, ratio = statistics.median(speeds), ""
    if with_peer and row.algorithm == "sac" and row.env in DEFAULT_SAC:
        speedup = speed / peer_speed(SB3, row.env)
        goals.at_least(f"{row.name}: the speed over {SB3}'s", speedup, _LEAST_SPEEDUPS[row.env])
        ratio = f", {speedup:.1f}x {SB3}"
    if with_peer and row.slowdown:
        slowdown = statistics.median(seconds) / release_seconds(row, seeds[0])
        goals.at_most(f"{row.name}: the time over the release's", slowdown, row.slowdown)
        ratio = f", {slowdown:.2f} of the release's time"
    each = ", ".join(f"{score:.4g}" for score in scores)
    cells = [row.name, f"{row.steps:,}", f"{row.goal:g}", f"{iqm(scores):.4g}", each]
    cells += [f"{statistics.median(seconds):.0f}", f"{speed:,.0f}{ratio}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, help="by default 5 for dqn, and otherwise 3")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    if not (rows := [row for row in ROWS if all(word in row.name for word in arguments.words)]):
        parser.error("no row has all of those words")
    print("| run | steps | goal | IQM | each seed | CPU seconds | steps a second |")
    print("|---" * 7 + "|")
    with checked_goals() as goals:
        allowed: list[list[str]] = []
        for row in rows:
            count, own = arguments.seeds or (5 if row.algorithm == "dqn" else 3), Goals()
            seeds = range(arguments.first_seed, arguments.first_seed + count)
            report(row, seeds, not arguments.no_peer, own)
            may_miss = row.algorithm == "ppo" and row.env not in _NEEDED_OF_PPO
            if own.misses and may_miss and len(allowed) < _MOST_PPO_MISSES:
                allowed.append(own.misses)
            else:
                goals.misses += own.misses


if __name__ == "__main__":
    main()
