"""Where MLflow's store is, and the links into its dashboard."""

import os
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

from rollyard.config.places import SQLITE, lasting_path, local_storage
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError
from rollyard.storage.run_folder import RunFolder

DEFAULT_PORT = 5000


def store_under(storage: str | Path) -> str:
    return _sqlite(local_storage(str(storage)) / "mlflow.db")


def tracking_address(asked: str | None, storage: str) -> str:
    """One address that means the same from every folder."""
    uri = asked or os.environ.get("MLFLOW_TRACKING_URI") or store_under(storage)
    if file := sqlite_file(uri):
        options = uri.partition("?")[2]
        return _sqlite(file) + (options and f"?{options}")
    if uri.startswith(("databricks", "azureml")):
        raise InputError(
            "tracking_uri (or MLFLOW_TRACKING_URI): Databricks and Azure ML are not supported as "
            "stores. Give an MLflow server's http(s) address or a database, or set "
            "tracking_uri=sqlite:///runs/mlflow.db."
        )
    if uri.startswith("file:") or "://" not in uri:
        raise InputError(
            f"tracking_uri (or MLFLOW_TRACKING_URI): MLflow cannot keep runs in {scrub(uri)!r}. "
            "Give a server, such as http://localhost:5000, or a database, such as "
            "sqlite:///mlflow.db."
        )
    return uri


def store_of(run: RunFolder) -> str:
    """The address that reaches the store of a stored run, from here."""
    uri: str = run.manifest()["tracking_uri"]
    if scrub(given := os.environ.get("MLFLOW_TRACKING_URI", "")) == uri:
        return given  # with the credentials, which a run does not keep
    if (file := sqlite_file(uri)) is None:
        return uri
    moved = run.moves.path(file)
    if not moved.is_file() or (moved == file == Path(run.former_storage, "mlflow.db")):
        return store_under(run.storage)  # it has been left behind, or this is another machine
    return tracking_address(_sqlite(moved) + "".join(uri.partition("?")[1:]), str(run.storage))


def sqlite_file(uri: str) -> Path | None:
    return (
        Path(unquote(uri.removeprefix(SQLITE).partition("?")[0]))
        if uri.startswith(SQLITE)
        else None
    )


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def dashboard_link(uri: str, ids: dict[str, str] | None, port: int = DEFAULT_PORT) -> str:
    """The page of a run's charts: their saved view if it has one."""
    if ids and "view" in ids:
        options = {"viewStateShareKey": ids["view"], "compareRunsMode": "CHART"}
        return _link(uri, port, f"/{ids['experiment_id']}/runs", **options)
    page = f"/{ids['experiment_id']}/runs/{ids['run_id']}/model-metrics" if ids else ""
    return _link(uri, port, page)


def sweep_links(uri: str, ids: dict[str, str], port: int = DEFAULT_PORT) -> dict[str, str]:
    """Links to a sweep's pages, by title. The sweep's run id is the key of its saved view."""
    runs = f"/{ids['experiment_id']}/runs"
    ranked = {"viewStateShareKey": ids["run_id"]}
    return {
        "ranked trials": _link(uri, port, runs, **ranked),
        "their curves": _link(uri, port, runs, **ranked, compareRunsMode="CHART"),
        "report": _link(uri, port, f"{runs}/{ids['run_id']}/artifacts/report.html"),
    }


def _link(uri: str, port: int, page: str, **options: str) -> str:
    """Without `workflowType` MLflow opens its GenAI view."""
    server = scrub(uri).rstrip("/") if is_server(uri) else f"http://127.0.0.1:{port}"
    query = urlencode({"workflowType": "machine_learning"} | options, quote_via=quote)
    return f"{server}/#/experiments{page}?{query}"


def _sqlite(file: Path) -> str:
    path = lasting_path(file).as_posix()
    return SQLITE + "".join(quote(char) if char in "%?" else char for char in path)
