"""A sweep's trials in MLflow: a run each under the sweep's, and re-runs under their trial's."""

import json
from dataclasses import dataclass, field

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from rollyard.tracking import journal, trials
from rollyard.tracking.entries import as_metrics, as_params, clean_key
from rollyard.tracking.journal import Event, JournalReader
from rollyard.tracking.run_folder import RunFolder, shareable
from rollyard.tracking.trials import TrialRecord

_LONGEST_NAME, _MOST_COLUMNS = 200, 15
_SWEEP_TAG, _RANK_METRIC = "sweep", "search/rank"
_MARKED = (trials.PRUNED, trials.STOPPED, trials.FAILED)


def metrics_in(events: list[Event]) -> list[Metric]:
    return [
        Metric(name, value, int(event["time"] * 1000), int(event["step"]))
        for event in events
        if event["kind"] == "metrics"
        for name, value in as_metrics(event["values"]).items()
    ]


def tags_in(events: list[Event]) -> list[RunTag]:
    tags = {name: fact for event in events for name, fact in event.get("facts", {}).items()}
    for end in (event for event in events if event["kind"] == "end"):
        if warnings := end.get("result", {}).get("warnings"):
            tags["warnings"] = "\n".join(warnings)[:5000]
        if "error" in end:
            tags["error"] = end["error"][-5000:]
    return [RunTag(name, value) for name, value in tags.items()]


@dataclass
class _Open:
    run: RunFolder
    title: str
    reader: JournalReader
    described: bool = False
    unsent: list[Event] = field(default_factory=list)


class MlflowTrials:
    """Every call may be repeated after a failure. Only trials in flight are held in memory."""

    def __init__(self, client: MlflowClient, sweep: RunFolder, experiment_id: str, id: str) -> None:
        self._client, self._sweep = client, sweep
        self._experiment_id, self._sweep_id = experiment_id, id
        self._records: dict[str, TrialRecord] = {}
        self._open: dict[str, _Open] = {}
        self._ids: dict[str, str] = {}

    def save_view(self) -> None:
        """The dashboard's list of these trials, the best first. A link alone cannot add columns."""
        scores = ["search/rerun_score", "search/score"]
        metrics = [_RANK_METRIC, *(scores if self._sweep.kind == "tune" else ["final/return_mean"])]
        keys = self._sweep.searched_keys()[:_MOST_COLUMNS]
        view = {
            "searchFilter": f"tags.{_SWEEP_TAG} = '{self._sweep_id}'",
            "orderByKey": f"metrics.`{_RANK_METRIC}`",
            "orderByAsc": True,
            "selectedColumns": [
                *(f"metrics.`{name}`" for name in metrics),
                *(f"params.`{clean_key(key)}`" for key in keys),
            ],
        }
        name = f"mlflow.sharedViewState.{self._sweep_id}"
        self._client.set_experiment_tag(self._experiment_id, name, json.dumps(view))

    def send(self, events: list[Event]) -> None:
        """`events` are the sweep's, and say which trials there are."""
        for event in (event for event in events if event["kind"] == "trial"):
            record = TrialRecord.from_event(event)
            if record.name not in self._records:
                run = self._sweep.trial(record.name)
                self._open[record.name] = _Open(
                    run, _title(record), JournalReader(run.journal_file)
                )
            self._records[record.name] = record
        for name in list(self._open):
            self._catch_up(name)

    def finish(self, end: Event) -> None:
        for name, trial in list(self._open.items()):  # their driver died
            self._records[name].status = trials.STOPPED
            trial.unsent.append({"kind": "end", "time": end["time"], "status": journal.KILLED})
            self._catch_up(name)
        for stage in (trials.SEARCH, trials.SEEDS):
            for rank, record in enumerate(trials.ranked(self._records.values(), stage), 1):
                values = {_RANK_METRIC: rank, "search/rerun_score": record.rerun_score}
                event = {"kind": "metrics", "time": end["time"], "step": 0, "values": values}
                self._client.log_batch(
                    self._ids[record.name], metrics_in([event]), synchronous=True
                )

    def _catch_up(self, name: str) -> None:
        client, trial, record = self._client, self._open[name], self._records[name]
        if name not in self._ids:
            self._ids[name] = self._create(trial, record)
        run_id, params = self._ids[name], []
        if not trial.described:
            trial.run.record(mlflow={"experiment_id": self._experiment_id, "run_id": run_id})
            settings = shareable(trial.run.experiment())
            params = [Param(*entry) for entry in as_params(settings).items()]
        trial.unsent += trial.reader.read()
        end = next((event for event in trial.unsent if event["kind"] == "end"), None)
        tags = tags_in(trial.unsent)
        if end is not None:
            outcome = end.get("outcome", trials.STOPPED)
            title = f"{outcome}: {trial.title}" if outcome in _MARKED else trial.title
            tags += [RunTag("outcome", outcome), RunTag("mlflow.runName", title)]
        client.log_batch(run_id, metrics_in(trial.unsent), params, tags, synchronous=True)
        trial.described, trial.unsent = True, [end] if end else []
        if end is not None:
            if trial.run.policy_dir.is_dir():
                client.log_artifacts(run_id, str(trial.run.policy_dir), "policy")
            client.set_terminated(run_id, end["status"], int(end["time"] * 1000))
            del self._open[name]

    def _create(self, trial: _Open, record: TrialRecord) -> str:
        parent = self._sweep_id
        is_rerun = record.stage in (trials.CHOOSE, trials.CONFIRM)
        if is_rerun and record.trial is not None:
            parent = self._ids[f"{record.trial:03}"]
        tags = {"mlflow.parentRunId": parent, "stage": record.stage, "run_dir": str(trial.run.path)}
        if not is_rerun:
            tags[_SWEEP_TAG] = self._sweep_id
        started = int(trial.run.manifest()["started"] * 1000)
        created = self._client.create_run(self._experiment_id, started, tags, trial.title)
        return str(created.info.run_id)


def _title(record: TrialRecord) -> str:
    if record.stage != trials.SEARCH:
        return record.name
    head = f"{record.name} start" if record.is_start else record.name
    return f"{head} {trials.settings_text(record.settings)}"[:_LONGEST_NAME]
