"""An SQLite store of MLflow's that has been moved or copied with its project."""

import contextlib
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

ARTIFACTS_DIR = "mlartifacts"
# The columns of MLflow's database that hold the absolute address of artifacts.
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)
_SOME_RUNS_UNDER = "SELECT run_uuid FROM runs WHERE instr(artifact_uri, ? || '/') = 1 LIMIT 50"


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
    """A store that lies in a storage folder, or above one, takes that folder along.

    It is known again by the folders of its `runs`, whose ids are unique.
    """
    if not (address.startswith("file://") and address.endswith(f"/{ARTIFACTS_DIR}")):
        return address
    old, ids = Path(unquote(address.removeprefix("file://"))), [run_id for (run_id,) in runs]
    for start in range(len(old.parts) - 1, 0, -1):
        new = database.parent.joinpath(*old.parts[start:])
        if any((new / run_id).is_dir() for run_id in ids):
            return new.as_uri()
    return address
