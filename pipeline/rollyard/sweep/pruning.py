"""Tune's ASHA, going by periodic evaluation at given env steps."""

import collections
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler

from rollyard.sweep.training import BEST_RETURN, JUDGED_STEPS

# No trial is pruned before this share of the steps, nor before this many others have got as far.
_GRACE, _LEAST_RIVALS = 0.3, 5


class CautiousPruning(ASHAScheduler):
    """Stops a trial whose best evaluation is below the median, but never the starting settings."""

    def __init__(self, steps: int) -> None:
        first_rung = max(int(_GRACE * steps), 1)
        self.rungs = [first_rung, 2 * first_rung]
        super().__init__(
            JUDGED_STEPS,
            BEST_RETURN,
            "max",
            max_t=3 * first_rung,
            grace_period=first_rung,
            reduction_factor=2,
            stop_last_trials=False,
        )
        self.arrivals: collections.Counter[int] = collections.Counter()

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> Any:
        if JUDGED_STEPS not in result:
            return self.CONTINUE
        decision = super().on_trial_result(tune_controller, trial, result)
        self.arrivals[result[JUDGED_STEPS]] += 1
        is_early = self.arrivals[result[JUDGED_STEPS]] <= _LEAST_RIVALS
        return self.CONTINUE if is_early or trial is tune_controller.get_trials()[0] else decision
