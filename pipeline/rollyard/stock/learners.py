"""What Rollyard needs of RLlib's learners: their whole state, their device and their metrics."""

import math
from typing import Any

import torch
from ray.rllib.core import COMPONENT_OPTIMIZER, DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner import Learner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rollyard.errors import InputError
from rollyard.experiment.schema import Experiment

# Tensors that these learners adapt, and leave out of their own state.
_ADAPTED = ("curr_log_alpha", "curr_kl_coeffs_per_module", "moving_avg_sqd_adv_norms_per_module")
_METRICS = {
    "policy_loss": "update/policy_loss",
    "pi_loss": "update/policy_loss",
    "ACTOR_L_total": "update/policy_loss",
    "entropy": "update/entropy",
    "alpha_value": "update/entropy_coef",
    "WORLD_MODEL_L_total": "update/model_loss",
    "default_optimizer_learning_rate": "update/lr",
    "policy_learning_rate": "update/lr",
    "world_model_learning_rate": "update/lr",
    "vf_loss": "value/loss",
    "qf_loss": "value/loss",
    "CRITIC_L_total": "value/loss",
    "qf_mean": "value/q_mean",
}


def require_device(experiment: Experiment) -> None:
    if experiment.resources.gpus and not torch.cuda.is_available():
        # RLlib would carry on with the CPU, and say nothing.
        raise InputError(
            f"A GPU is asked for, but torch {torch.__version__} cannot use one here. "
            "Install a CUDA build of torch, or ask for no GPU."
        )


def adapted_values(learner: Any) -> dict[str, Any]:
    held = (name for name in _ADAPTED if hasattr(learner, name))
    return {name: getattr(learner, name)[DEFAULT_MODULE_ID].tolist() for name in held}


def restore(learner: Any, state: dict[str, Any], adapted: dict[str, Any], env_steps: int) -> None:
    """A fresh `learner` keeps its own rates, where `state` would bring back the saved ones."""
    # The base class's hook moves the rates' schedules on, and does nothing else.
    Learner.after_gradient_based_update(
        learner, timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: env_steps}
    )
    for name, fresh in learner.get_state(COMPONENT_OPTIMIZER)[COMPONENT_OPTIMIZER].items():
        state[COMPONENT_OPTIMIZER][name]["state"]["param_groups"] = fresh["state"]["param_groups"]
    learner.set_state(state)
    for name, value in adapted.items():
        getattr(learner, name)[DEFAULT_MODULE_ID].data.copy_(torch.tensor(value))


def learner_metrics(report: dict[str, Any]) -> dict[str, float]:
    """Of one module's report, under the names that all algorithms share."""
    values = {name: report[key] for key, name in _METRICS.items() if key in report}
    plain = {name: float(v.peek() if hasattr(v, "peek") else v) for name, v in values.items()}
    return {name: value for name, value in plain.items() if math.isfinite(value)}
