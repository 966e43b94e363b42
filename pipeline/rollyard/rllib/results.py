"""RLlib's result dict under the metric names that every algorithm shares."""

import math
from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys

from rollyard.rllib.algorithm import LEARNING_SECONDS, SAMPLING_SECONDS

# MLflow shows the groups in alphabetical order, and these names put the returns first.
_FROM_ENV_RUNNERS = {
    "train/return_mean": keys.EPISODE_RETURN_MEAN,
    "train/return_min": keys.EPISODE_RETURN_MIN,
    "train/return_max": keys.EPISODE_RETURN_MAX,
    "train/episode_length_mean": keys.EPISODE_LEN_MEAN,
    "train/episodes": keys.NUM_EPISODES_LIFETIME,
}
_FROM_LEARNER = {
    "update/policy_loss": "policy_loss",
    "update/entropy": "entropy",
    "update/approx_kl": "approx_kl",
    "update/clip_fraction": "clip_fraction",
    "update/action_std": "action_std",
    "value/loss": "value_loss",
    "value/explained_variance": "explained_variance",
    "value/reward_scale": "reward_scale",
    "update/grad_norm": "grad_norm",
    "update/epochs": "epochs",
    "update/lr": "lr",
    "update/clip": "clip",
    "update/entropy_coef": "entropy_coef",
}


def env_steps_in(result: dict[str, Any]) -> int:
    return int(result[keys.NUM_ENV_STEPS_SAMPLED_LIFETIME])


def metrics_in(result: dict[str, Any]) -> dict[str, float]:
    """A metric that has no value yet, such as a return before any episode ends, is left out."""
    runners, timers = result[keys.ENV_RUNNER_RESULTS], result[keys.TIMERS]
    learner = result[keys.LEARNER_RESULTS][DEFAULT_MODULE_ID]
    metrics = {name: runners.get(key) for name, key in _FROM_ENV_RUNNERS.items()}
    metrics |= {name: learner.get(key) for name, key in _FROM_LEARNER.items()}
    sampling, learning = timers[SAMPLING_SECONDS], timers[LEARNING_SECONDS]
    metrics["speed/sampling_share"] = sampling / (sampling + learning)
    return {k: float(v) for k, v in metrics.items() if v is not None and math.isfinite(v)}
