"""The folder that holds everything about one run."""

import json
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from rollyard.errors import InputError
from rollyard.experiment import yaml_text
from rollyard.experiment.loading import from_yaml
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import redact, scrub
from rollyard.tracking.journal import Event, JournalReader
from rollyard.tracking.provenance import provenance
from rollyard.tracking.trials import TrialRecord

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

    @property
    def checkpoints_dir(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best_file(self) -> Path:
        return self.path / "best.yaml"

    @property
    def table_file(self) -> Path:
        return self.path / "trials.csv"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def kind(self) -> str:
        """ "train" for one run. "tune" and "seeds" are sweeps, which hold a run for each trial."""
        return str(self.manifest().get("kind", "train"))

    def trial(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "trials" / name)

    @classmethod
    def create(
        cls, experiment: Experiment, tracking_uri: str, factory: object = None, **facts: Any
    ) -> "RunFolder":
        """`factory` stands for an env that no file or module defines; it is stored with the run.

        `facts` go into the manifest.
        """
        try:
            pickled = factory and cloudpickle.dumps(factory)
        except Exception as error:
            raise InputError(
                f"env: it cannot be sent to another process ({error}). Define it in a file, and "
                "open files and connections inside it."
            ) from error
        storage = Path(experiment.storage).expanduser().resolve()
        run = cls(
            storage
            / safe_name(experiment)
            / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        )
        settings = experiment.model_dump(
            exclude=None if facts.get("kind") == "tune" else {"search"}
        ) | {
            "storage": str(storage),
            "tracking_uri": experiment.tracking_uri and scrub(tracking_uri),
        }
        manifest = {
            "format_version": FORMAT_VERSION,
            "env": experiment.env,
            "tracking_uri": scrub(tracking_uri),
        }
        try:
            run.path.mkdir(parents=True)
            if pickled:
                (run.path / "env.pkl").write_bytes(pickled)
                settings["env"] = str(run.path / "env.pkl")
            run._begin(settings, manifest | facts | provenance())
        except OSError as error:
            raise InputError(
                f"storage: cannot write to {storage}: {error.strerror}. Choose another folder."
            ) from None
        return run

    def create_trial(self, name: str, experiment: Experiment) -> "RunFolder":
        run, manifest = self.trial(name), self.manifest()
        run.path.mkdir(parents=True)
        shared = ("format_version", "env", "tracking_uri", "versions", "git")
        run._begin(experiment.model_dump(exclude={"search"}), {k: manifest[k] for k in shared})
        return run

    def _begin(self, settings: dict[str, Any], manifest: dict[str, Any]) -> None:
        self.experiment_file.write_text(yaml_text.dump(settings), encoding="utf-8")
        self.journal_file.touch()
        manifest = {"kind": "train", "started": time.time()} | manifest
        write_whole(self.manifest_file, json.dumps(manifest, indent=2).encode())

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

    def record(self, **facts: Any) -> None:
        """Add to the manifest."""
        write_whole(self.manifest_file, json.dumps(self.manifest() | facts, indent=2).encode())

    def end(self) -> Event | None:
        events = JournalReader(self.journal_file).read()
        return next((event for event in events if event["kind"] == "end"), None)

    def trial_records(self) -> list[TrialRecord]:
        """The latest of each of a sweep's trials."""
        events = JournalReader(self.journal_file).read()
        latest = {event["name"]: event for event in events if event["kind"] == "trial"}
        return list(map(TrialRecord.from_event, latest.values()))

    def searched_keys(self) -> list[str]:
        return list((self.experiment().search or {}).get("space", ()))

    def write_policy(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            (self.policy_dir / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.policy_dir / name, content)


def safe_name(experiment: Experiment) -> str:
    """Its name as a folder or an address can hold it."""
    return re.sub(r"[^\w.-]+", "-", str(experiment.name))[:60].strip(".-") or "run"


def shareable(experiment: Experiment, with_search: bool = False) -> dict[str, Any]:
    """The settings with their secrets hidden."""
    settings: dict[str, Any] = redact(
        experiment.model_dump(exclude=None if with_search else {"search"})
    )
    return settings


def runs_under(folder: Path) -> list[RunFolder]:
    """The runs in a storage folder, or in one experiment's, newest last."""
    manifests = [*folder.glob("*/run.json"), *folder.glob("*/*/run.json")]
    return [RunFolder(file.parent) for file in sorted(manifests, key=lambda file: file.parent.name)]


def write_whole(file: Path, content: bytes) -> None:
    """A reader, or a crash, sees the old content or the new and never a part."""
    draft = file.with_name(f".{file.name}.draft")
    draft.write_bytes(content)
    draft.replace(file)
