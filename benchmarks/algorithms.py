"""What each algorithm scores with its defaults or preset, on seeds that did not choose them.

python -m benchmarks.algorithms [--seeds 3] [--first-seed 200] [--more] [ALGORITHM ...]

The median of the seeds must reach the goal. `--more` runs RLlib's algorithms on the other
classic-control envs. The off-policy algorithms and TRPO are in off_policy.py.
"""

import argparse
import functools
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.commands import (
    last_line,
    last_line_of,
    refuse_unknown,
    rollyard,
    rollyard_train,
    started,
    watch,
)
from benchmarks.goals import checked_goals
from benchmarks.scores import FIRST_SEED

CART_POLE, ACROBOT, PENDULUM, TAXI = "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Taxi-v3"
CAR, CONTINUOUS_CAR = "MountainCar-v0", "MountainCarContinuous-v0"
ABOVE_RANDOM, OPTIMUM, TEACHER = "above random", "the optimum", "its teacher"
CASES: list[tuple[str, str, float | str]] = [
    ("dreamerv3", CART_POLE, 475),
    *((name, CART_POLE, 475) for name in ("ppo", "a2c", "reinforce")),
    *((name, CART_POLE, 400) for name in ("rllib_ppo", "appo", "impala")),
    ("bc", ACROBOT, TEACHER),
    ("marwil", ACROBOT, ABOVE_RANDOM),
    *((name, PENDULUM, ABOVE_RANDOM) for name in ("cql", "iql")),
    *((name, TAXI, OPTIMUM) for name in ("q_learning", "sarsa", "policy_iteration")),
    # The best possible mean is 7.93, and the luck of 100 episodes moves a score by up to 0.5.
    ("value_iteration", TAXI, 7.5),
]
MORE: list[tuple[str, str, float | str]] = [
    *((name, ACROBOT, -100) for name in ("rllib_ppo", "appo", "impala")),
    *((name, PENDULUM, ABOVE_RANDOM) for name in ("rllib_ppo", "appo", "impala")),
    *((name, CAR, ABOVE_RANDOM) for name in ("rllib_ppo", "appo", "impala")),
    *((name, CONTINUOUS_CAR, 80) for name in ("rllib_ppo", "appo", "impala")),
]
OFFLINE = "bc", "marwil", "cql", "iql"


@functools.cache
def dataset_of(env: str, folder: Path) -> Path:
    """100 episodes of a PPO teacher with sampled actions. The teacher is linked beside them."""
    teacher = rollyard_train(env, {"storage": folder})["run_dir"]
    (folder / f"{env}-teacher").symlink_to(teacher)
    command = ["-m", "rollyard", "record", teacher, "--output", str(folder / f"{env}-data")]
    last_line_of([*command, "--sample", "--json"], one_core=False)
    return folder / f"{env}-data"


def goal_of(goal: float | str, env: str, result: dict[str, Any], seed: int, folder: Path) -> float:
    """The optimum and the teacher play the episodes that the result was scored on."""
    if goal == OPTIMUM:
        best = rollyard_train(env, {"algorithm": "value_iteration", "seed": seed})
        return float(best["eval_return_mean"] - 0.05 * abs(best["eval_return_mean"]))
    if goal == TEACHER:
        command = ["-m", "rollyard", "evaluate", str(folder / f"{env}-teacher"), "--json"]
        theirs = json.loads(last_line_of([*command, "--seed", str(seed)], one_core=False))
        return float(theirs["return_mean"] - 0.1 * abs(theirs["return_mean"]))
    if goal == ABOVE_RANDOM:  # by the whole width of the score's interval
        low, high = result["eval_return_ci95"]
        return float(result["random_return_mean"] + high - low + 1e-9)
    return float(goal)


def measure(case: tuple[str, str, float | str], seed: int, folder: Path) -> tuple[float, ...]:
    """The score, its goal, a random policy's score, and the command's CPU seconds."""
    name, env, goal = case
    settings = {"algorithm": name, "seed": seed, "storage": tempfile.mkdtemp(dir=folder)}
    if name in OFFLINE:
        settings["dataset"] = dataset_of(env, folder)
    with started(rollyard("train", env, settings)) as (process, output):
        seconds = watch(process).cpu_seconds()
        result = json.loads(last_line(process, output))
    least = goal_of(goal, env, result, seed, folder)
    return result["eval_return_mean"], least, result["random_return_mean"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--more", action="store_true")
    parser.add_argument("--parallel", type=int, default=1, help="runs at once")
    arguments = parser.parse_args()
    cases = MORE if arguments.more else CASES
    refuse_unknown(parser, arguments.algorithms, dict.fromkeys(name for name, _, _ in cases))
    if arguments.algorithms:
        cases = [case for case in cases if case[0] in arguments.algorithms]
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(f"| algorithm | env | median | goal | random | CPU seconds | each seed |\n{'|---' * 7}|")
    with (
        checked_goals() as goals,
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(arguments.parallel) as pool,
    ):
        for name, env, _ in cases:  # before the threads, which would each make the dataset
            if name in OFFLINE:
                dataset_of(env, Path(scratch))
        runs = [[pool.submit(measure, case, s, Path(scratch)) for s in seeds] for case in cases]
        for (name, env, _), each in zip(cases, runs, strict=True):
            columns = list(zip(*(run.result() for run in each), strict=True))
            medians = [statistics.median(column) for column in columns]
            goals.at_least(f"the median score of {name} on {env}", medians[0], medians[1])
            cells = [f"{value:.4g}" for value in medians]
            scores = ", ".join(f"{score:.4g}" for score in columns[0])
            print(f"| {name} | {env} | {' | '.join(cells)} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
