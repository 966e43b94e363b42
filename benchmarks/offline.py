"""`iql` and `bc` beside d3rlpy's, on one core and the same logs.

python -m benchmarks.offline [speed] [Hopper-v5] [HalfCheetah-v5]

The logs mix the sampled episodes of a PPO that is half trained with those of a better one. They are
kept in build/offline-logs. Both sides train in this process, and only their updates are timed.
"""

import contextlib
import functools
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import torch

from benchmarks.commands import (
    chosen_names,
    import_peers_from,
    in_turns,
    median_ratio,
    ratio_with_spread,
    rollyard_json,
)
from benchmarks.goals import Goals, checked_goals, iqm
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.environment.source import EnvSource
from rollyard.tasks.env.single.defaults import with_defaults_from

BUILD = Path(__file__).parents[1] / "build"
ENVS = "Hopper-v5", "HalfCheetah-v5"
_TEACHERS, _ROWS_OF_EACH = (50_000, 300_000), 40_000
_BATCH, _SEEDS, _EPISODES = 256, range(1000, 1003), 10
_UPDATES = 4000, 20_000  # the second is about the default budget for these logs
_SPEED_GOALS, _TIMED = {256: 2.5, 64: 10}, {256: 200, 64: 600}  # by width

Act = Callable[[np.ndarray], np.ndarray]


@functools.cache
def d3rlpy() -> Any:
    import_peers_from("offline-peers")
    import d3rlpy

    return d3rlpy


def logs_of(env: str) -> Path:
    folder = BUILD / "offline-logs" / env
    for steps in _TEACHERS:
        if not (own := folder / str(steps)).is_dir():
            run = rollyard_json("train", env, steps=steps, storage=BUILD / "offline-teachers")
            score = rollyard_json("evaluate", run["run_dir"], "--sample", "--episodes", 5)
            episodes = round(_ROWS_OF_EACH / score["episode_length_mean"])
            options = "--sample", "--episodes", episodes, "--output", own
            rollyard_json("record", run["run_dir"], *options)
    return folder


def ours(env: str, name: str, width: int, updates: int, seed: int) -> tuple[Act, float]:
    """The last policy, and the updates a CPU second."""
    settings = {"algorithm": name, "dataset": logs_of(env), "steps": updates * _BATCH, "seed": seed}
    settings |= {"policy.hidden": [width, width], "policy.activation": "relu"}
    experiment = resolve(env, keyword_layer(settings)).experiment
    experiment = with_defaults_from(experiment, EnvSource.of(experiment).plain_batch(1))
    trainer = experiment.spec.build_trainer(experiment, None)
    started = time.process_time()
    trainer.train_until(experiment.steps)
    return trainer.export_policy().act, updates / (time.process_time() - started)


def theirs(env: str, name: str, width: int, updates: int, seed: int) -> tuple[Act, float]:
    """With the scalers and the rates of d3rlpy's own script for IQL on such logs."""
    peer = d3rlpy()
    table = pd.concat(map(pd.read_parquet, sorted(logs_of(env).glob("*/*.parquet"))))
    columns = [table.filter(regex=f"^{root}_").to_numpy() for root in ("obs", "action")]
    columns += [table[key].to_numpy(np.float32) for key in ("reward", "terminated", "truncated")]
    encoder = peer.models.VectorEncoderFactory([width, width])
    shared = {
        "batch_size": _BATCH,
        "observation_scaler": peer.preprocessing.StandardObservationScaler(),
    }
    if name == "bc":
        config = peer.algos.BCConfig(encoder_factory=encoder, **shared)
    else:
        encoders = {f"{part}_encoder_factory": encoder for part in ("actor", "critic", "value")}
        rewards = peer.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)
        config = peer.algos.IQLConfig(reward_scaler=rewards, **encoders, **shared)
    peer.seed(seed)
    learner, times = config.create(), []
    with contextlib.redirect_stdout(io.StringIO()):
        learner.fit(
            peer.dataset.MDPDataset(*columns),
            updates,
            updates,
            logger_adapter=peer.logging.NoopAdapterFactory(),
            show_progress=False,
            callback=lambda *_: times.append(time.process_time()),
        )
    return lambda seen: learner.predict(seen[None])[0], (updates - 1) / (times[-1] - times[0])


def return_of(env_name: str, act: Act) -> float:
    env, total = gymnasium.make(env_name), 0.0
    for seed in range(_EPISODES):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, is_over = total + float(reward), terminated or truncated
    return total / _EPISODES


def speed(goals: Goals) -> None:
    print("| algorithm | layers | updates a second | over d3rlpy |")
    for name in ("iql", "bc"):
        for width, goal in _SPEED_GOALS.items():
            contenders = {
                side.__name__: lambda run=side, n=name, w=width: run(ENVS[1], n, w, _TIMED[w], 0)[1]
                for side in (ours, theirs)
            }
            both = in_turns(contenders, 3).values()
            goals.at_least(f"{name} at {width}: the ratio to d3rlpy", median_ratio(*both), goal)
            cells = name, f"{width} x {width}", f"{np.median(next(iter(both))):,.0f}"
            print(f"| {' | '.join(cells)} | {ratio_with_spread(*both)} |", flush=True)


def quality(env: str, updates: int, goals: Goals) -> None:
    scores = [
        [return_of(env, side(env, "iql", 64, updates, seed)[0]) for seed in _SEEDS]
        for side in (ours, theirs)
    ]
    parts = map(pd.read_parquet, sorted(logs_of(env).glob("*/*.parquet")))
    logged = " and ".join(f"{part.reward.sum() / part.episode.nunique():,.0f}" for part in parts)
    cells = ["; ".join(f"{score:,.0f}" for score in each) for each in scores]
    ratio = iqm(scores[0]) / iqm(scores[1])
    print(f"| {env} | {logged} | {updates:,} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)
    goals.at_least(f"{env} after {updates:,} updates: the score over d3rlpy's", ratio, 0.95)


def main() -> None:
    torch.set_num_threads(1)
    with checked_goals() as goals:
        for name in chosen_names(("speed", *ENVS), __doc__):
            if name == "speed":
                speed(goals)
                continue
            for updates in _UPDATES:
                quality(name, updates, goals)


if __name__ == "__main__":
    main()
