"""Tune's ASHA, going by periodic evaluation at given env steps."""

import collections
from types import SimpleNamespace
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler

from rollyard.sweep.handover import Handover
from rollyard.sweep.searchers import name_of
from rollyard.sweep.training import JUDGED, Judged
from rollyard.tracking import journal
from rollyard.tracking.run_folder import RunFolder

# No trial is pruned before this share of the steps, nor before this many others have got as far.
_GRACE, _LEAST_RIVALS = 0.3, 5


class CautiousPruning(Handover, ASHAScheduler):
    """Stops a trial whose best evaluation is below the median, but never the starting settings.

    Tune does not restore a scheduler, so what this has seen goes into the journal and is replayed.
    """

    def __init__(self, sweep: RunFolder, steps: int, actors: int) -> None:
        first_rung = max(int(_GRACE * steps), 1)
        self.rungs = [first_rung, 2 * first_rung]
        super().__init__(
            actors,
            time_attr="step",
            metric="best_return",
            mode="max",
            max_t=3 * first_rung,
            grace_period=first_rung,
            reduction_factor=2,
            stop_last_trials=False,
        )
        self._sweep = sweep
        self._decisions: dict[int, dict[str, Any]] = collections.defaultdict(dict)  # by rung
        for event in sweep.events():
            if event["kind"] == "rung":
                self._judge(event)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> Any:
        if JUDGED not in result:
            return self.CONTINUE
        name, (step, best_return, _) = trial.config["name"], Judged(*result[JUDGED])
        if name not in self._decisions[step]:
            event = {"kind": "rung", "name": name, "step": step, "best_return": best_return}
            journal.append(self._sweep.journal_file, event)
            self._judge(event)
        return self._decisions[step][name]

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        """Nothing: a last result is at no rung."""

    def _judge(self, event: journal.Event) -> None:
        # By name, since a trial that is resumed is a new one to Tune.
        trial, rung = SimpleNamespace(trial_id=event["name"]), self._decisions[event["step"]]
        self.on_trial_add(None, trial)
        decision = super().on_trial_result(None, trial, event)
        is_spared = len(rung) < _LEAST_RIVALS or event["name"] == name_of(0)
        rung[event["name"]] = self.CONTINUE if is_spared else decision
