"""A run and its SQLite store of MLflow's, after they have been moved or copied."""

import contextlib
import json
import secrets
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from rollyard.config.secrets import scrub
from rollyard.storage.run_folder import MANIFEST_FILE, RunFolder
from rollyard.tracking.addresses import store_of

ARTIFACTS_DIR = "mlartifacts"
# The columns of MLflow's database that hold the absolute address of artifacts.
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)
_SOME_RUNS_UNDER = "SELECT run_uuid FROM runs WHERE instr(artifact_uri, ? || '/') = 1 LIMIT 50"


def update_paths(run: RunFolder) -> None:
    """Update the paths that a moved run has stored. A copy gets an MLflow run of its own."""
    manifest, former = run.manifest(), Path(run.former_storage)
    if "address" in manifest or not run.moves.pairs:  # a bucket's run is the same run anywhere
        return
    facts = {"storage": str(run.storage), "tracking_uri": scrub(store_of(run))}
    if manifest.get("start_folder"):
        facts["start_folder"] = str(run.project)
    facts["env"] = run.moves.settings(manifest["env"])
    shares_store = facts["tracking_uri"] == manifest["tracking_uri"]
    original = former.joinpath(*run.path.parts[-2:])
    if shares_store and former != run.storage and _is_same_run(original, manifest):
        run.record(id=secrets.token_hex(8), mlflow=None, model_uri=None)
    run.store_experiment(run.experiment())
    run.record(**facts)


def _is_same_run(folder: Path, manifest: dict[str, object]) -> bool:
    file = folder / MANIFEST_FILE
    return file.is_file() and json.loads(file.read_bytes()).get("id") == manifest.get("id")


def follow_artifacts(database: Path) -> None:
    """Point a store that has been moved or copied at the artifacts that came along with it.

    MLflow has no call for this, so it is done in its tables.
    """
    with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        locations = connection.execute("SELECT DISTINCT artifact_location FROM experiments")
        for (old,) in locations.fetchall():
            runs = connection.execute(_SOME_RUNS_UNDER, [old]).fetchall()
            if (new := _artifacts_now(old, database, runs)) == old:
                continue
            for table, column in _ARTIFACT_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old, "new": new},
                )


def _artifacts_now(address: str, database: Path, runs: Iterable[tuple[str]]) -> str:
    """The present address of artifacts that were moved together with the database.

    The new folder is recognised by its subfolders, which are named after the ids of `runs`.
    """
    if not (address.startswith("file://") and address.endswith(f"/{ARTIFACTS_DIR}")):
        return address
    old, ids = Path(unquote(address.removeprefix("file://"))), [run_id for (run_id,) in runs]
    for start in range(len(old.parts) - 1, 0, -1):
        new = database.parent.joinpath(*old.parts[start:])
        if any((new / run_id).is_dir() for run_id in ids):
            return new.as_uri()
    return address
