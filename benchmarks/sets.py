"""Policies that pick from a set: their scores, their speed, and how they grow with the items.

python -m benchmarks.sets [jobs] [tours] [speed] [growth]
"""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import rollyard
from benchmarks import speed as speeds
from benchmarks.commands import (
    chosen_names,
    in_turns,
    median_ratio,
    ratio_with_spread,
    rollyard_train,
)
from benchmarks.goals import Goals, checked_goals
from benchmarks.tours import Tour, nearest, shortest_length
from benchmarks.workloads import JOBS, WORKLOADS

_SEEDS, _TOURS = range(900, 903), 200
# The goal, and the rule's score on the episodes that the goal was set on.
_JOB_GOALS = {"5 to 10 jobs": (-3.35, -3.37), "30 jobs": (-1.85, -1.67)}
_MOST_LENGTH, _MOST_GROWTH, _MOST_FOR_ROOM = 1.08, 12, 2
_TOUR_SETTINGS = {
    "steps": 200_000,
    "policy": {"picks": "cities", "hidden": [32, 32], "set_layers": 1},
    "params": {"num_envs": 64, "rollout_steps": 32, "epochs": 3, "gae_lambda": 0.7, "lr": 0.003},
    "evaluation.periodic_episodes": 50,
}


def jobs(goals: Goals) -> None:
    """The policy must reach each goal, and also the goal's share of the rule's cost."""
    evaluation = {"episodes": 1000, "baseline": f"{JOBS}:apparent_tardiness"}
    evaluation["scenarios"] = {"large": {"fewest": 30, "most": 30}}
    settings = {"steps": 300_000, "policy.picks": "observation", "evaluation": evaluation}
    for seed in _SEEDS:
        result = rollyard_train(f"{JOBS}:WaitingJobs", settings | {"seed": seed}, one_core=True)
        scores = result | {"return_mean": result["eval_return_mean"]}, result["scenarios"]["large"]
        for (name, (goal, reference)), score in zip(_JOB_GOALS.items(), scores, strict=True):
            own, rule = score["return_mean"], score["baseline_return_mean"]
            print(f"| {name} | {seed} | {own:.3f} | {rule:.3f} |", flush=True)
            goals.at_least(f"{name}, seed {seed}: the return", own, goal)
            goals.at_most(
                f"{name}, seed {seed}: the cost over the rule's", own / rule, goal / reference
            )


def tours(goals: Goals) -> None:
    env, shortest = Tour(), []
    for seed in range(_TOURS):
        env.reset(seed=seed)
        shortest.append(shortest_length(env.cities))

    def over_the_optimum(act: Any) -> float:
        length = 0.0
        for seed in range(_TOURS):
            (observation, _), is_over = env.reset(seed=seed), False
            while not is_over:
                observation, reward, is_over, _, _ = env.step(act(observation))
                length -= reward
        return length / np.sum(shortest)

    print(f"| the nearest city | {over_the_optimum(nearest):.3f} |", flush=True)
    for encoder in ("pool", "attention"):
        ratios = []
        for seed in _SEEDS:
            with tempfile.TemporaryDirectory() as storage:
                own = {"seed": seed, "policy.set_encoder": encoder, "storage": storage}
                named = f"{Path(__file__).with_name('tours.py')}:Tour"
                result = rollyard_train(named, _TOUR_SETTINGS | own, one_core=True)
                ratios.append(over_the_optimum(rollyard.load_policy(result["policy_dir"]).act))
        each = "; ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"| {encoder} | {each} | {result['steps_per_second']:,.0f} |", flush=True)
    goals.at_most("attention: the worst seed's length over the optimum", max(ratios), _MOST_LENGTH)


def speed(goals: Goals) -> None:
    print(speeds.row("sets", 3, goals), flush=True)


def growth(goals: Goals) -> None:
    def timer(count: int, room: int) -> Any:
        workload = replace(WORKLOADS["sets"], env=f"{JOBS}:WaitingJobs", rollyard_steps=20_480)
        extra = workload.extra | {"env_config": {"fewest": count, "most": count, "room": room}}
        return functools.partial(speeds.our_speed, replace(workload, extra=extra))

    sizes = {"10 jobs": (10, 10), "100 jobs": (100, 100), "1,000 jobs": (1000, 1000)}
    sizes["10 jobs, with room for 1,000"] = 10, 1000
    ten, hundred, thousand, roomy = in_turns({k: timer(*v) for k, v in sizes.items()}, 2).values()
    for name, faster, slower, most in (
        ("100 jobs over 10", ten, hundred, _MOST_GROWTH),
        ("1,000 jobs over 100", hundred, thousand, _MOST_GROWTH),
        ("room for 1,000 over room for 10", ten, roomy, _MOST_FOR_ROOM),
    ):
        print(f"| {name} | {ratio_with_spread(faster, slower)} |", flush=True)
        goals.at_most(f"the time of a step with {name}", median_ratio(faster, slower), most)


def main() -> None:
    parts = {part.__name__: part for part in (jobs, tours, speed, growth)}
    with checked_goals() as goals:
        for name in chosen_names(parts, __doc__):
            parts[name](goals)


if __name__ == "__main__":
    main()
