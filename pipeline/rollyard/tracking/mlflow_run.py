"""One run's view in MLflow."""

import tempfile
from pathlib import Path

from mlflow.entities import LoggedModelOutput, Param

from rollyard.experiment import yaml_text
from rollyard.experiment.loading import from_yaml
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.tracking.entries import as_params
from rollyard.tracking.journal import FINISHED, Event, JournalReader
from rollyard.tracking.mlflow_store import find_experiment, open_client, unless_it_exists
from rollyard.tracking.mlflow_trials import MlflowTrials, metrics_in, tags_in
from rollyard.tracking.run_folder import EXPERIMENT_FILE, RunFolder, safe_name, shareable

WINNER_ALIAS = "winner"
_COMMANDS = {"train": "rollyard train", "tune": "rollyard tune", "seeds": "rollyard train --seeds"}


class MlflowRun:
    """Every call may be repeated after a failure: MLflow drops exact repeats."""

    def __init__(self, run: RunFolder, uri: str) -> None:
        """Start the run. Writes an artifact too, so that a bad store is found at launch."""
        self._run, self._client = run, open_client(uri)
        self._experiment = experiment = run.experiment()
        self._kind = kind = run.kind
        settings = shareable(experiment, with_search=kind == "tune")
        self._experiment_id = find_experiment(
            self._client, str(experiment.name), Path(experiment.storage)
        )
        manifest = run.manifest()
        tags = {f"version.{name}": version for name, version in manifest["versions"].items()}
        tags |= {"mlflow.source.name": _COMMANDS[kind], "run_dir": str(run.path)}
        if git := manifest["git"]:
            tags |= {"mlflow.source.git.commit": git["commit"], "git_dirty": str(git["dirty"])}
        name = run.path.name if kind == "train" else f"{kind} {run.path.name}"
        created = self._client.create_run(self._experiment_id, tags=tags, run_name=name)
        self.id: str = created.info.run_id
        self._trials = MlflowTrials(self._client, run, self._experiment_id, self.id)
        try:
            if kind != "train":
                self._trials.save_view()
            params = [Param(*entry) for entry in as_params(settings).items()]
            self._client.log_batch(self.id, params=params, synchronous=True)
            self._client.log_text(self.id, yaml_text.dump(settings), EXPERIMENT_FILE)
        except Exception:
            self._client.set_terminated(self.id, "FAILED")
            raise
        run.record(mlflow={"experiment_id": self._experiment_id, "run_id": self.id})

    def send(self, events: list[Event]) -> None:
        self._client.log_batch(self.id, metrics_in(events), tags=tags_in(events), synchronous=True)
        self._trials.send(events)

    def finish(self, end: Event) -> None:
        """Upload what the run produced, however it ended, and close it."""
        run, client = self._run, self._client
        self._trials.finish(end)
        if self._kind == "train":
            # Slow to import, and the run may be waiting for the check at launch.
            from rollyard.tracking.curve import draw_learning_curve

            events = JournalReader(run.journal_file).read()
            draw_learning_curve(events, str(self._experiment.name), run.curve_file)
        for file in (run.curve_file, run.report_file, run.table_file):
            if file.is_file():
                client.log_artifact(self.id, str(file))
        if run.best_file.is_file():
            best = shareable(from_yaml(run.best_file.read_bytes(), run.best_file.name))
            client.log_text(self.id, yaml_text.dump(best), run.best_file.name)
        if run.log_file.is_file():
            log = run.log_file.read_text(encoding="utf-8", errors="replace")
            secrets = secrets_in(self._experiment.model_dump())
            client.log_text(self.id, scrub(log, secrets), run.log_file.name)
        if verdict := end.get("result", {}).get("verdict"):
            client.set_tag(self.id, "mlflow.note.content", verdict, synchronous=True)
        model_id = self._log_policy() if run.policy_dir.is_dir() else None
        client.set_terminated(self.id, end["status"], int(end["time"] * 1000))
        if model_id and self._kind == "tune" and end["status"] == FINISHED:
            self._register(model_id, verdict)

    def _log_policy(self) -> str:
        from rollyard.tracking.mlflow_model import save_model

        client = self._client
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "policy"
            save_model(self._run.policy_dir, folder)
            client.log_artifacts(self.id, str(folder), "policy")
            # Once more as a logged model, which is what the dashboard lists and the registry takes.
            outputs = client.get_run(self.id).outputs
            if outputs and outputs.model_outputs:
                return str(outputs.model_outputs[0].model_id)
            model = client.create_logged_model(self._experiment_id, "policy", self.id)
            client.log_model_artifacts(model.model_id, str(folder))
            client.finalize_logged_model(model.model_id, "READY")
            client.log_outputs(self.id, [LoggedModelOutput(model.model_id, 0)])
            return str(model.model_id)

    def _register(self, model_id: str, verdict: str) -> None:
        client, name = self._client, safe_name(self._experiment)
        with unless_it_exists():
            client.create_registered_model(name)
        versions = client.search_model_versions(f"run_id = '{self.id}'") or [
            client.create_model_version(
                name, f"models:/{model_id}", self.id, description=verdict, model_id=model_id
            )
        ]
        client.set_registered_model_alias(name, WINNER_ALIAS, versions[0].version)
        self._run.record(model_uri=f"models:/{name}@{WINNER_ALIAS}")
