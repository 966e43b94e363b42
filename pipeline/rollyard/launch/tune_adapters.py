"""A sweep's ledger, points, pruning and population in the forms that Tune calls."""

from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from rollyard.config.schema import Experiment
from rollyard.core.records import Standing, TrialReport
from rollyard.launch.endings import death_text, error_text, restart_text
from rollyard.search.ledger import Ledger
from rollyard.search.population import Population
from rollyard.search.searchers import Points
from rollyard.search.stopping import Deadline, Pruning
from rollyard.training.recorder import Recorder

# The key of the `TrialReport` in a result of Tune's.
REPORT = "report"


class SingleRun(FIFOScheduler):
    """Records the one trial of `train`.

    This is a scheduler because for any callback Tune imports MLflow, which takes seconds.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.cause_of_death: str | None = None

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> Any:
        self._recorder.record(result[REPORT])
        return self.STOP if result[REPORT].is_last else self.CONTINUE

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self.cause_of_death = _cause_of_death(trial, self._recorder.experiment)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        """After an error, Tune adds a trial again if it restarts it."""
        if self.cause_of_death is not None:
            self.cause_of_death = None
            self._recorder.run.notify(_restart_text("The trial", trial))


class LedgerCallback(tune.Callback):
    def __init__(self, ledger: Ledger, experiment: Experiment) -> None:
        self._ledger, self._experiment = ledger, experiment
        self._restarts: dict[str, list[int]] = {}  # at which steps of Tune's loop

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks, and this one's state is the journal."""
        return tune.Callback, ()

    def on_trial_start(self, trial: Trial, **info: Any) -> None:
        self._ledger.started(trial.config["name"], trial.config.get("point"))

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        # It is taken out, or Tune would keep the last report of every trial.
        self._ledger.reported(trial.config["name"], result.pop(REPORT), result["time_this_iter_s"])

    def on_trial_complete(self, trial: Trial, **info: Any) -> None:
        self._ledger.completed(trial.config["name"])

    def on_trial_recover(self, iteration: int, trial: Trial, **info: Any) -> None:
        self._restarts.setdefault(trial.config["name"], []).append(iteration)
        self._ledger.sweep.notify(_restart_text(trial.config["name"], trial))

    def on_trial_error(self, iteration: int, trial: Trial, **info: Any) -> None:
        self.on_trial_start(trial)  # it may have died while starting
        restarts = self._restarts.get(name := trial.config["name"], [])
        if iteration in restarts and len(restarts) <= trial.max_failures:
            # Tune hears twice of an actor that dies while it is being reused, and so gives up.
            self._ledger.postpone(name)
        else:
            self._ledger.died(name, _cause_of_death(trial, self._experiment))


class PointSearcher(Searcher):
    def __init__(self, points: Points) -> None:
        super().__init__(metric="score", mode="max")
        self._points = points
        self._in_flight: dict[str, str] = {}  # names, by Tune's ids

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its searcher, and this one's state is the journal."""
        return Searcher, ()

    def save(self, checkpoint_path: str) -> None:
        """Nothing is saved, for the same reason."""

    def suggest(self, trial_id: str) -> Any:
        if (next_trial := self._points.next_trial()) is None:
            # After FINISHED, Tune would keep no actor for a paused trial.
            return None if self._in_flight else Searcher.FINISHED
        self._in_flight[trial_id], point = next_trial
        return {"name": self._in_flight[trial_id], "point": point}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._points.learn_from(self._in_flight.pop(trial_id), has_died=error)


class ReusingScheduler(FIFOScheduler):
    """Ends the trials that are done or pruned, and says which trial takes over a freed actor."""

    def __init__(self, actors: int, pruning: Pruning | None = None) -> None:
        super().__init__()
        self._actors, self._pruning = actors, pruning

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> Any:
        report: TrialReport = result[REPORT]
        if self._pruning is not None and report.standing is not None:
            should_stop = self._pruning.should_stop(trial.config["name"], report.standing)
        else:
            should_stop = report.is_last
        return self.STOP if should_stop else self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """The oldest trial that has no actor on its way, or else the oldest.

        Tune would take the oldest pending one, and discard the actor that is starting for it. With
        trials shorter than an actor's start-up, every new actor is discarded and one does it all.
        """
        trials: list[Trial] = tune_controller.get_trials()
        pending = [trial for trial in trials if trial.status == Trial.PENDING]
        running = sum(trial.status == Trial.RUNNING for trial in trials)
        starting = max(self._actors - running - 1, 0)  # all but the running and the freed one
        return next(iter(pending[starting:] or pending), None)


class RoundScheduler(FIFOScheduler):
    """Holds each of a population's `size` trials at the end of a round, until all are there."""

    def __init__(self, population: Population, size: int) -> None:
        super().__init__()
        self._population, self._size = population, size
        self._arrived: dict[Trial, Standing] = {}
        # Waiting trials that keep their actor, since Tune ends an actor that no trial can reuse.
        self._held: list[Trial] = []

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._move_to_new_point(trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> Any:
        report: TrialReport = result[REPORT]
        if report.is_last:
            return self.STOP
        if report.standing is None or report.standing.step <= self._population.decided_step:
            return self.CONTINUE
        self._arrived[trial] = report.standing
        self._held.append(trial)
        return self.NOOP

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self._arrived.pop(trial, None)
        self._held = [each for each in self._held if each is not trial]

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        everyone = tune_controller.get_trials()
        live = [trial for trial in everyone if not trial.is_finished()]
        if live and len(everyone) == self._size and len(self._arrived) == len(live):
            self._end_round()
        ready = [
            trial
            for trial in live
            if trial not in self._arrived
            and (trial.status in (Trial.PENDING, Trial.PAUSED) or trial in self._held)
        ]
        if ready and self._held:  # one at a time, so that each actor is taken over at once
            tune_controller.pause_trial(self._held.pop(), should_checkpoint=False)
        # Each that is chosen becomes pending, and Tune keeps an actor for each that is pending.
        free = (trial for trial in ready if trial not in self._held)
        return min(free, key=lambda trial: trial.status == Trial.PENDING, default=None)

    def _end_round(self) -> None:
        arrived, self._arrived = self._arrived, {}
        self._population.end_round(
            {trial.config["name"]: standing for trial, standing in arrived.items()},
            {trial.config["name"]: trial.config["point"] for trial in arrived},
        )
        for trial in arrived:
            self._move_to_new_point(trial)

    def _move_to_new_point(self, trial: Trial) -> None:
        if point := self._population.new_point(trial.config["name"]):
            trial.set_config(trial.config | {"point": point})


class DeadlineStopper(tune.Stopper):
    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline

    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._deadline.stops_trials_in_flight


def _cause_of_death(trial: Trial, experiment: Experiment) -> str:
    error = getattr(trial.get_pickled_error(), "cause", None)
    return death_text(trial.max_failures) if error is None else error_text(error, experiment)


def _restart_text(who: str, trial: Trial) -> str:
    return restart_text(who, trial.num_failures, trial.max_failures)
