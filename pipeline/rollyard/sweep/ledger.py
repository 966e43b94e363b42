"""The record of one stage of a sweep: a folder for each trial, and its standing in the journal."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray import tune

from rollyard.experiment.changes import can_change_in_training
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import redact_dotted
from rollyard.sweep.recorder import Recorder
from rollyard.tracking import journal, trials
from rollyard.tracking.run_folder import RunFolder
from rollyard.tracking.trials import TrialRecord

# Of the trials that have ended, this many of the best keep their checkpoints, as do any stopped.
_KEPT = 3

# From a trial's place in the stage and its config, to its record and its settings.
Describe = Callable[[int, dict[str, Any]], tuple[TrialRecord, Experiment]]


@dataclass
class Entry:
    record: TrialRecord
    checkpoints: Path  # where Tune puts them
    recorder: Recorder | None  # while it runs
    lineage: list[Any] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Ledger(tune.Callback):
    def __init__(
        self,
        sweep: RunFolder,
        describe: Describe,
        on_result: Callable[[Entry], None] = lambda entry: None,
        is_population: bool = False,
    ) -> None:
        self.entries: dict[str, Entry] = {}  # by Tune's id
        self._sweep, self._describe, self._on_result = sweep, describe, on_result
        self._is_population = is_population
        self._holding: list[Entry] = []
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks, and this one's state is the journal."""
        return tune.Callback, ()

    def on_trial_start(self, trials: list[Any], trial: Any, **info: Any) -> None:
        if trial.trial_id not in self.entries:  # a population's trials start at every round
            record, experiment = self._describe(trials.index(trial), trial.config)
            recorder = Recorder(self._sweep.create_trial(record.name, experiment), experiment)
            self.entries[trial.trial_id] = Entry(record, Path(trial.path), recorder)
            self._announce(record)

    def on_trial_result(self, trial: Any, result: dict[str, Any], **info: Any) -> None:
        entry = self.entries[trial.trial_id]
        record = entry.record
        assert entry.recorder is not None
        for event in result["events"]:
            record.device = event.get("facts", {}).get("device", record.device)
            if "subject" in event and event["subject"] not in self._said:
                self._said.add(event["subject"])
                journal.append(self._sweep.journal_file, event)
        entry.lineage = result.get("lineage", entry.lineage)
        if self._is_population and entry.lineage:
            record.settings = redact_dotted(entry.lineage[-1][1])
            record.is_start &= result.get("restored_from") in (None, trial.trial_id)
            self._log_changes(trial.trial_id, result)
        entry.recorder.on_trial_result(result)
        record.env_steps = result.get("env_steps", record.env_steps)
        record.score, record.curve_mean = result.get("score"), result.get("curve_mean")
        record.seconds += result["time_this_iter_s"]
        if "summary" in result:
            record.status, entry.warnings = trials.FINISHED, result.pop("summary")["warnings"]
        elif "error" in result:
            record.status, record.error = trials.FAILED, result["error"]
        self._on_result(entry)
        if record.status != trials.RUNNING or "should_checkpoint" in result:
            self._announce(record)

    def on_trial_complete(self, trial: Any, **info: Any) -> None:
        self._retire(self.entries[trial.trial_id], trials.PRUNED, journal.FINISHED)

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        self.on_trial_start(trial=trial, **info)  # it may have died while starting
        entry = self.entries[trial.trial_id]
        if entry.recorder is not None:
            entry.record.error, entry.record.score = entry.recorder.cause_of_death(trial), None
            self._retire(entry, trials.FAILED, journal.FAILED, error=entry.record.error)
            self._on_result(entry)

    def close(self) -> None:
        """End what is still open, and give the best few their checkpoints."""
        for entry in self.entries.values():
            if entry.recorder is not None:
                self._retire(entry, trials.STOPPED, journal.KILLED)
        self._drop_checkpoints()
        for entry in self._holding:
            home = self._sweep.trial(entry.record.name).checkpoints_dir / "trial"
            for checkpoint in entry.checkpoints.glob("checkpoint_*"):
                home.mkdir(parents=True, exist_ok=True)
                checkpoint.rename(home / checkpoint.name)
        shutil.rmtree(self._sweep.checkpoints_dir, ignore_errors=True)

    def _retire(self, entry: Entry, outcome: str, status: str, **details: Any) -> None:
        """`outcome` and `status` are for a trial that has not ended by itself."""
        if entry.record.status == trials.RUNNING and entry.recorder is not None:
            entry.record.status = outcome
            entry.recorder.end(status, outcome=outcome, **details)
            self._announce(entry.record)
        entry.recorder = None
        self._holding.append(entry)
        if not self._is_population:  # there, another trial may be about to copy from it
            self._drop_checkpoints()

    def _drop_checkpoints(self) -> None:
        self._holding.sort(key=lambda entry: trials.standing(entry.record))
        for entry in self._holding[_KEPT:]:
            if entry.record.status != trials.STOPPED:
                shutil.rmtree(entry.checkpoints, ignore_errors=True)
                self._holding.remove(entry)

    def _log_changes(self, trial_id: str, result: dict[str, Any]) -> None:
        """As metrics, since MLflow's parameters cannot change."""
        settings = self.entries[trial_id].record.settings
        values = {f"pbt/{k}": v for k, v in settings.items() if can_change_in_training(k)}
        donor = self.entries.get(result.get("restored_from") or trial_id)
        for event in result["events"]:
            if "train/episodes" in event.get("values", ()) and donor is not None:
                event["values"] |= values | {"pbt/weights_from": donor.record.trial}

    def _announce(self, record: TrialRecord) -> None:
        journal.append(self._sweep.journal_file, record.as_event())
