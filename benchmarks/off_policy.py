"""What the off-policy algorithms, TRPO and Q-learning score on seeds that chose no setting.

python -m benchmarks.off_policy [--first-seed 400] [--more] [WORD ...]

Each WORD is part of an algorithm's or an env's name, and a row must have them all. Every run is the
whole command, on one core. `--more` runs the other pairs on one seed. It exits 1 if
an IQM misses its goal.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.commands import rollyard_train
from rollyard.reports.statistics import iqm

FIRST_SEED = 400
REACH = str(Path(__file__).parents[1] / "tuning/reach.yaml")


class Row(NamedTuple):
    algorithm: str
    env: str
    goal: float
    seeds: int = 5


ROWS = [
    Row("dqn", "CartPole-v1", 500),
    Row("dqn", "MountainCar-v0", -110),
    *(Row(name, "LunarLander-v3", 200) for name in ("dqn", "rainbow")),
    *(Row(name, "Pendulum-v1", -170) for name in ("sac", "td3", "ddpg")),
    Row("sac", "MountainCarContinuous-v0", 90),
    *(Row(name, "HalfCheetah-v5", 6000, seeds=3) for name in ("sac", "td3")),
    Row("sac", REACH, 0.95),
    Row("trpo", "Hopper-v5", 2000, seeds=3),
    Row("q_learning", "Taxi-v3", 7.5),
]
MORE = [
    *(Row(name, "CartPole-v1", 475, 1) for name in ("rainbow", "sac", "trpo")),
    *(Row(name, "Acrobot-v1", -100, 1) for name in ("dqn", "rainbow", "sac")),
    *(Row(name, "MountainCar-v0", -130, 1) for name in ("rainbow", "sac")),
    *(Row(name, "MountainCarContinuous-v0", 90, 1) for name in ("td3", "ddpg")),
    Row("sarsa", "Taxi-v3", 7, 1),
]


def measure(row: Row, seed: int) -> tuple[float, float, int]:
    """The score, the seconds and the env steps."""
    started = time.perf_counter()
    result = rollyard_train(row.env, {"algorithm": row.algorithm, "seed": seed}, one_core=True)
    score = result["objective"]["mean"] if row.env == REACH else result["eval_return_mean"]
    return score, time.perf_counter() - started, result["env_steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--more", action="store_true")
    arguments, has_missed = parser.parse_args(), False
    print(f"| algorithm | env | steps | goal | IQM | seconds | each seed |\n{'|---' * 7}|")
    for row in MORE if arguments.more else ROWS:
        name = Path(row.env).name
        if all(word in f"{row.algorithm} {name}" for word in arguments.words):
            seeds = range(arguments.first_seed, arguments.first_seed + row.seeds)
            scores, seconds, steps = zip(*(measure(row, seed) for seed in seeds), strict=True)
            middle, each = iqm(np.array(scores)), ", ".join(f"{score:.4g}" for score in scores)
            cells = f"{steps[0]:,} | {row.goal:g} | {middle:.4g} | {statistics.median(seconds):.0f}"
            print(f"| {row.algorithm} | {name} | {cells} | {each} |", flush=True)
            has_missed |= middle < row.goal
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
