"""The folder that holds everything about one run."""

import json
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from rollyard.errors import InputError
from rollyard.experiment import yaml_text
from rollyard.experiment.loading import from_yaml
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import scrub
from rollyard.tracking.provenance import provenance

FORMAT_VERSION = 1
EXPERIMENT_FILE = "experiment.yaml"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def manifest_file(self) -> Path:
        return self.path / "run.json"

    @property
    def experiment_file(self) -> Path:
        return self.path / EXPERIMENT_FILE

    @property
    def journal_file(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "run.log"

    @property
    def policy_dir(self) -> Path:
        return self.path / "policy"

    @property
    def curve_file(self) -> Path:
        return self.path / "learning_curve.png"

    @classmethod
    def create(
        cls, experiment: Experiment, tracking_uri: str, factory: object = None
    ) -> "RunFolder":
        """`factory` stands for an env that no file or module defines; it is stored with the run."""
        try:
            pickled = factory and cloudpickle.dumps(factory)
        except Exception as error:
            raise InputError(
                f"env: it cannot be sent to another process ({error}). Define it in a file, and "
                "open files and connections inside it."
            ) from error
        storage = Path(experiment.storage).expanduser().resolve()
        name = re.sub(r"[^\w.-]+", "-", str(experiment.name))[:60].strip(".-") or "run"
        run = cls(storage / name / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        settings = experiment.model_dump(exclude={"search"}) | {
            "storage": str(storage),
            "tracking_uri": experiment.tracking_uri and scrub(tracking_uri),
        }
        manifest = {"format_version": FORMAT_VERSION, "tracking_uri": scrub(tracking_uri)}
        try:
            run.path.mkdir(parents=True)
            if pickled:
                (run.path / "env.pkl").write_bytes(pickled)
                settings["env"] = str(run.path / "env.pkl")
            run.experiment_file.write_text(yaml_text.dump(settings), encoding="utf-8")
            run.journal_file.touch()
            write_whole(run.manifest_file, json.dumps(manifest | provenance(), indent=2).encode())
        except OSError as error:
            raise InputError(
                f"storage: cannot write to {storage}: {error.strerror}. Choose another folder."
            ) from None
        return run

    def manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self.manifest_file.read_bytes())
            version = manifest["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.manifest_file} is damaged or is not a run's.") from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} is a run of format {version}, and this Rollyard reads up to format "
                f"{FORMAT_VERSION}. Upgrade Rollyard."
            )
        return manifest

    def experiment(self) -> Experiment:
        return from_yaml(self.experiment_file.read_bytes(), str(self.experiment_file))

    def mlflow_ids(self) -> dict[str, str] | None:
        """`experiment_id` and `run_id`, once MLflow has a run for this one."""
        return self.manifest().get("mlflow")

    def record_mlflow_ids(self, experiment_id: str, run_id: str) -> None:
        manifest = self.manifest() | {"mlflow": {"experiment_id": experiment_id, "run_id": run_id}}
        write_whole(self.manifest_file, json.dumps(manifest, indent=2).encode())


def runs_under(folder: Path) -> list[RunFolder]:
    """The runs in a storage folder, or in one experiment's, newest last."""
    manifests = [*folder.glob("*/run.json"), *folder.glob("*/*/run.json")]
    return [RunFolder(file.parent) for file in sorted(manifests, key=lambda file: file.parent.name)]


def write_whole(file: Path, content: bytes) -> None:
    """A reader, or a crash, sees the old content or the new and never a part."""
    draft = file.with_name(f".{file.name}.draft")
    draft.write_bytes(content)
    draft.replace(file)
