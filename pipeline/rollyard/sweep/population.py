"""Population-based training in synchronous rounds, as a Tune scheduler.

Tune's own cannot be restored, waits for ever for a dead trial, and needs storage that every node
shares. Here each round's decision is a line of the journal, and a copy is one checkpoint file.
"""

import math
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.changes import can_change_in_training
from rollyard.experiment.space import Space
from rollyard.sweep.mutation import chosen_by_bandit, mutated
from rollyard.sweep.training import JUDGED, Judged
from rollyard.tracking import journal
from rollyard.tracking.run_folder import RunFolder

# At the end of a round, this share at the bottom copy one of this share at the top.
_SHARE = 0.25


class Population(FIFOScheduler):
    """`size` trials are to come."""

    def __init__(self, sweep: RunFolder, method: str, space: Space, seed: int, size: int) -> None:
        super().__init__()
        self._sweep, self._method, self._seed, self._size = sweep, method, seed, size
        self._axes = {k: each for k, each in space.axes.items() if can_change_in_training(each.key)}
        self._rounds = [event for event in sweep.events() if event["kind"] == "round"]
        self._arrived: dict[Trial, Judged] = {}
        # Waiting, and with an actor still: Tune ends one that no trial is ready to take over.
        self._held: list[Trial] = []
        if self._rounds:
            self._copy_checkpoints()

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        for event in self._rounds:
            self._follow(trial, event)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> Any:
        decided = self._rounds[-1]["step"] if self._rounds else 0
        if JUDGED not in result or (judged := Judged(*result[JUDGED])).step <= decided:
            return self.CONTINUE
        self._arrived[trial] = judged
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
        step = max(judged.step for judged in arrived.values())
        scores = {trial.config["name"]: judged.latest_return for trial, judged in arrived.items()}
        points = {trial.config["name"]: trial.config["point"] for trial in arrived}
        event: journal.Event = {"kind": "round", "step": step, "scores": scores, "points": points}
        copies = event["copies"] = {}
        self._rounds.append(event)
        ranked = sorted(scores, key=lambda name: (-scores[name], name))
        count = min(math.ceil(_SHARE * len(ranked)), len(ranked) // 2)
        rng = generator(self._seed, Draws.SEARCH, 1, step)
        for name in ranked[len(ranked) - count :]:
            donor = ranked[rng.integers(count)]
            point = (
                chosen_by_bandit(donor, self._axes, self._rounds, rng)
                if self._method == "pb2"
                else mutated(points[donor], self._axes, rng)
            )
            number = self._sweep.trial(name).checkpoints.next_number
            copies[name] = {"from": donor, "point": point, "checkpoint": number}
        journal.append(self._sweep.journal_file, event)
        self._copy_checkpoints()
        for trial in arrived:
            self._follow(trial, event)

    def _copy_checkpoints(self) -> None:
        """Those of the last round that are not there yet. No donor trains on until all are."""
        for name, copy in self._rounds[-1]["copies"].items():
            heir, donor = (self._sweep.trial(each).checkpoints for each in (name, copy["from"]))
            is_due = heir.files and heir.next_number <= copy["checkpoint"]
            if is_due and (content := donor.newest()[0]) is not None:
                heir.add(content)

    def _follow(self, trial: Trial, event: journal.Event) -> None:
        if copy := event["copies"].get(trial.config["name"]):
            trial.set_config(trial.config | {"point": copy["point"]})
