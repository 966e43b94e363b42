"""Opening an MLflow store, and fetching a policy from one."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from rollyard.config.secrets import scrub
from rollyard.core.cache import cache_folder
from rollyard.core.errors import InputError
from rollyard.core.variables import variables_set
from rollyard.storage.files import write_whole
from rollyard.tracking.addresses import is_server, sqlite_file
from rollyard.tracking.relocation import ARTIFACTS_DIR, follow_artifacts

# Times one call to the store. The argument is the extra seconds that the call is allowed.
Timer = Callable[[float], contextlib.AbstractContextManager[Any]]
_SLOWEST_UPLOAD = 2**20  # bytes a second


def open_client(uri: str) -> MlflowClient:
    file = sqlite_file(uri)
    if file is None:
        return MlflowClient(uri)
    file.parent.mkdir(parents=True, exist_ok=True)
    # MLflow creates its tables without a lock, and runs are often started several at a time.
    with FileLock(f"{file}.lock"):
        is_new = not file.exists()
        with contextlib.suppress(OSError):  # without a copy, MLflow runs its migrations
            if is_new:
                write_whole(file, _empty_store().read_bytes())
        client = MlflowClient(uri)
        with contextlib.suppress(OSError, sqlite3.Error):
            if is_new and not _empty_store().exists():
                _keep_as_empty_store(file)
        client.search_experiments(max_results=1)
        follow_artifacts(file)
    return client


def _empty_store() -> Path:
    """A database that has been through all of MLflow's migrations, which take a second."""
    return cache_folder() / f"mlflow-{mlflow.__version__}-sqlite-{sqlite3.sqlite_version}.db"


def _keep_as_empty_store(new: Path) -> None:
    with (
        contextlib.closing(sqlite3.connect(new)) as source,
        contextlib.closing(sqlite3.connect(":memory:")) as copy,
    ):
        source.backup(copy)
        with copy:  # MLflow's default experiment holds a path, and is made again where missing
            copy.execute("DELETE FROM experiments")
        copy.execute("VACUUM")
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(f"{_empty_store()}.lock"):
            write_whole(_empty_store(), copy.serialize())


class TimedClient:
    """Stands in for a client, and makes each of its calls inside `timed`."""

    def __init__(self, client: MlflowClient, timed: Timer) -> None:
        self._client, self._timed = client, timed

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            size = 0
            if name in ("log_artifacts", "log_model_artifacts"):  # a language model is gigabytes
                size = sum(file.stat().st_size for file in Path(arguments[1]).rglob("*"))
            with self._timed(size / _SLOWEST_UPLOAD):
                return member(*arguments, **keywords)

        return call if callable(member := getattr(self._client, name)) else member


def runs_tagged(client: MlflowClient, experiment_id: str, tag: str, value: str) -> Iterator[Run]:
    token = None
    while True:
        page = client.search_runs([experiment_id], f"tags.{tag} = '{value}'", page_token=token)
        yield from page
        if not (token := page.token):
            return


def find_experiment(client: MlflowClient, name: str, storage: Path) -> str:
    """The id of the experiment `name`, created or taken out of the bin if need be."""
    # Left to itself, a database store would put artifacts under the current folder.
    artifacts = None if is_server(client.tracking_uri) else (storage / ARTIFACTS_DIR).as_uri()
    experiment = client.get_experiment_by_name(name)
    if experiment is not None and experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    if experiment is None:
        with unless_it_is("RESOURCE_ALREADY_EXISTS"):  # another run may get there first
            client.create_experiment(
                name, artifacts, {"mlflow.experimentKind": "custom_model_development"}
            )
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    return str(experiment.experiment_id)


@contextlib.contextmanager
def unless_it_is(error_code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


def download(address: str, uri: str, folder: Path) -> Path:
    """The files behind a `runs:/` or `models:/` address; a bare run stands for its policy."""
    if address.startswith("runs:/") and "/" not in address.removeprefix("runs:/").strip("/"):
        address = f"{address.rstrip('/')}/policy"
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    try:
        if file := sqlite_file(uri):
            follow_artifacts(file)
        # MLflow looks up the model behind a version in the store of the variable alone.
        with variables_set({"MLFLOW_TRACKING_URI": uri}):
            found = mlflow.artifacts.download_artifacts(
                address, dst_path=str(folder), tracking_uri=uri, registry_uri=uri
            )
        return Path(found)
    except (MlflowException, OSError, sqlite3.Error) as error:
        raise InputError(
            scrub(f"Cannot fetch {address} from {uri}: {error}")
            + "\nSet MLFLOW_TRACKING_URI to the store that holds it."
        ) from None
