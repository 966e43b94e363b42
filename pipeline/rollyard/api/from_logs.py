"""Scoring any policy or rule on a file of logs, with no env."""

from pathlib import Path
from typing import Any

from rollyard.api.stored_policy import StoredPolicy
from rollyard.config.layers import Layer, keyword_layer, merge
from rollyard.config.loading import resolve
from rollyard.config.places import local_path, starting_from
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.storage.run_folder import EXPERIMENT_FILE

_SETTINGS = "columns", "evaluation", "seed", "dataset"


def named_logs(overrides: Layer) -> Any:
    """The file or files that `overrides` ask a score on, if any."""
    return overrides.values.get("evaluation", {}).get("dataset") or overrides.values.get("dataset")


def experiment_on_logs(overrides: Layer, stored: StoredPolicy | None = None) -> Experiment:
    """The `columns` are by default those of the policy's run. Nothing else of that run is used."""
    if others := [key for key in overrides.values if key not in _SETTINGS]:
        raise InputError(
            f"{others[0]} has no part in an estimate from logs, so leave it out. These have: "
            "columns, evaluation.baseline and seed."
        )
    logs = named_logs(overrides)
    paths = [logs] if isinstance(logs, str) else logs
    own = {"dataset": logs, "evaluation": {"dataset": logs}}
    columns = {}
    if stored is not None and (stored.folder / EXPERIMENT_FILE).is_file():
        columns = {"columns": stored.values.get("columns") or {}}
        _require_new_logs(stored, paths)
    values = merge([Layer("", columns), overrides, Layer("", own)])
    return resolve("logs.csv", Layer(overrides.source, values)).experiment


def _require_new_logs(stored: StoredPolicy, paths: list[str]) -> None:
    """A run with an env learns from all of its dataset, and keeps no fingerprints of that."""
    if stored.values.get("env") is None or stored.values.get("dataset") is None:
        return
    experiment, project = stored.settings(keyword_layer({}))
    with starting_from(project):
        trained_on = local_path(str(experiment.dataset)).resolve()
    for path in (Path(each).expanduser().resolve() for each in paths):
        if path.is_relative_to(trained_on) or trained_on.is_relative_to(path):
            raise InputError(
                f"This policy was trained on {trained_on}, so an estimate from those logs would "
                "flatter it. Name others."
            )
