"""Runs the peer's sweep, and prints the times of its start and its end. Started by sweeps.py."""

import os
import sys
import time
from pathlib import Path

from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback

from benchmarks.peers import rllib_config
from benchmarks.workloads import SWEEP, SWEEP_SPACE, SWEEP_STEPS
from rollyard.cluster.local import local_ray


def main(trials: int) -> tuple[float, float]:
    config = rllib_config(SWEEP).training(
        lr=tune.loguniform(*SWEEP_SPACE["params.lr"]["log_uniform"]),
        lambda_=tune.uniform(*SWEEP_SPACE["params.gae_lambda"]["uniform"]),
        clip_param=tune.uniform(*SWEEP_SPACE["params.clip"]["uniform"]),
    )
    # About as often as with RLlib's default batch. At every update the callback would cost more.
    config.reporting(min_sample_timesteps_per_iteration=4 * SWEEP.batch_size)
    with local_ray(len(os.sched_getaffinity(0)), {}):
        tracking = MLflowLoggerCallback(
            f"sqlite:///{Path.cwd()}/mlflow.db", experiment_name="stock"
        )
        tuner = tune.Tuner(
            "PPO",
            param_space=config,
            tune_config=tune.TuneConfig(num_samples=trials),
            run_config=tune.RunConfig(
                storage_path=str(Path.cwd()),
                stop={"num_env_steps_sampled_lifetime": SWEEP_STEPS},
                callbacks=[tracking],
                verbose=0,
            ),
        )
        began = time.time()  # after the imports and Ray's start
        if errors := tuner.fit().errors:
            raise errors[0]
        return began, time.time()


if __name__ == "__main__":
    print("\n{} {}".format(*main(int(sys.argv[1]))))
