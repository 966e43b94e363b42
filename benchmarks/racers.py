"""Trains one peer until it reaches a score, and prints whether it did. Started by scores.py."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import RLLIB, SB3, SWEEP


class Race(NamedTuple):
    """Every contender plays `episodes` greedily after `every` steps, and stops at the goal."""

    steps: int
    every: int
    episodes: int
    # RL Baselines3 Zoo's tuned settings.
    num_envs: int
    normalized: bool
    settings: dict[str, Any]


_CART_POLE = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
_CART_POLE_DECAYS = {
    "learning_rate": lambda left: 1e-3 * left,
    "clip_range": lambda left: 0.2 * left,
}
_PENDULUM = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
_SMOOTH_NOISE = {"use_sde": True, "sde_sample_freq": 4}
_ACROBOT = {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}
RACES = {
    "CartPole-v1": Race(100_000, 8192, 10, 8, False, _CART_POLE | _CART_POLE_DECAYS),
    "Pendulum-v1": Race(100_000, 8192, 50, 4, False, _PENDULUM | _SMOOTH_NOISE),
    "Acrobot-v1": Race(1_000_000, 49_152, 50, 16, True, _ACROBOT),
}


def stable_baselines3(env: str, goal: float, seed: int) -> bool:
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    race = RACES[env]
    envs, others = make_vec_env(env, race.num_envs, seed), make_vec_env(env, 10, seed + 1000)
    if race.normalized:
        envs, others = VecNormalize(envs), VecNormalize(others, training=False, norm_reward=False)
    evaluation = EvalCallback(
        others,
        StopTrainingOnRewardThreshold(goal),
        n_eval_episodes=race.episodes,
        eval_freq=race.every // race.num_envs,
        verbose=0,
    )
    PPO("MlpPolicy", envs, seed=seed, device="cpu", **race.settings).learn(race.steps, evaluation)
    return bool(evaluation.best_mean_reward >= goal)


def stock_rllib(env: str, goal: float, seed: int) -> bool:
    """Under Tune, with Ray's MLflow callback, which hears one result for each evaluation."""
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    from benchmarks.peers import rllib_config
    from rollyard.cluster.local import local_ray

    race, score = RACES[env], "evaluation/env_runners/episode_return_mean"
    config = (
        rllib_config(SWEEP)
        .environment(env)
        .training(lr=1e-3)
        .debugging(seed=seed)
        .reporting(min_sample_timesteps_per_iteration=race.every)
        .evaluation(
            evaluation_interval=1,
            evaluation_duration=race.episodes,
            evaluation_config={
                "explore": False,
                "metrics_num_episodes_for_smoothing": race.episodes,
            },
        )
    )
    with local_ray(1, {}):
        tracking = MLflowLoggerCallback(f"sqlite:///{Path.cwd()}/mlflow.db", experiment_name=env)
        run = tune.RunConfig(
            storage_path=str(Path.cwd()),
            stop={score: goal, "num_env_steps_sampled_lifetime": race.steps},
            callbacks=[tracking],
            verbose=0,
        )
        (result,) = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    if result.error:
        raise result.error
    return bool(result.metrics["evaluation"]["env_runners"]["episode_return_mean"] >= goal)


if __name__ == "__main__":
    peer, env, goal, seed = sys.argv[1:]
    racer = {SB3: stable_baselines3, RLLIB: stock_rllib}[peer]
    print(f"\n{racer(env, float(goal), int(seed))}")
