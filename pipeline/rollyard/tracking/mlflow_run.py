"""Logging one run to MLflow."""

import contextlib
from pathlib import Path
from typing import Any, cast

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Run

from rollyard.config import yaml_text
from rollyard.config.loading import from_yaml
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.scratch import Scratch
from rollyard.storage.files import write_whole
from rollyard.storage.journal import FAILED, FINISHED, KILLED, Event, notices_in
from rollyard.storage.provenance import PROVENANCE_FILE, provenance_of, short_name
from rollyard.storage.run_folder import EXPERIMENT_FILE, RunFolder, safe_name, shareable
from rollyard.tracking.mlflow_events import MAX_TAG, clean_key, latest_steps, log_events, log_params
from rollyard.tracking.mlflow_store import (
    TimedClient,
    Timer,
    find_experiment,
    open_client,
    runs_tagged,
    unless_it_is,
)
from rollyard.tracking.mlflow_trials import MlflowTrials
from rollyard.tracking.saved_views import view_of_run, view_tag
from rollyard.tracking.shown_source import without_secrets

WINNER_ALIAS, _ID_TAG = "winner", "run_key"
_MOST_FILE_TAGS = 50
_COMMANDS = {"train": "rollyard train", "tune": "rollyard tune", "seeds": "rollyard train --seeds"}


