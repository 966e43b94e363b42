"""The folder that holds everything about one run."""

import json
import re
import secrets
import shlex
import time
from pathlib import Path
from typing import Any

import cloudpickle

from rollyard.config import yaml_text
from rollyard.config.loading import from_yaml, to_yaml
from rollyard.config.named_code import digest_of_settings, pickles_in
from rollyard.config.objects import with_objects_in
from rollyard.config.places import (
    Moves,
    is_address,
    is_job,
    local_storage,
    split_file_reference,
    start_folder,
    storage_around,
    sweep_around,
)
from rollyard.config.schema import Experiment
from rollyard.config.secrets import redact, scrub
from rollyard.core import trust
from rollyard.core.errors import InputError
from rollyard.core.scores import Score, details_of
from rollyard.storage import journal, migrations
from rollyard.storage.bucket import address_under, names_in
from rollyard.storage.checkpoints import Checkpoints
from rollyard.storage.files import is_full_disk, write_whole
from rollyard.storage.journal import Event, JournalReader
from rollyard.storage.origin import origin
from rollyard.storage.scores import read_score
from rollyard.storage.trials import TrialRecord

FORMAT_VERSION = 2
EXPERIMENT_FILE, JOURNAL_FILE, MANIFEST_FILE = "experiment.yaml", "journal.jsonl", "run.json"
TAGS_FILE, _PICKLED_ENV = "tags.json", "env.pkl"
# So that `ray job submit --working-dir .` leaves results at home.
NOT_FOR_JOBS, _STORE_FILES = ".rayignore", "/mlflow.db*\n/mlartifacts/\n"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / MANIFEST_FILE
        self.experiment_file = path / EXPERIMENT_FILE
        self.journal_file = path / JOURNAL_FILE
        self.log_file = path / "run.log"
        self.policy_dir = path / "policy"
        # A copy of what `init_from` names, so that the run does not depend on it.
        self.initial_policy_dir = path / "initial_policy"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.curve_file = path / "learning_curve.png"
        self.reserve_file = path / ".reserve"  # holds the space that it takes to record a full disk
        self.best_file = path / "best.yaml"
        self.table_file = path / "trials.csv"
        self.report_file = path / "report.html"
        self.episodes_file = path / "episodes.json"
        self.objects_dir = path / "objects"  # what was defined in a script or a notebook
        self.tags_file = path / TAGS_FILE

    @property
    def kind(self) -> str:
        """One run is "train". "tune" and "seeds" are sweeps, which hold a run for each trial."""
        return str(self.manifest().get("kind", "train"))

    @property
    def storage(self) -> Path:
        """Where the run lies now, which need not be where it was made."""
        return storage_around(self.path)

    @property
    def former_storage(self) -> Path | str:
        """Where it lay when the paths in its manifest were written."""
        run = self.sweep or self
        if storage := run.manifest().get("storage"):
            return Path(storage)
        return run._stored_experiment().storage

    @property
    def moves(self) -> Moves:
        """How its project has moved since. One that is gone is looked for in the current folder."""
        moves = Moves.of_storage(self.former_storage, self.storage)
        start = (self.sweep or self).manifest().get("start_folder")
        if start and not moves.path(Path(start)).is_dir():
            return Moves((*moves.pairs, (Path(start), start_folder())))
        return moves

    def moves_since(self, storage: str) -> Moves:
        """The moves for one of the run's files, which was written when the run lay in `storage`."""
        return Moves(Moves.of_storage(storage, self.storage).pairs + self.moves.pairs)

    @property
    def project(self) -> Path:
        """The folder that its command started in, where that is now."""
        manifest = (self.sweep or self).manifest()
        if is_job() or not manifest.get("start_folder"):
            return start_folder()
        before = Path(manifest["start_folder"])
        now = self.moves.path(before)
        file, _ = split_file_reference(manifest["env"] or "") or (None, "")
        if manifest["env"] is None:
            names = []
        elif file is None:  # it may be a module of the project's
            module = manifest["env"].partition(":")[0].partition(".")[0]
            names = [Path(module), Path(f"{module}.py")]
        else:
            names = [file.relative_to(before)] if file.is_relative_to(before) else []
        return before if _is_left_behind(before, now, names, self.storage) else now

    @property
    def sweep(self) -> "RunFolder | None":
        """The sweep that this trial belongs to."""
        above = sweep_around(self.path)
        return None if above is None else RunFolder(above)

    @property
    def resume_command(self) -> str:
        return resume_command(self.located(self.path))

    def located(self, path: Path) -> Path | str:
        """Where users find `path` of this folder: in the object store, if the run has one."""
        address = self.manifest().get("address")
        return address_under(address, *path.relative_to(self.path).parts) if address else path

    @classmethod
    def at(cls, location: Path | str) -> "RunFolder":
        """The run at a path, or for an address this machine's working copy of it."""
        if is_address(location):
            return cls(local_storage(str(location)).joinpath(*names_in(str(location))[-2:]))
        return cls(Path(location))

    def trial(self, name: str) -> "RunFolder":
        if "/" in name or name.startswith("."):  # it would lead to files that nothing has checked
            raise InputError(f"{self.journal_file} is damaged: {name!r:.80} is no trial's name.")
        return RunFolder(self.path / "trials" / name)

    @classmethod
    def create(
        cls, experiment: Experiment, tracking_uri: str, factory: object = None, **facts: Any
    ) -> "RunFolder":
        """`factory` stands for an env that no file or module defines; it is stored with the run.

        `facts` go into the manifest.
        """
        pickled = factory and cloudpickle.dumps(factory)
        storage = local_storage(experiment.storage)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        run = cls(storage / safe_name(experiment) / stamp)
        is_remote = is_address(experiment.storage)
        unused = None if facts.get("kind") == "tune" else {"search"}
        settings = experiment.model_dump(exclude=unused) | {
            "storage": scrub(experiment.storage) if is_remote else str(storage),
            "tracking_uri": experiment.tracking_uri and scrub(tracking_uri),
        }
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "env": experiment.env,
            "tracking_uri": scrub(tracking_uri),
            "id": secrets.token_hex(8),
            "start_folder": None if is_job() else str(Path.cwd()),
            "storage": str(storage),
        }
        if is_remote:
            manifest["address"] = address_under(scrub(experiment.storage), *run.path.parts[-2:])
        try:
            run.path.mkdir(parents=True)
            (run.path / NOT_FOR_JOBS).write_text("*\n")
            if not (storage / NOT_FOR_JOBS).exists():
                (storage / NOT_FOR_JOBS).write_text(_STORE_FILES)
            if pickled:
                (run.path / _PICKLED_ENV).write_bytes(pickled)
                settings["env"] = str(run.path / _PICKLED_ENV)
            write_whole(run.tags_file, tags_as_json(experiment.tags))
            run._begin(with_objects_in(run.objects_dir, settings), manifest | facts | origin())
            pickles = {*pickles_in(run.experiment()), *run.objects_dir.glob("*.pkl")}
            trust.remember(map(trust.digest_of_file, pickles))
        except OSError as error:
            fix = "Free some space, or choose" if is_full_disk(error) else "Choose"
            raise InputError(
                f"storage: cannot write to {storage}: {error.strerror}. {fix} another folder."
            ) from None
        return run

    def open_trial(self, name: str, experiment: Experiment) -> "RunFolder":
        """Create the trial's folder, or reopen it if the trial is being resumed."""
        run, manifest = self.trial(name), self.manifest()
        if run.manifest_file.is_file() and run.experiment_file.is_file():
            run.append({"kind": "resumed"})
            return run
        run.path.mkdir(parents=True, exist_ok=True)
        shared = ("env", "tracking_uri", "versions", "git")
        facts = {key: manifest[key] for key in shared} | {"format_version": FORMAT_VERSION}
        run._begin(experiment.model_dump(exclude={"search"}), facts)
        return run

    def _begin(self, settings: dict[str, Any], manifest: dict[str, Any]) -> None:
        self.experiment_file.write_text(yaml_text.dump(settings), encoding="utf-8")
        remember_settings(self.experiment_file)
        self.journal_file.touch()
        manifest = {"kind": "train", "started": time.time()} | manifest
        write_whole(self.manifest_file, json.dumps(manifest, indent=2).encode())

    def manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self.manifest_file.read_bytes())
            version = manifest["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.manifest_file} is damaged or is not a run's.") from None
        migrations.require_known_version(version, FORMAT_VERSION, self.path)
        return manifest

    def experiment(self) -> Experiment:
        """The stored settings, with their paths leading to where the files are now."""
        stored = self._stored_experiment()
        moves = self.moves_since(stored.storage)
        values = moves.settings(stored.model_dump()) if moves.pairs else stored.model_dump()
        if (pickled := self.path / _PICKLED_ENV).is_file():
            values["env"] = str(pickled.resolve())
        if (objects := (self.sweep or self).objects_dir.resolve()).is_dir():
            values = with_objects_in(objects, values)
        return Experiment.model_validate(values)

    def store_experiment(self, experiment: Experiment) -> None:
        """Bringing the paths of someone else's run up to date does not make it the user's own."""
        is_own = not trust.unknown_among([digest_of_settings(self.experiment_file)])
        write_whole(self.experiment_file, to_yaml(experiment).encode())
        if is_own:
            remember_settings(self.experiment_file)
        self.record(format_version=FORMAT_VERSION)

    def _stored_experiment(self) -> Experiment:
        try:
            return from_yaml(self.experiment_file.read_bytes(), str(self.experiment_file))
        except OSError as error:
            raise InputError(
                f"{self.experiment_file} cannot be read: {error.strerror}. Copy it again from "
                "where the run was made."
            ) from None

    def events(self) -> list[Event]:
        # A trial may have reached an object store without its journal.
        return JournalReader(self.journal_file).read() if self.journal_file.is_file() else []

    def append(self, *events: Event) -> None:
        journal.append(self.journal_file, *events)

    def notify(self, text: str) -> None:
        self.append(journal.notice(text))

    def mlflow_ids(self) -> dict[str, str] | None:
        """`experiment_id` and `run_id`, once MLflow has a run for this one."""
        return self.manifest().get("mlflow")

    def record(self, **facts: Any) -> None:
        """Add to the manifest."""
        write_whole(self.manifest_file, json.dumps(self.manifest() | facts, indent=2).encode())

    def end(self) -> Event | None:
        return journal.end_among(self.events())

    def score(self) -> Score | None:
        """The reported score of a run that has one, with its episodes."""
        fields = (self.end() or {}).get("result", {}).get("score", {})
        if "episodes" not in fields:
            return None
        stored = json.loads(self.episodes_file.read_bytes()) if self.episodes_file.is_file() else {}
        for name, each in fields.get("scenarios", {}).items():
            each["details"] = stored.get("scenarios", {}).get(name)
        return read_score(fields | {"details": stored.get("score")})

    def store_episodes(self, score: Score) -> None:
        scenarios = {name: details_of(each) for name, each in score.scenarios.items()}
        stored = {"format_version": 1, "score": details_of(score), "scenarios": scenarios}
        write_whole(self.episodes_file, json.dumps(stored).encode())

    def tags(self) -> dict[str, str]:
        return tags_from_json(self.tags_file.read_bytes() if self.tags_file.is_file() else None)

    def trial_records(self) -> list[TrialRecord]:
        """The latest of each of a sweep's trials."""
        latest = {event["name"]: event for event in self.events() if event["kind"] == "trial"}
        return list(map(TrialRecord.from_event, latest.values()))

    def searched_keys(self) -> list[str]:
        return list((self.experiment().search or {}).get("space", ()))


