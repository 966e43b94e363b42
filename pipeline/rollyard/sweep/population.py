"""Population-based training: Tune's synchronous PBT and PB2, on the unit cube."""

from typing import Any

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator

from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.changes import can_change_in_training
from rollyard.experiment.schema import Experiment
from rollyard.experiment.space import Dimension, Space
from rollyard.sweep.training import JUDGED_STEPS, LATEST_RETURN

# A mutation draws a new value, or moves by this share of the range.
_REDRAW_CHANCE, _MOVE = 0.25, 0.1


def population_for(experiment: Experiment, method: str, space: Space) -> "Population":
    live = {axis: each for axis, each in space.axes.items() if can_change_in_training(each.key)}
    settings = {
        "time_attr": JUDGED_STEPS,
        "metric": LATEST_RETURN,
        "mode": "max",
        "perturbation_interval": experiment.milestone_spacing,
        "synch": True,  # otherwise who copies whom would depend on the clock
        "log_config": False,
    }
    if method == "pbt":
        mutate = Mutation(live, generator(experiment.seed, Draws.SEARCH, 1))
        return Population(custom_explore_fn=mutate, **settings)

    from ray.tune.schedulers.pb2 import PB2  # imports scikit-learn

    class BanditPopulation(Population, PB2):
        pass

    bounds = {"point": {axis: [0.0, 1.0] for axis in live}}
    return BanditPopulation(hyperparam_bounds=bounds, **settings)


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
    """Mends two things at the end of a round, where every trial waits for the others.

    Tune would wait for ever for one that has died or ended early. And it would end the actors of
    those that are paused while no trial is ready to take them over, so these are held instead.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.held: list[Trial] = []

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> Any:
        if JUDGED_STEPS not in result:  # Tune would log it whole, with any secret in it
            return self.CONTINUE
        round_end = self._next_perturbation_sync
        decision = super().on_trial_result(tune_controller, trial, result)
        if self._next_perturbation_sync != round_end:
            while self.held:
                if (each := self.held.pop()).status == Trial.RUNNING:
                    tune_controller.pause_trial(each)
        elif decision == self.PAUSE and not self._ready(tune_controller):
            self.held.append(trial)
            return self.NOOP
        return decision

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        tune_controller.get_live_trials().discard(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        live = [trial for trial in tune_controller.get_trials() if not trial.is_finished()]
        all_wait = all(trial.status == Trial.PAUSED or trial in self.held for trial in live)
        if live and all_wait and not self._ready(tune_controller):
            # As if one of them had been the last to arrive.
            self.on_trial_result(tune_controller, live[0], live[0].last_result)
        # Each that is chosen becomes pending, and Tune keeps an actor for each that is pending.
        ready = self._ready(tune_controller)
        return min(ready, key=lambda trial: trial.status == Trial.PENDING, default=None)

    def _ready(self, tune_controller: Any) -> list[Trial]:
        return [
            trial
            for trial in tune_controller.get_trials()
            if trial.status in (Trial.PENDING, Trial.PAUSED)
            and self._trial_state[trial].last_train_time < self._next_perturbation_sync
        ]


class Founders(BasicVariantGenerator):
    """Not finished until the population is: after that, Tune keeps no actor for a paused trial."""

    def __init__(self, size: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.size, self.born, self.ended = size, 0, 0

    def next_trial(self) -> Any:
        if self.born < self.size:
            self.born += 1
            return super().next_trial()
        if self.ended == self.size:
            self.set_finished()
        return None

    def on_trial_complete(self, trial_id: str, *args: Any, **kwargs: Any) -> None:
        self.ended += 1
