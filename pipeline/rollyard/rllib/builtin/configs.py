"""Each algorithm's params under RLlib's names."""

from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dreamerv3 import DreamerV3Config
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig

from rollyard.config.schema import Experiment
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.rllib.builtin.dreamer_learner import DreamerFixes
from rollyard.rllib.builtin.further_settings import apply_further_settings
from rollyard.rllib.builtin.learners import VtraceFixes, mix_into_learner
from rollyard.rllib.builtin.params import RllibParams

Settings = dict[str, Any]

# The attributes that take a param as it is, for each algorithm that has the param.
_RENAMED = {
    "gamma": "gamma",
    "max_grad_norm": "grad_clip",
    "rollout_steps": "rollout_fragment_length",
    "entropy_coef": "entropy_coeff",
    "value_coef": "vf_loss_coeff",
    "clip": "clip_param",
    "epochs": "num_epochs",
    "gae_lambda": "lambda_",
    "sequences": "batch_size_B",
    "sequence_steps": "batch_length_T",
    "horizon": "horizon_H",
} | {name: name for name in ("model_size", "training_ratio")}


def _rates(experiment: Experiment, *names: str, factor: float = 1) -> Settings:
    params: Any = experiment.params
    lr = params.lr * factor
    # RLlib treats a learning rate of zero as unset, so the decay stops just above it.
    decaying = [[0, lr], [experiment.steps, lr / 1000]]
    return dict.fromkeys(names, decaying if params.lr_schedule == "linear" else lr)


def _impala(experiment: Experiment, params: Any) -> Settings:
    return _ppo(experiment, params) | {"use_env_runner_state_server": False}


def _appo(experiment: Experiment, params: Any) -> Settings:
    # Without the learner's thread these only multiply the target network's period.
    sizes = "circular_buffer_num_batches", "circular_buffer_iterations_per_batch"
    return _impala(experiment, params) | dict.fromkeys(sizes, 1) | {"use_circular_buffer": False}


def _ppo(experiment: Experiment, params: Any) -> Settings:
    sizes = {
        "_train_batch_size_per_learner": params.batch_size,
        "minibatch_size": dict(params).get("minibatch_size"),
    }
    return _rates(experiment, "lr") | sizes


def _dreamer(experiment: Experiment, params: Any) -> Settings:
    limits = (f"{part}_grad_clip_by_global_norm" for part in ("actor", "critic"))
    return (
        _rates(experiment, "world_model_lr")
        | _rates(experiment, "actor_lr", "critic_lr", factor=0.3)
        | dict.fromkeys(limits, params.max_grad_norm or float("inf"))
        | {"entropy_scale": params.entropy_coef, "grad_clip": None, "symlog_obs": "auto"}
        | {"replay_buffer_config": {"type": "EpisodeReplayBuffer", "capacity": params.buffer_size}}
    )


# RLlib's config, what follows from the params, and defaults that `params.rllib` may replace.
_RECIPES: dict[str, tuple[type, Callable[[Experiment, Any], Settings], Settings]] = {
    "rllib_ppo": (PPOConfig, _ppo, {"use_kl_loss": False, "vf_clip_param": 1e9}),
    "appo": (APPOConfig, _appo, {}),
    "impala": (IMPALAConfig, _impala, {}),
    "dreamerv3": (DreamerV3Config, _dreamer, {}),
}


def build_config(experiment: Experiment, decoder: ActionDecoder) -> AlgorithmConfig:
    """Build and check RLlib's config. Only the env remains to be set."""
    params, resources = experiment.params, experiment.resources
    assert isinstance(params, RllibParams)
    kind, derive, defaults = _RECIPES[experiment.algorithm]
    config = kind()
    renamed = {_RENAMED[name]: value for name, value in params if name in _RENAMED}
    fixed = {key: value for key, value in renamed.items() if hasattr(config, key)}
    fixed |= derive(experiment, params) | {
        "num_env_runners": resources.env_runners,
        "num_envs_per_env_runner": params.num_envs // max(resources.env_runners, 1),
        "num_learners": 0,
        "num_gpus_per_learner": resources.gpus,
        "grad_clip_by": "global_norm",
        # The decoder scales and clips actions.
        "normalize_actions": False,
        "clip_actions": False,
        # A lost runner restarts the trial from its checkpoint, and an env's error ends it.
        "restart_failed_env_runners": False,
        "sample_timeout_s": None,
        "min_time_s_per_iteration": None,
        "log_sys_usage": False,
    }
    for key, value in (defaults | fixed).items():
        setattr(config, key, value)
    if experiment.algorithm != "dreamerv3":
        config.rl_module(model_config=_model(experiment, decoder))
    apply_further_settings(config, experiment, fixed.keys(), _RENAMED)
    if isinstance(config, IMPALAConfig):
        mix_into_learner(config, VtraceFixes)
    if isinstance(config, DreamerV3Config):
        mix_into_learner(config, DreamerFixes)
    return config


def _model(experiment: Experiment, decoder: ActionDecoder) -> Settings:
    hidden, activation = experiment.policy.hidden, experiment.policy.activation
    return {
        "fcnet_hiddens": hidden,
        "fcnet_activation": activation,
        "vf_share_layers": False,
        "free_log_std": not decoder.num_options,
    }
