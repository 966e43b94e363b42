"""The record of one stage of a sweep: a folder for each trial, and its standing in the journal."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray import tune

from rollyard.experiment.changes import Settings, can_change_in_training
from rollyard.experiment.schema import Experiment
from rollyard.experiment.space import Point
from rollyard.sweep.recorder import Recorder, restart_notice
from rollyard.tracking import journal, trials
from rollyard.tracking.run_folder import RunFolder
from rollyard.tracking.trials import TrialRecord

# Of the trials that have ended, this many of the best keep their checkpoints, as do any stopped.
_KEPT = 3

# From a trial's config to its first record and its settings.
Describe = Callable[[dict[str, Any]], tuple[TrialRecord, Experiment]]


class Ledger(tune.Callback):
    """`settings_at` is given for a population, whose trials' settings change."""

    def __init__(
        self,
        sweep: RunFolder,
        stage: str,
        describe: Describe,
        on_result: Callable[[TrialRecord], None] = lambda record: None,
        settings_at: Callable[[Point], Settings] | None = None,
    ) -> None:
        self.stage, self.records = stage, _earlier_records(sweep, stage)
        self._sweep, self._describe = sweep, describe
        self._on_result, self._settings_at = on_result, settings_at
        self._recorders: dict[str, Recorder] = {}  # of those in flight
        self._holding = [record for record in self.records.values() if record.has_ended]
        self._said: set[str] = set()
        self._restarts: dict[str, list[int]] = {}  # at which steps of Tune's loop
        self.owes_a_restart = False  # the stage has to be run again

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks, and this one's state is the journal."""
        return tune.Callback, ()

    def has_ended(self, name: str) -> bool:
        return name in self.records and self.records[name].has_ended

    def on_trial_start(self, trial: Any, **info: Any) -> None:
        if (name := trial.config["name"]) not in self._recorders and not self.has_ended(name):
            record, experiment = self._describe(trial.config)
            record = self.records.setdefault(name, record)
            record.status = trials.RUNNING
            self._recorders[name] = Recorder(self._sweep.open_trial(name, experiment), experiment)
            self._announce(record)

    def on_trial_result(self, trial: Any, result: dict[str, Any], **info: Any) -> None:
        record = self.records[trial.config["name"]]
        for event in result["events"]:
            record.device = event.get("facts", {}).get("device", record.device)
            if "subject" in event and event["subject"] not in self._said:
                self._said.add(event["subject"])
                journal.append(self._sweep.journal_file, event)
        if self._settings_at is not None and "lineage" in result:
            record.lineage = result["lineage"]
            record.settings = self._settings_at(record.lineage[-1][1])
            record.is_start &= result["restored_from"] in (None, record.name)
            self._log_changes(record, result)
        self._recorders[record.name].on_trial_result(result)
        record.env_steps = result.get("env_steps", record.env_steps)
        record.score, record.curve_mean = result.get("score"), result.get("curve_mean")
        record.seconds += result["time_this_iter_s"]
        if "summary" in result:
            record.status, record.warnings = trials.FINISHED, result.pop("summary")["warnings"]
        elif "error" in result:
            record.status, record.error = trials.FAILED, result["error"]
        self._on_result(record)
        if record.status != trials.RUNNING or "is_milestone" in result:
            self._announce(record)

    def on_trial_complete(self, trial: Any, **info: Any) -> None:
        self._retire(trial.config["name"], trials.PRUNED, journal.FINISHED)

    def on_trial_recover(self, iteration: int, trial: Any, **info: Any) -> None:
        self._restarts.setdefault(trial.config["name"], []).append(iteration)
        journal.append(self._sweep.journal_file, restart_notice(trial.config["name"], trial))

    def on_trial_error(self, iteration: int, trial: Any, **info: Any) -> None:
        self.on_trial_start(trial)  # it may have died while starting
        restarts = self._restarts.get(name := trial.config["name"], [])
        if iteration in restarts and len(restarts) <= trial.max_failures:
            # Of an actor that dies while it is being reused, Tune hears twice, and so gives up.
            self._retire(name, trials.STOPPED, journal.KILLED)
            self.owes_a_restart = True
        elif (recorder := self._recorders.get(name)) is not None:
            record = self.records[name]
            record.error, record.score = recorder.cause_of_death(trial), None
            self._retire(name, trials.FAILED, journal.FAILED, error=record.error)
            self._on_result(record)

    def close(self) -> None:
        """End what is still in flight."""
        for name in list(self._recorders):
            self._retire(name, trials.STOPPED, journal.KILLED)

    def _retire(self, name: str, outcome: str, status: str, **details: Any) -> None:
        """`outcome` and `status` are for a trial that has not ended by itself."""
        record, recorder = self.records[name], self._recorders.pop(name)
        if record.status == trials.RUNNING:
            record.status = outcome
            recorder.end(status, outcome=outcome, **details)
            self._announce(record)
        if record.has_ended:
            recorder.run.checkpoints.keep(latest=1)
            self._holding.append(record)
            self._holding.sort(key=trials.standing)
            while len(self._holding) > _KEPT:
                folder = self._sweep.trial(self._holding.pop().name).checkpoints.folder
                shutil.rmtree(folder, ignore_errors=True)

    def _log_changes(self, record: TrialRecord, result: dict[str, Any]) -> None:
        """As metrics, since MLflow's parameters cannot change."""
        values = {f"pbt/{k}": v for k, v in record.settings.items() if can_change_in_training(k)}
        donor = self.records[result["restored_from"] or record.name]
        for event in result["events"]:
            if "train/episodes" in event.get("values", ()):
                event["values"] |= values | {"pbt/weights_from": donor.trial}

    def _announce(self, record: TrialRecord) -> None:
        journal.append(self._sweep.journal_file, record.as_event())


def _earlier_records(sweep: RunFolder, stage: str) -> dict[str, TrialRecord]:
    """As they stood before a later stage. Where all have failed, all are tried again."""
    records = [record for record in sweep.trial_records() if record.stage == stage]
    have_all_failed = all(record.status == trials.FAILED for record in records)
    again: dict[str, Any] = {"status": trials.STOPPED, "error": None} if have_all_failed else {}
    return {
        record.name: replace(record, is_finalist=False, rerun_score=None, reruns_failed=0, **again)
        for record in records
    }
