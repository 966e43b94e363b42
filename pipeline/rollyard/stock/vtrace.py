"""Two mends to the learners of IMPALA and APPO."""

from typing import Any

import torch
from ray.rllib.core import COMPONENT_RL_MODULE, Columns
from ray.rllib.core.learner.learner import Learner

# In a log-probability: enough for an importance weight of zero, and its inverse is still finite.
_DOMINANT = 50.0


class _Mends:
    def update(self: Any, *, return_state: bool = False, **arguments: Any) -> Any:
        """In the caller's thread. Remote runners still sample meanwhile.

        RLlib hands each batch to a thread of its own. An error there leaves the trial waiting for
        ever, and a checkpoint can catch it in mid-update.
        """
        report = Learner.update(self, **arguments)
        if return_state:
            state = self.get_state(COMPONENT_RL_MODULE, inference_only=True)
            report["_rl_module_state_after_update"] = state
        return report

    def compute_loss_for_module(self, *, batch: Any, **arguments: Any) -> Any:
        """With the end of a rollout or a time limit worth its value, and not zero.

        RLlib adds a masked step that holds the last observation, with no reward and no future.
        V-trace would pull its value to zero, unless the step has no importance weight.
        """
        chances = batch[Columns.ACTION_LOGP]
        chances = torch.where(batch[Columns.LOSS_MASK].bool(), chances, chances + _DOMINANT)
        mended = dict(batch) | {Columns.ACTION_LOGP: chances}
        return super().compute_loss_for_module(batch=mended, **arguments)  # type: ignore[misc]


def mended(learner_class: type) -> type:
    return type(learner_class.__name__, (_Mends, learner_class), {})
