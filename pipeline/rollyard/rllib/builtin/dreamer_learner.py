"""Two fixes to RLlib's DreamerV3 learner (Hafner et al., 2023, arXiv:2301.04104)."""

from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from torch import Tensor


class DreamerFixes:
    def build(self) -> None:
        # RLlib makes a distribution for each imagined step. Its checks take an eighth of the time.
        torch.distributions.Distribution.set_default_validate_args(False)
        super().build()  # type: ignore[misc]

    def compute_loss_for_module(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """Imagine with the chance that an episode goes on, which RLlib rounds to yes or no.

        An ending is rare, so its chance seldom passes a half. Rounded, the dream never ends, and a
        policy whose task is to survive has nothing to learn from.
        """
        predictor = self.module[DEFAULT_MODULE_ID].unwrapped().world_model.continue_predictor
        with predictor.register_forward_hook(_chance_of_going_on, with_kwargs=True):
            return super().compute_loss_for_module(*arguments, **keywords)  # type: ignore[misc]

    def _compute_scaled_value_targets(self: Any, *, module_id: str, **keywords: Any) -> Tensor:
        """Scale large advantages down, but never small ones up, which would magnify their noise."""
        scaled = super()._compute_scaled_value_targets(module_id=module_id, **keywords)  # type: ignore[misc]
        actor = self.module[module_id].unwrapped().actor
        spread = actor.ema_value_target_pct95 - actor.ema_value_target_pct5
        advantages: Tensor = scaled * spread.clamp(max=1)
        return advantages


def _chance_of_going_on(
    predictor: Any, _: Any, state: dict[str, Tensor], rounded: Tensor
) -> Tensor:
    features = torch.cat([state["h"], state["z"].flatten(1)], dim=1)
    return torch.sigmoid(predictor.mlp(features)).squeeze(1)