def _is_left_behind(before: Path, now: Path, env_names: list[Path], storage: Path) -> bool:
    """Whether the storage went to `now` without the env's file, or without anything at all."""
    if before == now or not before.is_dir():
        return False
    if any((before / name).exists() and not (now / name).exists() for name in env_names):
        return True
    others = [now / path.name for path in before.iterdir()]
    others = [path for path in others if not storage.is_relative_to(path)]
    return bool(others) and not any(path.exists() for path in others)


def tags_as_json(tags: dict[str, str]) -> bytes:
    """They are not in the manifest, which a run rewrites while it is going."""
    return json.dumps({"format_version": 1, "tags": redact(tags)}, indent=2).encode()


def tags_from_json(content: bytes | None) -> dict[str, str]:
    return {} if content is None else dict(json.loads(content)["tags"])


def resume_command(location: Path | str) -> str:
    command = "submit resume" if is_job() else "resume"
    return f"rollyard {command} {shlex.quote(str(location))}"


def safe_name(experiment: Experiment) -> str:
    """The experiment's name in a form that a folder or an address can hold."""
    return re.sub(r"[^\w.-]+", "-", str(experiment.name))[:60].strip(".-") or "run"


def shareable(experiment: Experiment, with_search: bool = False) -> dict[str, Any]:
    """The settings with their secrets hidden."""
    return dict(redact(experiment.model_dump(exclude=None if with_search else {"search"})))


def runs_under(folder: Path) -> list[RunFolder]:
    """The runs in a storage folder, or in one experiment's, newest last."""
    manifests = [*folder.glob("*/run.json"), *folder.glob("*/*/run.json")]
    return [RunFolder(file.parent) for file in sorted(manifests, key=lambda file: file.parent.name)]


def write_shareable(experiment: Experiment, policy_dir: Path) -> None:
    """With its settings, a policy can be evaluated wherever it is copied or uploaded."""
    (policy_dir / EXPERIMENT_FILE).write_text(yaml_text.dump(shareable(experiment)), "utf-8")
    remember_settings(policy_dir / EXPERIMENT_FILE)


def remember_settings(file: Path) -> None:
    """For a file that this user's run has just written: the code that it names may run."""
    trust.remember([digest_of_settings(file)])
