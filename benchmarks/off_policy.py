"""What the off-policy algorithms, TRPO and Q-learning score on seeds that chose no setting.

python -m benchmarks.off_policy [--first-seed 400] [--more] [WORD ...]

Each WORD is part of an algorithm's or an env's name, and a row must have them all. Every run is the
whole command, on one core. `--more` runs the other pairs on one seed. The IQM must reach the
goal. benchmarks/defaults.py has `dqn`, `td3` and `sac`.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import rollyard_train
from benchmarks.goals import checked_goals, iqm

FIRST_SEED = 400
REACH = str(Path(__file__).parents[1] / "tuning/reach.yaml")


class Row(NamedTuple):
    algorithm: str
    env: str
    goal: float
    seeds: int = 5

    @property
    def name(self) -> str:
        return f"{self.algorithm} on {Path(self.env).name}"


ROWS = [
    Row("rainbow", "LunarLander-v3", 200),
    Row("ddpg", "Pendulum-v1", -170),
    Row("sac", REACH, 0.95),
    Row("trpo", "Hopper-v5", 2000, seeds=3),
    Row("q_learning", "Taxi-v3", 7.5),
]
MORE = [
    *(Row(name, "CartPole-v1", 475, 1) for name in ("rainbow", "sac", "trpo")),
    *(Row(name, "Acrobot-v1", -100, 1) for name in ("dqn", "rainbow", "sac")),
    *(Row(name, "MountainCar-v0", -130, 1) for name in ("rainbow", "sac")),
    Row("ddpg", "MountainCarContinuous-v0", 90, 1),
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
    arguments = parser.parse_args()
    table = MORE if arguments.more else ROWS
    if not (rows := [row for row in table if all(word in row.name for word in arguments.words)]):
        parser.error("no row has all of those words")
    print(f"| run | steps | goal | IQM | seconds | each seed |\n{'|---' * 6}|")
    with checked_goals() as goals:
        for row in rows:
            seeds = range(arguments.first_seed, arguments.first_seed + row.seeds)
            scores, seconds, steps = zip(*(measure(row, seed) for seed in seeds), strict=True)
            middle, each = iqm(scores), ", ".join(f"{score:.4g}" for score in scores)
            cells = f"{steps[0]:,} | {row.goal:g} | {middle:.4g} | {statistics.median(seconds):.0f}"
            print(f"| {row.name} | {cells} | {each} |", flush=True)
            goals.over_seeds(row.name, scores, row.goal)


if __name__ == "__main__":
    main()
