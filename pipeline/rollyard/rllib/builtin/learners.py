"""What Rollyard needs of RLlib's learners: their whole state, metrics and two fixes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from ray.rllib.core import COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID, Columns
from ray.rllib.core.learner.learner import Learner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rollyard.core.errors import RunError

_HUGE = 1e10
# Tensors that these learners adapt, and leave out of their own state.
_ADAPTED = ("curr_kl_coeffs_per_module",)
_METRICS = {
    "policy_loss": "update/policy_loss",
    "mean_pi_loss": "update/policy_loss",
    "ACTOR_L_total": "update/policy_loss",
    "entropy": "update/entropy",
    "WORLD_MODEL_L_total": "update/model_loss",
    "default_optimizer_learning_rate": "update/lr",
    "world_model_learning_rate": "update/lr",
    "vf_loss": "value/loss",
    "mean_vf_loss": "value/loss",  # IMPALA's other one is a sum
    "CRITIC_L_total": "value/loss",
}

# In a log-probability: enough for an importance weight of zero, and its inverse is still finite.
_DOMINANT = 50.0


@contextlib.contextmanager
def divergence_named(learner: Any) -> Iterator[None]:
    """Report huge or NaN weights as divergence. RLlib would go on, or fail on their outputs."""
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
    """Keep the fresh `learner`'s learning rates, which `state` would otherwise overwrite."""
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
    """The metrics in one module's report, under the names that all algorithms share."""
    values = {name: report[key] for key, name in _METRICS.items() if key in report}
    plain = {name: float(v.peek() if hasattr(v, "peek") else v) for name, v in values.items()}
    return {name: value for name, value in plain.items() if math.isfinite(value)}


class VtraceFixes:
    """Two fixes to the learners of IMPALA and APPO."""

    def update(self: Any, *, return_state: bool = False, **arguments: Any) -> Any:
        """Update in the caller's thread. Remote runners still sample meanwhile.

        RLlib hands each batch to a thread of its own. An error there leaves the trial waiting for
        ever, and a checkpoint can catch it in mid-update.
        """
        report = Learner.update(self, **arguments)
        if return_state:
            state = self.get_state(COMPONENT_RL_MODULE, inference_only=True)
            report["_rl_module_state_after_update"] = state
        return report

    def compute_loss_for_module(self, *, batch: Any, **arguments: Any) -> Any:
        """Bootstrap from the value at the end of a rollout and at a time limit.

        RLlib adds a masked step that holds the last observation, with no reward and no future.
        V-trace would pull its value to zero, unless the step has no importance weight.
        """
        log_probs = batch[Columns.ACTION_LOGP]
        log_probs = torch.where(batch[Columns.LOSS_MASK].bool(), log_probs, log_probs + _DOMINANT)
        fixed = dict(batch) | {Columns.ACTION_LOGP: log_probs}
        return super().compute_loss_for_module(batch=fixed, **arguments)  # type: ignore[misc]


def mix_into_learner(config: Any, mixin: type) -> None:
    """The config's learner may be the user's own, so it is extended and not replaced."""
    kind = config.learner_class
    config.learners(learner_class=type(kind.__name__, (mixin, kind), {}))
