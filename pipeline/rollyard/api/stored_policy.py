"""A stored policy's folder and settings, fetched if need be, and the check of their code."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollyard.config.agents import AgentSettings
from rollyard.config.layers import Layer, file_layer, keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.places import Moves, default_storage, is_address, starting_from
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.core.scratch import Scratch
from rollyard.core.variables import MLFLOW_NO_TELEMETRY, variables_set
from rollyard.launch.trust import require_own_policy, require_own_settings
from rollyard.policy.loading import StartingPolicy, kind_of, read_policy, stored_spaces
from rollyard.storage import migrations
from rollyard.storage.finding import fetched, newest_at, policy_folder_in
from rollyard.storage.run_folder import EXPERIMENT_FILE, RunFolder
from rollyard.tracking.addresses import sqlite_file, tracking_address


@dataclass(frozen=True)
class StoredPolicy:
    folder: Path
    named: str  # as the user gave it
    is_trusted: bool

    @property
    def run(self) -> RunFolder:
        """The folder has no manifest where the policy lies on its own."""
        return RunFolder(self.folder.resolve().parent)

    def read(self) -> Policy:
        if not self.is_trusted:
            require_own_policy(self.folder, self._is_fetched)
        return read_policy(self.folder)

    @property
    def kind(self) -> str:
        return kind_of(self.folder)

    def to_start_from(self) -> StartingPolicy:
        return StartingPolicy(self.read(), stored_spaces(self.folder))

    @property
    def values(self) -> dict[str, Any]:
        """The unchecked settings in the policy's own folder, if it has any."""
        file = self.folder / EXPERIMENT_FILE
        return migrations.stored_settings(file_layer(file).values) if file.is_file() else {}

    def settings(self, overrides: Layer) -> tuple[Experiment, Path]:
        """Those that it was trained with, and the folder that their paths start from."""
        experiment, project = self._resolved(overrides)
        if self.is_trusted:
            return experiment.model_copy(update={"trust_remote_code": True}), project
        stored = self._resolved(keyword_layer({}))[0] if overrides.values else experiment
        if not self._are_own(stored, project):
            project = Path.cwd()  # modules are imported from there
        if stored.trust_remote_code:
            require_own_policy(self.folder, self._is_fetched, with_model=True)
        return experiment, project

    def agents(self) -> AgentSettings:
        """A team's fixed agents and its sides."""
        if not (self.folder / EXPERIMENT_FILE).is_file():
            return AgentSettings()
        stored, project = self._resolved(keyword_layer({}))
        if not self.is_trusted:
            self._are_own(Experiment.model_construct(agents=stored.agents), project)
        return stored.agents or AgentSettings()

    @property
    def _is_fetched(self) -> bool:
        return is_address(self.named) or _is_in_mlflow(self.named)

    @property
    def _settings_file(self) -> Path:
        """The run's own file comes first, since the policy's copy has its secrets hidden."""
        run = self.run
        if not run.manifest_file.is_file():
            return self.folder / EXPERIMENT_FILE
        return run.best_file if run.best_file.is_file() else run.experiment_file

    def _are_own(self, used: Experiment, project: Path) -> bool:
        """Another's settings are refused if they name code."""
        is_in_project = project == Path.cwd()
        with starting_from(project):
            return require_own_settings(self._settings_file, used, is_in_project, self._is_fetched)

    def _resolved(self, overrides: Layer) -> tuple[Experiment, Path]:
        run, file, moves, project = self.run, self._settings_file, Moves(), Path.cwd()
        if run.manifest_file.is_file():
            moves, project = run.moves, run.project
        if file == run.best_file:
            # The winner's seed scored highest, so a score on its episodes would be biased upwards.
            seed = run.experiment().seed
            overrides = replace(overrides, values={"seed": seed} | overrides.values)
        if not file.is_file():
            raise InputError(f"Nothing in {self.folder} says which env to use. Name it with --env.")
        resolved = resolve(file, overrides, is_stored=True)
        if _is_in_mlflow(self.named) and resolved.experiment.tracking_uri is None:
            store = sqlite_file(tracking_address(None, default_storage()))
            if store is not None:  # it lies in the storage
                moves = Moves.of_storage(resolved.experiment.storage, store.parent)
        values = moves.settings(resolved.experiment.model_dump())
        return Experiment.model_validate(values), project


@contextlib.contextmanager
def stored_policy(run: str | os.PathLike[str], trust_remote_code: bool) -> Iterator[StoredPolicy]:
    if not isinstance(trust_remote_code, bool):
        raise InputError(f"trust_remote_code: expected True or False, got {trust_remote_code!r}.")
    named = os.fspath(run)
    with _policy_folder(named) as folder:
        yield StoredPolicy(folder, named, trust_remote_code)


def _is_in_mlflow(run: str) -> bool:
    return run.startswith(("runs:/", "models:/"))


@contextlib.contextmanager
def _policy_folder(run: str) -> Iterator[Path]:
    if not _is_in_mlflow(run):
        here = contextlib.nullcontext(Path(run).expanduser())
        with fetched(newest_at(run)) if is_address(run) else here as folder:
            yield policy_folder_in(folder)
        return
    uri = tracking_address(None, default_storage())
    if (file := sqlite_file(uri)) and not file.is_file():
        raise InputError(f"There is no MLflow store at {file}. Set MLFLOW_TRACKING_URI to yours.")
    with Scratch() as scratch:
        with variables_set(MLFLOW_NO_TELEMETRY):
            from rollyard.tracking.mlflow_store import download

            folder = download(run, uri, scratch)
        yield folder
