"""Tagging and deleting a stored run in MLflow."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError
from rollyard.storage.run_folder import RunFolder
from rollyard.tracking.addresses import sqlite_file, store_of
from rollyard.tracking.mlflow_events import log_events
from rollyard.tracking.mlflow_store import open_client, runs_tagged, unless_it_is
from rollyard.tracking.mlflow_traces import delete_traces
from rollyard.tracking.mlflow_trials import ROOT_TAG
from rollyard.tracking.saved_views import view_tag


@dataclass(frozen=True)
class LoggedRun:
    client: MlflowClient
    run: Run

    def set_tags(self, tags: Mapping[str, str], removed: Iterable[str]) -> None:
        log_events(self.client, self.run.info.run_id, [], tags)
        for name in set(removed) & self.run.data.tags.keys():
            self.client.delete_tag(self.run.info.run_id, name)

    def registered_models(self) -> list[str]:
        return [f"models:/{name}/{version}" for name, version in self._versions()]

    def delete(self) -> None:
        """Runs go to MLflow's bin, from which `mlflow gc` removes them and their artifacts."""
        client, info = self.client, self.run.info
        for name, version in self._versions():
            client.delete_model_version(name, version)
        for output in self.run.outputs.model_outputs if self.run.outputs else ():
            with unless_it_is("RESOURCE_DOES_NOT_EXIST"):
                client.delete_logged_model(output.model_id)
        if view_tag(info.run_id) in client.get_experiment(info.experiment_id).tags:
            with unless_it_is("ENDPOINT_NOT_FOUND"):
                client.delete_experiment_tag(info.experiment_id, view_tag(info.run_id))
        for trial in list(runs_tagged(client, info.experiment_id, ROOT_TAG, info.run_id)):
            self._delete_traces(trial)
            client.delete_run(trial.info.run_id)
        self._delete_traces(self.run)
        client.delete_run(info.run_id)

    def _delete_traces(self, run: Run) -> None:
        """They hold conversations, and `mlflow gc` would leave them."""
        if "train/turns" in run.data.metrics:
            delete_traces(self.client, run.info.experiment_id, run.info.run_id)

    def _versions(self) -> list[tuple[str, str]]:
        """The run's registered model versions, whether a sweep or a user registered them."""
        found = self.client.search_model_versions(f"run_id = '{self.run.info.run_id}'")
        return [(each.name, each.version) for each in found]


@contextlib.contextmanager
def edited(run: RunFolder) -> Iterator[LoggedRun | None]:
    """Yield this folder's run in MLflow, or None. A store that fails raises `InputError`."""
    uri, ids = store_of(run), run.mlflow_ids()
    if ids is None or ((file := sqlite_file(uri)) and not file.is_file()):
        yield None
        return
    try:
        client, found = open_client(uri), None
        with unless_it_is("RESOURCE_DOES_NOT_EXIST"):
            found = client.get_run(ids["run_id"])
        if found is None or found.info.lifecycle_stage != "active" or _is_a_copy(run, found):
            yield None
        else:
            yield LoggedRun(client, found)
    except InputError:
        raise
    except Exception as error:  # each kind of store raises its own
        raise InputError(
            f"MLflow at {scrub(uri)} failed ({scrub(str(error))[:300]}), so the run's folder is "
            "left as it is. Give any login in MLFLOW_TRACKING_URI, and try again."
        ) from None


def _is_a_copy(run: RunFolder, found: Run) -> bool:
    """Whether `found` belongs to another folder, which still exists and uses the same store."""
    original = RunFolder(Path(found.data.tags.get("run_dir", run.path)))
    if not original.manifest_file.is_file() or original.path.samefile(run.path):
        return False
    return store_of(original) == store_of(run)