class MlflowRun:
    """A run in MLflow. Any call may be repeated after a failure: MLflow drops exact repeats."""

    def __init__(self, run: RunFolder, uri: str, timed: Timer = contextlib.nullcontext) -> None:
        """Start the run or find it again. Writes an artifact too, so that a bad store shows."""
        with timed(0):
            client = open_client(uri)
        self._run, self._client = run, cast(MlflowClient, TimedClient(client, timed))
        self._experiment, self._kind = run.experiment(), run.kind
        found = self._find()
        self._steps_before = latest_steps(found) if found else {}
        info = (found or self._create()).info
        self.id: str = info.run_id
        self._experiment_id: str = info.experiment_id
        self._trials = MlflowTrials(self._client, run, self._experiment_id, self.id)
        try:
            self._describe(is_new=not found)
        except Exception:
            self._client.set_terminated(self.id, (run.end() or {}).get("status", FAILED))
            raise
        if found and run.end() is None:
            self._client.update_run(self.id, "RUNNING")
        if found:  # it may have been moved
            self._client.set_tag(self.id, "run_dir", run.located(run.path), synchronous=True)
        if found and "error" in found.data.tags:
            self._client.delete_tag(self.id, "error")
        ids = {"experiment_id": self._experiment_id, "run_id": self.id, "view": self.id}
        run.record(mlflow=ids, tracking_uri=scrub(uri))

    def send(self, events: list[Event]) -> None:
        tags = {}
        if notices_in(events):  # the tag holds the earlier ones too
            tags["notices"] = "\n".join(notices_in(self._run.events()))[:MAX_TAG]
        log_events(self._client, self.id, events, tags, self._steps_before)
        self._trials.send(events)

    def mark_killed(self) -> None:
        for run_id in (self.id, *self._trials.open_ids()):
            self._client.update_run(run_id, KILLED)

    def finish(self, end: Event) -> None:
        """Upload what the run produced, however it ended, and close it."""
        run, client = self._run, self._client
        self._trials.finish(end)
        if not self._has_provenance:  # it came from a node of the cluster, after the start
            self._log_provenance()
        if self._kind == "train":
            # Slow to import, and the run may be waiting for the check at launch.
            from rollyard.reports.figures import draw_learning_curve
            from rollyard.reports.report import report_of_run

            events = run.events()
            title, spec = str(self._experiment.name), self._experiment.spec
            draw_learning_curve(events, title, run.curve_file, spec.task.subject, spec.measure)
            if (score := run.score()) is not None:
                report = report_of_run(run, score, end["result"]["warnings"])
                write_whole(run.report_file, report.as_html().encode())
                self._log_completions(report.completions)
        for file in (run.curve_file, run.report_file, run.table_file):
            if file.is_file():
                client.log_artifact(self.id, str(file))
        if run.best_file.is_file():
            best = shareable(from_yaml(run.best_file.read_bytes(), run.best_file.name))
            client.log_text(self.id, yaml_text.dump(best), run.best_file.name)
        if run.log_file.is_file():
            log = run.log_file.read_text(encoding="utf-8", errors="replace")
            secrets = known_secrets(self._experiment.model_dump())
            client.log_text(self.id, scrub(log, secrets), run.log_file.name)
        if verdict := end.get("result", {}).get("verdict"):
            client.set_tag(self.id, "mlflow.note.content", verdict, synchronous=True)
        has_policy = run.policy_dir.is_dir()
        model_id = self._log_policy() if has_policy else None
        client.set_terminated(self.id, end["status"], int(end["time"] * 1000))
        if has_policy and self._kind == "tune" and end["status"] == FINISHED:
            self._register(model_id, verdict)

    def _find(self) -> Run | None:
        """Find the run by its id, or by a tag if it was killed before it could store the id."""
        run = self._run
        self._experiment_id = find_experiment(self._client, str(self._experiment.name), run.storage)
        if ids := run.mlflow_ids():  # its experiment may have been renamed
            with unless_it_is("RESOURCE_DOES_NOT_EXIST"):
                found = self._client.get_run(ids["run_id"])
                if found.info.lifecycle_stage == "active":
                    return found
        tagged = runs_tagged(self._client, self._experiment_id, _ID_TAG, run.manifest()["id"])
        return next(tagged, None)

    def _create(self) -> Run:
        run, kind, manifest = self._run, self._kind, self._run.manifest()
        tags = {f"version.{name}": version for name, version in manifest["versions"].items()}
        tags |= {"mlflow.source.name": _COMMANDS[kind], _ID_TAG: manifest["id"]}
        tags["run_dir"] = str(run.located(run.path))
        if git := manifest["git"]:
            tags |= {"mlflow.source.git.commit": git["commit"], "git_dirty": str(git["dirty"])}
        name = run.path.name if kind == "train" else f"{kind} {run.path.name}"
        return self._client.create_run(
            self._experiment_id, int(manifest["started"] * 1000), tags, name
        )

    def _describe(self, is_new: bool) -> None:
        bounded = [bound.label for bound in self._experiment.taught_bounds]
        view = view_of_run(self.id, bounded) if self._kind == "train" else self._trials.view()
        self._client.set_experiment_tag(self._experiment_id, view_tag(self.id), view)
        settings = shareable(self._experiment, with_search=self._kind == "tune")
        log_params(self._client, self.id, settings, is_new)
        log_events(self._client, self.id, [], self._run.tags())
        self._client.log_text(self.id, yaml_text.dump(settings), EXPERIMENT_FILE)
        self._log_provenance()

    def _log_provenance(self) -> None:
        run, client = self._run, self._client
        self._has_provenance = (provenance := provenance_of(run)) is not None
        if provenance is None:
            return
        secrets, project = known_secrets(self._experiment.model_dump()), run.project
        tags = {f"version.{name}": version for name, version in provenance.versions.items()}
        for kind, digests in (("code", provenance.code), ("data", provenance.data)):
            for name, digest in list(digests.items())[:_MOST_FILE_TAGS]:
                tags[clean_key(scrub(f"{kind}.{short_name(project, name)}", secrets))] = digest
        log_events(client, self.id, [], tags)
        record = (run.path / PROVENANCE_FILE).read_text(encoding="utf-8")
        client.log_text(self.id, scrub(record, secrets), PROVENANCE_FILE)
        for copy in provenance.copies.values():
            if (run.path / copy).is_file():
                source = (run.path / copy).read_text(encoding="utf-8-sig", errors="replace")
                client.log_text(self.id, without_secrets(source, secrets), copy)

    def _log_completions(self, completions: list[dict[str, Any]]) -> None:
        """Log completions as plain text, so that the dashboard renders no markup in them."""
        if completions:
            shown = "Prompt: {prompt}\nBefore: {before}\nAfter:  {after}\n"
            text = "\n".join(shown.format_map(each) for each in completions)
            secrets = known_secrets(self._experiment.model_dump())
            self._client.log_text(self.id, scrub(text, secrets), "completions.txt")

    def _log_policy(self) -> str | None:
        """Returns the id of the logged model. A server older than MLflow 3 has none."""
        from rollyard.tracking.mlflow_model import save_model

        with Scratch() as scratch:
            folder = scratch / "policy"
            save_model(self._run.policy_dir, folder)
            self._client.log_artifacts(self.id, str(folder), "policy")
            with unless_it_is("ENDPOINT_NOT_FOUND"):
                return self._log_model(folder)
        return None

    def _log_model(self, folder: Path) -> str:
        """Add the policy as a logged model, which the dashboard lists and the registry takes."""
        client = self._client
        outputs = client.get_run(self.id).outputs
        if outputs and outputs.model_outputs:
            model_id = str(outputs.model_outputs[0].model_id)
            client.log_model_artifacts(model_id, str(folder))  # a resumed run's is newer
            return model_id
        model = client.create_logged_model(self._experiment_id, "policy", self.id)
        client.log_model_artifacts(model.model_id, str(folder))
        client.finalize_logged_model(model.model_id, "READY")
        client.log_outputs(self.id, [LoggedModelOutput(model.model_id, 0)])
        return str(model.model_id)

    def _register(self, model_id: str | None, verdict: str) -> None:
        client, name = self._client, safe_name(self._experiment)
        with unless_it_is("RESOURCE_ALREADY_EXISTS"):
            client.create_registered_model(name)
        versions = list(client.search_model_versions(f"run_id = '{self.id}'"))
        if versions and self._run.manifest().get("model_uri"):
            return  # the alias may since have gone to a later sweep
        source = f"models:/{model_id}"
        if model_id is None:
            source = f"{client.get_run(self.id).info.artifact_uri}/policy"
        versions = versions or [
            client.create_model_version(
                name, source, self.id, description=verdict, model_id=model_id
            )
        ]
        client.set_registered_model_alias(name, WINNER_ALIAS, versions[0].version)
        self._run.record(model_uri=f"models:/{name}@{WINNER_ALIAS}")
