"""A sweep's trials in MLflow: a run each under the sweep's, and re-runs under their trial's."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from rollyard.storage import journal, trials
from rollyard.storage.journal import Event, JournalReader
from rollyard.storage.run_folder import RunFolder, shareable
from rollyard.storage.trials import TrialRecord
from rollyard.tracking.mlflow_events import latest_steps, log_events, log_params
from rollyard.tracking.mlflow_store import runs_tagged, unless_it_is
from rollyard.tracking.saved_views import view_of_trials

_LONGEST_NAME = 200
_SWEEP_TAG, _RANK_METRIC = "sweep", "search/rank"
# A resumed sweep finds its trials' runs by these tags, and how much of each journal was sent.
ROOT_TAG, _NAME_TAG, _SENT_TAG = "root_run", "trial_name", "journal_bytes"
_OUTCOMES_IN_TITLE = (trials.PRUNED, trials.STOPPED, trials.FAILED)


@dataclass
class _OpenTrial:
    run: RunFolder
    reader: JournalReader
    described: bool = False
    unsent: list[Event] = field(default_factory=list)


class MlflowTrials:
    """Logs a sweep's trials. Any call may be repeated after a failure.

    Only the journals of running trials are held in memory.
    """

    def __init__(self, client: MlflowClient, sweep: RunFolder, experiment_id: str, id: str) -> None:
        self._client, self._sweep = client, sweep
        self._experiment_id, self._sweep_id = experiment_id, id
        self._records: dict[str, TrialRecord] = {}
        self._open: dict[str, _OpenTrial] = {}
        self._titles: dict[str, str] = {}
        # What the store already has of each trial, also from before the sweep was resumed.
        self._ids: dict[str, str] = {}
        self._sent: dict[str, int] = {}
        self._steps_before: dict[str, dict[str, int]] = {}
        self._with_error: set[str] = set()
        self._must_look_up_runs = True

    def view(self) -> str:
        """The dashboard's list of these trials, the best first."""
        scores = ["search/rerun_score", "search/score"]
        metrics = [_RANK_METRIC, *(scores if self._sweep.kind == "tune" else ["final/return_mean"])]
        search_filter = f"tags.{_SWEEP_TAG} = '{self._sweep_id}'"
        return view_of_trials(search_filter, metrics, self._sweep.searched_keys())

    def send(self, events: list[Event]) -> None:
        """Note the trials that the sweep's `events` name, and log what is new in their journals."""
        for event in (event for event in events if event["kind"] == "trial"):
            record = self._records[event["name"]] = TrialRecord.from_event(event)
            run = self._sweep.trial(record.name)
            self._open.setdefault(record.name, _OpenTrial(run, JournalReader(run.journal_file)))
            self._titles.setdefault(record.name, _title(record))
        if self._open and self._must_look_up_runs:
            self._look_up_runs()
        for name in list(self._open):
            with self._unless_deleted(name):
                self._catch_up(name)

    def open_ids(self) -> list[str]:
        return [self._ids[name] for name in self._open if name in self._ids]

    def finish(self, end: Event) -> None:
        for name, trial in list(self._open.items()):  # their driver died
            self._records[name].status = trials.STOPPED
            trial.unsent.append({"kind": "end", "time": end["time"], "status": journal.KILLED})
            with self._unless_deleted(name):
                self._catch_up(name)
        step = journal.attempts_in(self._sweep.events()) - 1  # a resumed sweep ranks them anew
        for stage in (trials.SEARCH, trials.SEEDS):
            for rank, record in enumerate(trials.ranked(self._records.values(), stage), 1):
                values = {_RANK_METRIC: rank, "search/rerun_score": record.rerun_score}
                event = {"kind": "metrics", "time": end["time"], "step": step, "values": values}
                with self._unless_deleted(record.name):
                    log_events(self._client, self._ids[record.name], [event])

    @contextlib.contextmanager
    def _unless_deleted(self, name: str) -> Iterator[None]:
        """Stop logging a trial that was deleted in the dashboard, and go on with the others."""
        try:
            yield
        except MlflowException:
            with unless_it_is("RESOURCE_DOES_NOT_EXIST"):
                run_id = self._ids.get(name)
                if not run_id or self._client.get_run(run_id).info.lifecycle_stage == "active":
                    raise
            self._open.pop(name, None)

    def _look_up_runs(self) -> None:
        for run in runs_tagged(self._client, self._experiment_id, ROOT_TAG, self._sweep_id):
            name = run.data.tags[_NAME_TAG]
            self._ids[name] = run.info.run_id
            self._sent[name] = int(run.data.tags.get(_SENT_TAG, -1))
            self._steps_before[name] = latest_steps(run)
            if "error" in run.data.tags:
                self._with_error.add(name)
        self._must_look_up_runs = False

    def _catch_up(self, name: str) -> None:
        client, trial = self._client, self._open[name]
        if self._sent.get(name) == trial.run.journal_file.stat().st_size:
            del self._open[name]
            return
        if not trial.described:
            self._describe(name)
        run_id, title = self._ids[name], self._titles[name]
        trial.unsent += trial.reader.read()
        end, tags = journal.end_among(trial.unsent), {}
        if end is not None:
            outcome = end.get("outcome", trials.STOPPED)
            title = f"{outcome}: {title}" if outcome in _OUTCOMES_IN_TITLE else title
            tags = {"outcome": outcome, "mlflow.runName": title}
        log_events(client, run_id, trial.unsent, tags, self._steps_before.get(name, {}))
        trial.unsent = [end] if end else []
        if end is not None:
            if trial.run.policy_dir.is_dir():
                client.log_artifacts(run_id, str(trial.run.policy_dir), "policy")
            client.set_terminated(run_id, end["status"], int(end["time"] * 1000))
            client.set_tag(run_id, _SENT_TAG, trial.reader.offset, synchronous=True)
            self._sent[name] = trial.reader.offset
            if "error" in end:
                self._with_error.add(name)
            del self._open[name]

    def _describe(self, name: str) -> None:
        client, trial = self._client, self._open[name]
        is_new = name not in self._ids
        if is_new:
            self._must_look_up_runs = True  # if the reply is lost
            self._ids[name] = self._create(trial.run, self._records[name])
            self._must_look_up_runs = False
        else:
            client.update_run(self._ids[name], "RUNNING", self._titles[name])
        if name in self._with_error:
            self._with_error.remove(name)
            client.delete_tag(self._ids[name], "error")
        trial.run.record(mlflow={"experiment_id": self._experiment_id, "run_id": self._ids[name]})
        log_params(client, self._ids[name], shareable(trial.run.experiment()), is_new)
        trial.described = True

    def _create(self, run: RunFolder, record: TrialRecord) -> str:
        parent = self._sweep_id
        is_rerun = record.stage in (trials.CHOOSE, trials.CONFIRM)
        if is_rerun and record.trial is not None:
            parent = self._ids[f"{record.trial:03}"]
        tags = {"mlflow.parentRunId": parent, ROOT_TAG: self._sweep_id, _NAME_TAG: record.name}
        tags |= {"stage": record.stage, "run_dir": str(self._sweep.located(run.path))}
        if not is_rerun:
            tags[_SWEEP_TAG] = self._sweep_id
        started, title = int(run.manifest()["started"] * 1000), self._titles[record.name]
        return str(self._client.create_run(self._experiment_id, started, tags, title).info.run_id)


def _title(record: TrialRecord) -> str:
    if record.stage != trials.SEARCH:
        return record.name
    head = f"{record.name} start" if record.is_start else record.name
    return f"{head} {trials.settings_text(record.settings)}"[:_LONGEST_NAME]
