"""Times one peer on one workload, and prints its steps a second. Started by speed.py."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, Workload

SECONDS = 15


def steady_speed(one_batch: Callable[[], object], workload: Workload) -> float:
    """Whole rounds of sampling and learning, after one that is not timed."""
    one_batch()
    started, batches = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        one_batch()
        batches += 1
    return batches * workload.batch_size / (time.perf_counter() - started)


def stock_config(workload: Workload) -> Any:
    from ray.rllib.algorithms.ppo import PPOConfig

    return (
        PPOConfig()
        .environment(workload.env)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=workload.num_envs,
            rollout_fragment_length=workload.rollout_steps,
        )
        .training(
            train_batch_size_per_learner=workload.batch_size,
            minibatch_size=workload.minibatch_size,
            num_epochs=workload.epochs,
            lr=workloads.LR,
            gamma=workloads.GAMMA,
            lambda_=workloads.GAE_LAMBDA,
            clip_param=workloads.CLIP,
            vf_loss_coeff=workloads.VALUE_COEF,
            grad_clip=workloads.MAX_GRAD_NORM,
            vf_clip_param=math.inf,
            use_kl_loss=False,
        )
        .rl_module(
            model_config={
                "fcnet_hiddens": [64, 64],
                "fcnet_activation": "tanh",
                "vf_share_layers": False,
            }
        )
        .debugging(log_sys_usage=False)
    )


def stock_rllib(workload: Workload) -> float:
    from rollyard.cluster.local import local_ray

    with local_ray(1, {}):
        return steady_speed(stock_config(workload).build_algo().train, workload)


def stable_baselines3(workload: Workload) -> float:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    model = PPO(
        "MlpPolicy",
        make_vec_env(workload.env, workload.num_envs),
        n_steps=workload.rollout_steps,
        batch_size=workload.minibatch_size,
        n_epochs=workload.epochs,
        learning_rate=workloads.LR,
        gamma=workloads.GAMMA,
        gae_lambda=workloads.GAE_LAMBDA,
        clip_range=workloads.CLIP,
        vf_coef=workloads.VALUE_COEF,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        device="cpu",
    )
    return steady_speed(
        lambda: model.learn(workload.batch_size, reset_num_timesteps=False), workload
    )


PEERS = {"stock RLlib": stock_rllib, "Stable-Baselines3": stable_baselines3}

if __name__ == "__main__":
    print(PEERS[sys.argv[1]](WORKLOADS[sys.argv[2]]))
