"""A value head outside the product, for the critics of PPO and of SAC: quantile regression."""

from dataclasses import replace

import torch

from rollyard.algorithms.off_policy import spec as off_policy
from rollyard.algorithms.off_policy.learner import OffPolicyLearner
from rollyard.algorithms.on_policy import spec as on_policy
from rollyard.algorithms.on_policy.learner import OnPolicyLearner
from rollyard.nn.value_heads import ValueHead


class QuantileHead(ValueHead):
    width, is_linear = 5, True

    def values(self, outputs):
        return outputs.mean(dim=-1)

    def losses(self, outputs, returns):
        levels = (torch.arange(self.width, device=outputs.device) + 0.5) / self.width
        errors = returns[..., None] - outputs
        return torch.maximum(levels * errors, (levels - 1) * errors).mean(dim=-1)


class QuantilePPO(OnPolicyLearner):
    value_head = QuantileHead()


class QuantileSAC(OffPolicyLearner):
    value_head = QuantileHead()


USUAL = {spec.name: spec for spec in (*on_policy.SPECS, *off_policy.SPECS)}
SPECS = [
    replace(USUAL["ppo"], name="quantile_ppo", learner=f"{__name__}:QuantilePPO"),
    replace(USUAL["sac"], name="quantile_sac", learner=f"{__name__}:QuantileSAC"),
]
