"""What Rollyard needs of RLlib's learners: their whole state, their device and their metrics."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from ray.rllib.core import COMPONENT_OPTIMIZER, DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner import Learner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rollyard.errors import RunError

_HUGE = 1e10
# Tensors that these learners adapt, and leave out of their own state.
_ADAPTED = ("curr_log_alpha", "curr_kl_coeffs_per_module", "moving_avg_sqd_adv_norms_per_module")
_METRICS = {
    "policy_loss": "update/policy_loss",
    "mean_pi_loss": "update/policy_loss",
    "ACTOR_L_total": "update/policy_loss",
    "entropy": "update/entropy",
    "alpha_value": "update/entropy_coef",
    "WORLD_MODEL_L_total": "update/model_loss",
    "default_optimizer_learning_rate": "update/lr",
    "policy_learning_rate": "update/lr",
    "world_model_learning_rate": "update/lr",
    "vf_loss": "value/loss",
    "mean_vf_loss": "value/loss",  # IMPALA's other one is a sum
    "qf_loss": "value/loss",
    "CRITIC_L_total": "value/loss",
    "qf_mean": "value/q_mean",
}


@contextlib.contextmanager
def divergence_named(learner: Any) -> Iterator[None]:
    """RLlib would go on with such weights, or fail on what they give."""
    module = learner.module[DEFAULT_MODULE_ID]
    try:
        yield
    finally:
        # DreamerV3 also has untrained parameters, which hold NaN until its first update.
        trained = (weights for weights in module.parameters() if weights.requires_grad)
        if not all(weights.abs().max() < _HUGE for weights in trained):
            raise RunError(
                "Training diverged: the weights have grown past any use. Lower params.lr, and "
                "keep normalisation and params.max_grad_norm on."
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
