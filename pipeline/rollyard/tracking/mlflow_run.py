"""One run's view in MLflow."""

import tempfile
from pathlib import Path

from mlflow.entities import LoggedModelOutput, Metric, Param

from rollyard.experiment import yaml_text
from rollyard.experiment.secrets import redact, scrub, secrets_in
from rollyard.tracking.entries import as_metrics, as_params
from rollyard.tracking.journal import Event, JournalReader
from rollyard.tracking.mlflow_store import find_experiment, open_client
from rollyard.tracking.run_folder import EXPERIMENT_FILE, RunFolder


class MlflowRun:
    """Every call may be repeated after a failure: MLflow drops exact repeats."""

    def __init__(self, run: RunFolder, uri: str) -> None:
        """Start the run. Writes an artifact too, so that a bad store is found at launch."""
        self._run, self._client = run, open_client(uri)
        self._experiment = experiment = run.experiment()
        self._settings = redact(experiment.model_dump(exclude={"search"}))
        self._experiment_id = find_experiment(
            self._client, str(experiment.name), Path(experiment.storage)
        )
        manifest = run.manifest()
        tags = {f"version.{name}": version for name, version in manifest["versions"].items()}
        tags |= {"mlflow.source.name": "rollyard train", "run_dir": str(run.path)}
        if git := manifest["git"]:
            tags |= {"mlflow.source.git.commit": git["commit"], "git_dirty": str(git["dirty"])}
        created = self._client.create_run(self._experiment_id, tags=tags, run_name=run.path.name)
        self.id: str = created.info.run_id
        try:
            params = [Param(*entry) for entry in as_params(self._settings).items()]
            self._client.log_batch(self.id, params=params, synchronous=True)
            self._client.log_text(self.id, yaml_text.dump(self._settings), EXPERIMENT_FILE)
        except Exception:
            self._client.set_terminated(self.id, "FAILED")
            raise
        run.record_mlflow_ids(self._experiment_id, self.id)

    def send(self, events: list[Event]) -> None:
        metrics = [
            Metric(name, value, int(event["time"] * 1000), int(event["step"]))
            for event in events
            if event["kind"] == "metrics"
            for name, value in as_metrics(event["values"]).items()
        ]
        if metrics:
            self._client.log_batch(self.id, metrics=metrics, synchronous=True)
        for event in events:
            for name, fact in event.get("facts", {}).items():
                self._client.set_tag(self.id, name, fact, synchronous=True)

    def finish(self, end: Event) -> None:
        """Upload what the run produced, however it ended, and close it."""
        # Slow to import, and not needed for the check at launch that the run may be waiting for.
        from rollyard.tracking.curve import draw_learning_curve

        run, client = self._run, self._client
        events = JournalReader(run.journal_file).read()
        draw_learning_curve(events, str(self._experiment.name), run.curve_file)
        client.log_artifact(self.id, str(run.curve_file))
        if run.policy_dir.is_dir():
            self._log_policy()
        if run.log_file.is_file():
            log = run.log_file.read_text(encoding="utf-8", errors="replace")
            secrets = secrets_in(self._experiment.model_dump())
            client.log_text(self.id, scrub(log, secrets), run.log_file.name)
        if warnings := end.get("result", {}).get("warnings"):
            client.set_tag(self.id, "warnings", "\n".join(warnings)[:5000], synchronous=True)
        if "error" in end:
            client.set_tag(self.id, "error", end["error"][-5000:], synchronous=True)
        client.set_terminated(self.id, end["status"], int(end["time"] * 1000))

    def _log_policy(self) -> None:
        from rollyard.tracking.mlflow_model import save_model

        client = self._client
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "policy"
            save_model(self._run.policy_dir, folder)
            client.log_artifacts(self.id, str(folder), "policy")
            # Once more as a logged model, which is what the dashboard lists and the registry takes.
            outputs = client.get_run(self.id).outputs
            if not (outputs and outputs.model_outputs):
                model = client.create_logged_model(self._experiment_id, "policy", self.id)
                client.log_model_artifacts(model.model_id, str(folder))
                client.finalize_logged_model(model.model_id, "READY")
                client.log_outputs(self.id, [LoggedModelOutput(model.model_id, 0)])
