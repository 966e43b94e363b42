"""Which trial takes over the actor that another has finished with."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler


class Handover(FIFOScheduler):
    """The oldest trial that has no actor on its way, or else the oldest.

    Tune would take the oldest pending one, and discard the actor that is starting for it. With
    trials shorter than a start that happens to each new actor, and one does all the work.
    """

    def __init__(self, actors: int, **settings: Any) -> None:
        super().__init__(**settings)
        self._actors = actors

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials: list[Trial] = tune_controller.get_trials()
        pending = [trial for trial in trials if trial.status == Trial.PENDING]
        running = sum(trial.status == Trial.RUNNING for trial in trials)
        starting = max(self._actors - running - 1, 0)  # all but the running and the freed one
        return next(iter(pending[starting:] or pending), None)
