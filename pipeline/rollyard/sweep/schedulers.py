"""Tune's schedulers, going by periodic evaluation at given env steps."""

import collections
from typing import Any

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.changes import can_change_in_training
from rollyard.experiment.schema import Experiment, Search
from rollyard.experiment.space import Dimension, Space
from rollyard.sweep.training import BEST_RETURN, JUDGED_STEPS, LATEST_RETURN

# No trial is pruned before this share of the steps, nor before this many others have got as far.
_GRACE, _LEAST_RIVALS = 0.3, 5
# A mutation draws a new value, or moves by this share of the range.
_REDRAW_CHANCE, _MOVE = 0.25, 0.1


def scheduler_for(experiment: Experiment, search: Search, space: Space) -> tuple[Any, list[int]]:
    """The scheduler, if any, and the env steps at which it judges a trial."""
    if not search.is_population:
        first = max(int(_GRACE * experiment.steps), 1)
        return (CautiousPruning(first), [first, 2 * first]) if search.prune else (None, [])
    spacing = experiment.milestone_spacing
    live = {axis: each for axis, each in space.axes.items() if can_change_in_training(each.key)}
    settings = {
        "time_attr": JUDGED_STEPS,
        "metric": LATEST_RETURN,
        "mode": "max",
        "perturbation_interval": spacing,
        "synch": True,  # otherwise who copies whom would depend on the clock
        "require_attrs": False,
        "log_config": False,
    }
    scheduler: Any
    if search.method == "pbt":
        mutate = Mutation(live, generator(experiment.seed, Draws.SEARCH, 1))
        scheduler = Population(custom_explore_fn=mutate, **settings)
    else:
        from ray.tune.schedulers.pb2 import PB2  # imports scikit-learn

        class BanditPopulation(Population, PB2):
            pass

        bounds = {"point": {axis: [0.0, 1.0] for axis in live}}
        scheduler = BanditPopulation(hyperparam_bounds=bounds, **settings)
    return scheduler, list(range(spacing, experiment.steps, spacing))


class CautiousPruning(ASHAScheduler):
    """Stops a trial whose best evaluation is below the median, but never the starting settings."""

    def __init__(self, first_rung: int) -> None:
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


class Mutation:
    """Tune's own multiplies a value by 0.8 or 1.2, which throws a discount out of its range."""

    def __init__(self, axes: dict[str, Dimension], rng: np.random.Generator) -> None:
        self._axes, self._rng = axes, rng

    def __call__(self, config: dict[str, Any]) -> dict[str, Any]:
        point = config["point"]
        moved = {axis: self._moved(point[axis], each) for axis, each in self._axes.items()}
        return config | {"point": point | moved}

    def _moved(self, coordinate: float, dimension: Dimension) -> float:
        if self._rng.random() < _REDRAW_CHANCE:
            return self._rng.random()
        move = max(_MOVE, 1 / (dimension.size or np.inf)) * self._rng.choice([-1, 1])
        if not 0 <= coordinate + move <= 1:
            move = -move
        return float(np.clip(coordinate + move, 0, 1))


class Population(PopulationBasedTraining):
    """Tune's synchronous PBT waits for ever for a trial that has died or ended early."""

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        tune_controller.get_live_trials().discard(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        if (chosen := super().choose_trial_to_run(tune_controller)) is not None:
            return chosen
        live = [trial for trial in tune_controller.get_trials() if not trial.is_finished()]
        if live and all(trial.status == Trial.PAUSED for trial in live):
            # As if one of those waiting had been the last to arrive.
            self.on_trial_result(tune_controller, live[0], live[0].last_result)
        return super().choose_trial_to_run(tune_controller)
