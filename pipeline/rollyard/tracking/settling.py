"""Making a run that has been moved or copied at home where it is, before it goes on."""

import json
import secrets
from pathlib import Path

from rollyard.experiment.secrets import scrub
from rollyard.tracking.addresses import store_of
from rollyard.tracking.run_folder import MANIFEST_FILE, RunFolder


def settle(run: RunFolder) -> None:
    """Its stored paths are brought up to date. A copy never writes to its original's MLflow run."""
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
