"""`rollyard init`, `tag` and `delete`."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rollyard.config.places import is_address, newest_if_an_experiment
from rollyard.config.secrets import scrub
from rollyard.config.tags import Tags
from rollyard.core.errors import InputError
from rollyard.core.variables import MLFLOW_NO_TELEMETRY, variables_set
from rollyard.storage.bucket import Bucket
from rollyard.storage.dependents import dependents_in_bucket, dependents_on_disk
from rollyard.storage.files import write_whole
from rollyard.storage.finding import fetched, newest_at
from rollyard.storage.mirror import require_idle
from rollyard.storage.ownership import is_in_use, owned, still_running
from rollyard.storage.run_folder import (
    TAGS_FILE,
    RunFolder,
    runs_under,
    tags_as_json,
    tags_from_json,
)
from rollyard.tracking import writer

_STARTER = Path(__file__).with_name("starter")
_STARTER_FILES = "thermostat.py", "experiment.yaml"
_MLFLOW_VARIABLES = MLFLOW_NO_TELEMETRY | writer.VARIABLES


def init(folder: Path) -> list[Path]:
    files = [folder / name for name in _STARTER_FILES]
    if taken := [file for file in files if file.exists()]:
        raise InputError(f"{taken[0]} exists, and is left as it is. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(_STARTER / file.name, file)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another.") from None
    return files


def tag(location: str, pairs: Sequence[str]) -> dict[str, str]:
    """Returns all the run's tags. `KEY=` takes one off. A value is text just as it was typed."""
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"{wrong[0]!r:.80} is not KEY=VALUE. To take a tag off, write KEY=.")
    changes = dict(pair.split("=", 1) for pair in pairs)
    with _run_at(_newest(location)) as (run, copies, bucket):
        tags = {name: value for name, value in (run.tags() | changes).items() if value}
        try:
            content = tags_as_json(TypeAdapter(Tags).validate_python(tags))
        except ValidationError as error:
            detail = error.errors()[0]
            where = ".".join(["tags", *map(str, detail["loc"][:1])])
            raise InputError(
                f"{where:.120}: {detail['msg'].removeprefix('Value error, ')}."
            ) from None
        tags = tags_from_json(content)  # with any secret hidden
        with variables_set(_MLFLOW_VARIABLES):
            from rollyard.tracking.mlflow_edits import edited

            with edited(copies[0] if copies else run) as view:
                if view is not None:
                    view.set_tags(tags, removed=run.tags().keys() - tags.keys())
        if bucket is not None:
            with bucket.explained("write to"):
                bucket.write(TAGS_FILE, content)
        for copy in copies:
            write_whole(copy.tags_file, content)
    return tags


def delete(location: str, confirm: Callable[[str], bool]) -> None:
    """`confirm` is asked before a registered model goes. MLflow's part goes first."""
    if (newest := _newest(location)) != location:
        raise InputError(
            f"{scrub(location)} is not the folder of one run, and deleting cannot be undone. "
            f"Name the run, such as the newest there: {scrub(newest)}"
        )
    with _run_at(location) as (run, copies, bucket), contextlib.ExitStack() as stack:
        if bucket is None and (address := run.manifest().get("address")):
            raise InputError(f"{location} is a working copy. Give the run's address, {address}.")
        if bucket is not None:
            require_idle(bucket)
        for copy in copies:
            if is_in_use(copy.path):
                raise still_running(location)
            stack.enter_context(owned(copy.path))
        _require_unneeded(location, copies)
        with variables_set(_MLFLOW_VARIABLES):
            from rollyard.tracking.mlflow_edits import edited

            with edited(copies[0] if copies else run) as view:
                if view is not None:
                    models = view.registered_models()
                    if models and not confirm(f"Its policy is registered as {', '.join(models)}."):
                        raise InputError("Nothing is deleted. To delete the model too, add --yes.")
                    view.delete()
        if bucket is not None:
            with bucket.explained("delete from"):
                bucket.delete_all()
        for copy in copies:
            # If this is cut short, what is left must not pass for a run.
            copy.manifest_file.unlink()
            shutil.rmtree(copy.path)


def _require_unneeded(location: str, copies: list[RunFolder]) -> None:
    dependents = dependents_in_bucket(location) if is_address(location) else {}
    for copy in copies:
        dependents |= dependents_on_disk(copy)
    if dependents:
        lines = (f"  {run} ({', '.join(dict.fromkeys(keys))})" for run, keys in dependents.items())
        first = "Nothing is deleted, since these runs need it. Delete them first:"
        raise InputError("\n".join([first, *lines]))


def _newest(location: str) -> str:
    if is_address(location):
        return newest_at(location)
    folder = Path(location).expanduser()
    return location if (run := newest_if_an_experiment(folder)) == folder else str(run)


@contextlib.contextmanager
def _run_at(location: str) -> Iterator[tuple[RunFolder, list[RunFolder], Bucket | None]]:
    """The run or the sweep at just that place, its copies on this machine, and any bucket."""
    if is_address(location):
        copy = RunFolder.at(location)
        with fetched(location) as folder:
            run = _require_run(RunFolder(folder), location)
            if "address" not in run.manifest():
                raise InputError("That is one trial, or was copied there. Give its run's address.")
            is_same = copy.manifest_file.is_file() and copy.manifest()["id"] == run.manifest()["id"]
            yield run, [copy] if is_same else [], Bucket(location)
        return
    run = _require_run(RunFolder(Path(location).expanduser().resolve()), location)
    if run.sweep is not None:
        raise InputError(f"{location} is one trial. Give its sweep, {run.sweep.path}.")
    yield run, [run], None


def _require_run(run: RunFolder, location: str) -> RunFolder:
    has_files = all(map(Path.is_file, (run.manifest_file, run.experiment_file, run.journal_file)))
    holds_others = any(other.sweep is None for other in runs_under(run.path))
    if not has_files or holds_others:
        raise InputError(f"{location} is not the folder of one run. `rollyard runs` lists those.")
    run.manifest()
    return run
