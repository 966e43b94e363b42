"""What PPO scores by an env's name alone, with any preset, and the wall time to a score.

python -m benchmarks.scores [--seeds 5] [--first-seed 200] [--repeats 3] [ENV ...]
"""

import argparse
import functools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

from benchmarks.commands import (
    in_turns,
    last_line_of,
    median_ratio,
    ratio_with_spread,
    refuse_unknown,
    rollyard,
    rollyard_train,
)
from benchmarks.goals import Goals, checked_goals
from benchmarks.racers import RACES
from benchmarks.workloads import RLLIB, SB3
from rollyard.core.cache import cache_folder
from rollyard.core.variables import variables_set

# From RL Baselines3 Zoo's benchmark and, for Hopper and Walker2d, Tianshou's; some are rounded.
GOALS = {
    "CartPole-v1": 500,
    "Acrobot-v1": -80,
    "Pendulum-v1": -172,
    "MountainCar-v0": -110,
    "MountainCarContinuous-v0": 90,
    "LunarLander-v3": 260,
    "Hopper-v5": 2609,
    "Walker2d-v5": 3589,
    "HalfCheetah-v5": 5000,
    "Swimmer-v5": 282,
    "MiniGrid-DoorKey-5x5-v0": 0.95,
}
FIRST_SEED = 200
# On CartPole, the most that Rollyard may take of each peer's time. Elsewhere it must be no slower.
MOST_SHARES = {SB3: 0.38, RLLIB: 0.5}
_FIRST_RUN = "Rollyard, first after installing"
MOST_FOR_FIRST_RUN = 2.5  # times a later run's seconds


def score_row(env: str, first_seed: int, seeds: int, goals: Goals) -> str:
    command = [*rollyard("train", env, {"seed": first_seed}), "--seeds", str(seeds)]
    estimate = json.loads(last_line_of(command, one_core=False))["estimate"]
    scores = list(estimate["scores"].values())
    goals.over_seeds(env, scores, GOALS[env])
    each = ", ".join(f"{score:.4g}" for score in scores)
    interval = "{:.4g} to {:.4g}".format(*estimate["ci95"])
    return f"| {env} | {GOALS[env]} | {estimate['iqm']:.4g} | {interval} | {each} |"


def our_race(env: str, seed: int) -> bool:
    race = RACES[env]
    settings = {"evaluation.every": race.every, "evaluation.periodic_episodes": race.episodes}
    settings |= {"seed": seed, "steps": race.steps, "target_return": GOALS[env]}
    return rollyard_train(env, settings)["env_steps"] < race.steps


def our_whole_run(env: str, seed: int) -> bool:
    return rollyard_train(env, {"seed": seed})["eval_return_mean"] >= GOALS[env]


def our_first_race(env: str, seed: int) -> bool:
    """As after installing: no kernel is compiled, and no MLflow store has been made."""
    for store in cache_folder().glob("mlflow-*.db"):
        store.unlink()
    with tempfile.TemporaryDirectory() as empty, variables_set({"NUMBA_CACHE_DIR": empty}):
        return our_race(env, seed)


def peers_race(peer: str, env: str, seed: int) -> bool:
    command = ["-m", "benchmarks.racers", peer, env, str(GOALS[env]), str(seed)]
    return last_line_of(command, one_core=False) == "True"


def seconds_of(reaches: Callable[[str, int], bool], env: str, seeds: Iterator[int]) -> float:
    """Of the whole process, from its start to its exit. Infinite if it misses the goal."""
    started = time.perf_counter()
    has_reached = reaches(env, next(seeds))
    return time.perf_counter() - started if has_reached else math.inf


def check_race(env: str, seconds: dict[str, list[float]], goals: Goals) -> None:
    ours = seconds["Rollyard"]
    if failures := ours.count(math.inf):
        goals.misses.append(f"{env}: {failures} of {len(ours)} seeds did not reach {GOALS[env]}")
        return
    for peer, most in (MOST_SHARES if env == "CartPole-v1" else {SB3: 1}).items():
        goals.at_most(f"{env}: the share of {peer}'s time", median_ratio(ours, seconds[peer]), most)
    if _FIRST_RUN in seconds:
        ratio = median_ratio(seconds[_FIRST_RUN], ours)
        goals.at_most("the first run's time over a later one's", ratio, MOST_FOR_FIRST_RUN)


def race_rows(env: str, repeats: int, goals: Goals) -> Iterator[str]:
    contenders = {"Rollyard": our_race, SB3: functools.partial(peers_race, SB3)}
    if env == "CartPole-v1":
        contenders |= {
            "Rollyard, its whole budget": our_whole_run,
            _FIRST_RUN: our_first_race,
            RLLIB: functools.partial(peers_race, RLLIB),
        }
    our_race(env, 0)  # so that its kernels are compiled
    seeds = range(FIRST_SEED, FIRST_SEED + repeats)
    timers = {
        name: functools.partial(seconds_of, reaches, env, iter(seeds))
        for name, reaches in contenders.items()
    }
    seconds = in_turns(timers, repeats)
    check_race(env, seconds, goals)
    for name, each in seconds.items():
        ratio = "" if name == "Rollyard" else ratio_with_spread(seconds["Rollyard"], each)
        yield f"| {env} | {name} | {statistics.median(each):.1f} | {ratio} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(GOALS))
    parser.add_argument("--seeds", type=int, default=5, help="0 leaves the scores out")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED, help="of the scores")
    parser.add_argument("--repeats", type=int, default=3, help="0 leaves the wall times out")
    arguments = parser.parse_args()
    refuse_unknown(parser, arguments.envs, GOALS)
    with checked_goals() as goals:
        if arguments.seeds:
            print(f"| env | goal | IQM | 95% interval | each seed |\n{'|---' * 5}|")
            for env in arguments.envs:
                print(score_row(env, arguments.first_seed, arguments.seeds, goals), flush=True)
        if arguments.repeats:
            print(f"\n| env | contender | seconds | Rollyard's share of that |\n{'|---' * 4}|")
            for env in filter(RACES.__contains__, arguments.envs):
                for row in race_rows(env, arguments.repeats, goals):
                    print(row, flush=True)


if __name__ == "__main__":
    main()
