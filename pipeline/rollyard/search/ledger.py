"""The record of one stage of a sweep: a folder for each trial, and its standing in the journal."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rollyard.config.changes import Settings, can_change_in_training
from rollyard.config.schema import Experiment
from rollyard.config.space import Point
from rollyard.core.records import TrialReport
from rollyard.storage import journal, trials
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import TrialRecord
from rollyard.training.recorder import Recorder

# This many of the best ended trials keep their checkpoints. Stopped trials keep theirs too.
_KEPT = 3

# Maps a trial's name, and its point if it is a search trial, to its first record and settings.
Describe = Callable[[str, Point | None], tuple[TrialRecord, Experiment]]


class Ledger:
    """Records what happens to each trial of one stage, as the executor reports it.

    `settings_at` is given for a population, whose trials' settings change.
    """

    def __init__(
        self,
        sweep: RunFolder,
        stage: str,
        describe: Describe,
        on_result: Callable[[TrialRecord], None] = lambda record: None,
        settings_at: Callable[[Point], Settings] | None = None,
    ) -> None:
        self.stage, self.records = stage, _earlier_records(sweep, stage)
        self.sweep, self._describe = sweep, describe
        self._on_result, self._settings_at = on_result, settings_at
        self._recorders: dict[str, Recorder] = {}  # of those in flight
        self._with_checkpoints = [record for record in self.records.values() if record.has_ended]
        self._noticed: set[str] = set()
        self.must_run_again = False  # true if a trial was stopped with a restart left

    def has_ended(self, name: str) -> bool:
        return name in self.records and self.records[name].has_ended

    def begin(self, planned: int | None, at_once: int) -> None:
        event = {"kind": "phase", "text": self.stage, "trials": planned, "at_once": at_once}
        self.sweep.append(event)
        self.must_run_again = False

    def started(self, name: str, point: Point | None) -> None:
        if name not in self._recorders and not self.has_ended(name):
            record, experiment = self._describe(name, point)
            record = self.records.setdefault(name, record)
            record.status = trials.RUNNING
            self._recorders[name] = Recorder(self.sweep.open_trial(name, experiment), experiment)
            self.sweep.append(record.as_event())

    def reported(self, name: str, report: TrialReport, seconds: float) -> None:
        record, recorder = self.records[name], self._recorders[name]
        for event in report.events:
            record.device = event.get("facts", {}).get("device", record.device)
            if "subject" in event and event["subject"] not in self._noticed:
                self._noticed.add(event["subject"])
                self.sweep.append(*journal.scrubbed([event], recorder.secrets))
        if self._settings_at is not None and report.lineage:
            record.lineage = list(report.lineage)
            record.settings = self._settings_at(record.lineage[-1][1])
            record.is_start &= report.restored_from in (None, name)
            report = self._with_current_settings(record, report)
        recorder.record(report)
        if report.env_steps is not None:
            record.env_steps = report.env_steps
        record.score, record.curve_mean = report.score, report.curve_mean
        record.violation = report.violation
        record.seconds += seconds
        if report.summary is not None:
            record.status, record.warnings = trials.FINISHED, recorder.warnings
        elif report.error is not None:
            record.status, record.error = trials.FAILED, report.error
        self._on_result(record)
        if record.status != trials.RUNNING or report.is_milestone:
            self.sweep.append(record.as_event())

    def completed(self, name: str) -> None:
        """Tune has completed the trial. If it did not end by itself, it was pruned."""
        self._retire(name, trials.PRUNED, journal.FINISHED)

    def died(self, name: str, error: str) -> None:
        if name in self._recorders:
            record = self.records[name]
            record.error, record.score = error, None
            self._retire(name, trials.FAILED, journal.FAILED, error=error)
            self._on_result(record)

    def postpone(self, name: str) -> None:
        """Stop a trial, which goes on when the stage is run again."""
        self._retire(name, trials.STOPPED, journal.KILLED)
        self.must_run_again = True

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
            self.sweep.append(record.as_event())
        if record.has_ended:
            recorder.run.checkpoints.keep(latest=1)
            self._with_checkpoints.append(record)
            self._with_checkpoints.sort(key=trials.standing)
            while len(self._with_checkpoints) > _KEPT:
                folder = self.sweep.trial(self._with_checkpoints.pop().name).checkpoints.folder
                shutil.rmtree(folder, ignore_errors=True)

    def _with_current_settings(self, record: TrialRecord, report: TrialReport) -> TrialReport:
        """Add the settings to each point of the curve, since MLflow's parameters cannot change."""
        experiment = self._recorders[record.name].experiment
        values = {
            f"pbt/{key}": value
            for key, value in record.settings.items()
            if can_change_in_training(experiment, key)
        }
        values["pbt/weights_from"] = self.records[report.restored_from or record.name].trial
        events = [
            event | {"values": event["values"] | values}
            if "speed/steps_per_second" in event.get("values", ())
            else event
            for event in report.events
        ]
        return replace(report, events=tuple(events))


def _earlier_records(sweep: RunFolder, stage: str) -> dict[str, TrialRecord]:
    """The records as they stood before any later stage. If all have failed, all are tried again."""
    records = [record for record in sweep.trial_records() if record.stage == stage]
    have_all_failed = all(record.status == trials.FAILED for record in records)
    again: dict[str, Any] = {"status": trials.STOPPED, "error": None} if have_all_failed else {}
    return {
        record.name: replace(record, is_finalist=False, rerun_score=None, reruns_failed=0, **again)
        for record in records
    }
