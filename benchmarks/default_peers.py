"""Trains a peer with its default settings for some CPU seconds. Started by held_out.py.

As Rollyard does, it is evaluated ten times, and its best policy is scored on other episodes. Unlike
Rollyard, it is charged for none of those episodes.
"""

import importlib
import io
import json
import statistics
import sys
import time
from typing import Any, NamedTuple

from benchmarks.peers import make_env

FINAL_EPISODES = 20
_EVALUATIONS, _PERIODIC_EPISODES = 10, 4


class Curve(NamedTuple):
    points: list[tuple[float, float]]  # CPU seconds since the process started, and a greedy return
    score: float
    steps: int
    cpu_seconds: float


def mean_return(model: Any, env: Any, seeds: range) -> float:
    returns = []
    for seed in seeds:
        (observation, _), total, has_ended = env.reset(seed=seed), 0.0, False
        while not has_ended:
            action, _ = model.predict(observation, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, has_ended = total + float(reward), terminated or truncated
        returns.append(total)
    return statistics.mean(returns)


def train(library: str, algorithm: str, name: str, seed: int, budget: float) -> Curve:
    kind = getattr(importlib.import_module(library), algorithm.upper())
    model, env = kind("MlpPolicy", make_env(name), seed=seed, device="cpu"), make_env(name)
    points: list[tuple[float, float]] = []
    best, evaluating = io.BytesIO(), 0.0

    def elapsed() -> float:
        return time.process_time() - evaluating

    def goes_on(*_: Any) -> bool:
        nonlocal best, evaluating
        if (seconds := elapsed()) >= budget * (len(points) + 1) / _EVALUATIONS:
            score = mean_return(model, env, range(_PERIODIC_EPISODES))
            if all(score >= earlier for _, earlier in points):
                model.save(best := io.BytesIO(), exclude=["exploration_schedule"])
            points.append((seconds, score))
            evaluating = time.process_time() - seconds
        return seconds < budget

    if algorithm == "dqn":  # its exploration decays over a share of the budget, which here is time
        by_share_left = model.exploration_schedule
        model.exploration_schedule = lambda _: by_share_left(1 - elapsed() / budget)
    model.learn(10**9, goes_on)
    best.seek(0)
    final_seeds = range(1000, 1000 + FINAL_EPISODES)
    score = mean_return(kind.load(best, device="cpu"), env, final_seeds)
    return Curve(points, score, model.num_timesteps, points[-1][0])


if __name__ == "__main__":
    library, algorithm, env, seed, seconds = sys.argv[1:]
    print(f"\n{json.dumps(train(library, algorithm, env, int(seed), float(seconds)))}")
