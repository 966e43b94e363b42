"""PPO's defaults that follow from the env's spaces and the budget.

docs/performance.md has the measurements behind them.
"""

import math
from typing import TYPE_CHECKING, Any

from rollyard.config.schema import Experiment
from rollyard.training.spec import FEW_CONTROLS, starts_from_nothing

if TYPE_CHECKING:
    from rollyard.environment.batch.base import EnvBatch

FOLLOW_THE_ENV = (
    *("policy.activation", "policy.log_std_init"),
    *("params.epochs", "params.exploration", "params.action_noise", "params.pink_steps"),
)
_LONG_RUN, _PINK_SHARE, _MOST_PINK_STEPS = 500_000, 0.2, 20_000


def ppo_defaults(experiment: Experiment, envs: "EnvBatch") -> dict[str, Any]:
    controls, chosen = envs.decoder.num_continuous, dict[str, Any]()
    if controls:  # the noise of all the actions together then has a length of one
        chosen["policy.log_std_init"] = round(math.log(1 / controls) / 2, 2)
    if envs.encoder.images or experiment.policy.needs_torch:
        return chosen
    # A ReLU learns sooner, but it is unsteady with many controls or with rare, large costs.
    has_costs = bool(experiment.taught_bounds)
    if controls <= FEW_CONTROLS and not has_costs:
        chosen["policy.activation"] = "relu"
    if experiment.steps >= _LONG_RUN:
        chosen["params.epochs"] = 5
    if not starts_from_nothing(experiment):
        return chosen
    if experiment.resources.learners < 2 and not envs.encoder.sets:
        chosen["params.exploration"] = "auto"
    # Pink noise finds what only a long push reaches. It also biases the gradient, so it ends soon.
    if (
        0 < controls <= FEW_CONTROLS
        and not has_costs
        and "params.action_noise" in experiment.undecided
    ):
        steps = min(math.ceil(_PINK_SHARE * experiment.steps), _MOST_PINK_STEPS)
        chosen |= {"params.action_noise": "pink", "params.pink_steps": steps}
    return chosen
