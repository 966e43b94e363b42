"""Refusing stored code that no run of this user's has stored, before any of it runs.

A command checks here, in its own process. What it starts on other nodes then loads without asking.
"""

import contextlib
import os
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from rollyard.config.loading import Resolved
from rollyard.config.named_code import digest_of_settings, pickles_in, references_in
from rollyard.config.places import is_address, local_path, split_file_reference, starting_from
from rollyard.config.schema import Experiment
from rollyard.core import trust
from rollyard.core.errors import InputError
from rollyard.core.pickles import is_plain_data
from rollyard.core.scratch import Scratch
from rollyard.policy.loading import DESCRIPTION_FILE
from rollyard.policy.stored_code import MODEL_CODE, StoredCode, code_of_policy, remember_code_of
from rollyard.storage.checkpoints import is_whole
from rollyard.storage.finding import policy_folder_in
from rollyard.storage.provenance import changed_on_disk, provenance_of
from rollyard.storage.run_folder import EXPERIMENT_FILE, MANIFEST_FILE, RunFolder
from rollyard.storage.written_here import original_of, was_written_here

# Only RLlib's `from_checkpoint` reads it.
_NEVER_RESUMED_FROM = "class_and_ctor_args.pkl"


def is_trusting(resolved: Resolved) -> bool:
    """The `trust_remote_code` of a run's or a policy's own file does not count."""
    first, *overrides = resolved.layers
    marks = MANIFEST_FILE, DESCRIPTION_FILE
    is_stored = os.path.isfile(first.source) and any(  # noqa: PTH113
        Path(first.source).with_name(mark).exists() for mark in marks
    )
    is_told = not is_stored or any("trust_remote_code" in layer.values for layer in overrides)
    return resolved.experiment.trust_remote_code and is_told


def require_own_policy(folder: Path, is_fetched: bool = False, with_model: bool = False) -> None:
    """Transformers refuses a model's code itself, unless stored settings tell it otherwise."""
    # MLflow has put the model's code on the import path, so whoever called it has trusted that.
    if not any(Path(entry).is_relative_to(folder / "code") for entry in sys.path):
        code = [each for each in code_of_policy(folder) if with_model or each.what != MODEL_CODE]
        _require(code, folder, is_fetched)


def require_own_inputs(experiment: Experiment) -> None:
    """For the other runs that an experiment plays against or builds on, and their pickles."""
    for folder in _other_policies(experiment):
        require_own_policy(folder)
    for file in pickles_in(experiment):
        if _run_around(file.parent) is not None:
            _require([_as_code(file)], file.parent)


def remember_inputs(experiment: Experiment) -> None:
    """What the user has trusted to train a run is needed again to score and to resume it."""
    for folder in _other_policies(experiment):
        remember_code_of(folder)


def _other_policies(experiment: Experiment) -> Iterator[Path]:
    for name in experiment.other_policies:
        with contextlib.suppress(InputError):  # the task says which setting is wrong
            yield policy_folder_in(local_path(name))


def require_own_settings(
    file: Path,
    experiment: Experiment,
    is_in_project: bool,
    is_fetched: bool,
    instead: str = " Or name the env yourself, with --env.",
) -> bool:
    """`experiment` is what is used of the stored `file`. Returns whether the file is the user's.

    Another's may still name the env of the project that the user stands in, as its Makefile could.
    """
    _require(list(map(_as_code, pickles_in(experiment))), file.parent, is_fetched)
    if not _unknown([_settings_in(file)], file.parent, is_fetched):
        return True
    run = None if is_fetched or not is_in_project else _run_around(file.parent)
    named = [name for name in references_in(experiment) if not (run and _is_beside(run, name))]
    named += [f"the variable {name}" for name in experiment.runtime_env.env_vars]
    if experiment.trust_remote_code and experiment.model is not None:
        named.append("whatever code its models come with")
    if named:
        what = f"{named[0]}, which its {file.name} names"
        raise _refusal(what, file.parent, is_fetched, instead)
    return False


def require_own_run(run: RunFolder, is_trusted: bool) -> None:
    """Before it trains on. What the user trusts then becomes a run of their own.

    A run that holds only data resumes anywhere, as it must when its machine has been lost.
    """
    is_in_project = run.project == Path.cwd()
    with starting_from(run.project):
        experiment = run.experiment()
        if is_trusted:
            code = [*_code_of_run(run), *map(_as_code, pickles_in(experiment))]
            trust.remember(each.digest for each in code)
            remember_inputs(experiment)
            return
        for each in _with_trials(run):
            if each.experiment_file.is_file():
                settings = each.experiment()
                require_own_settings(each.experiment_file, settings, is_in_project, False, "")
            _require(_code_of_policies(each), run.path)
            for unknown in _unknown(list(map(_as_code, each.checkpoints.files)), run.path):
                _require(_code_in_checkpoint(unknown), run.path)
        kept = provenance_of(run)
        if kept is not None and changed_on_disk(kept.digests):  # only then are its copies run
            _require(list(map(_as_code, _copies_in(run))), run.path)
        require_own_inputs(experiment)


def recognize(run: RunFolder) -> None:
    """Call this before its files are rewritten, which erases the evidence of where it was made."""
    if run.experiment_file.is_file():
        _unknown([_settings_in(run.experiment_file)], run.path)


def _require(code: list[StoredCode], folder: Path, is_fetched: bool = False) -> None:
    if unknown := _unknown(code, folder, is_fetched):
        raise _refusal(unknown[0].what, folder, is_fetched)


def _refusal(what: str, folder: Path, is_fetched: bool, instead: str = "") -> InputError:
    return InputError(
        f"Using {'this' if is_fetched else folder} would run {what}, and no run of yours on this "
        "machine is known to have stored that. If you trust where it came from, add "
        f"--trust-remote-code, or in Python trust_remote_code=True.{instead}"
    )


def _unknown(code: list[StoredCode], folder: Path, is_fetched: bool = False) -> list[StoredCode]:
    unknown = trust.unknown_among(each.digest for each in code)
    if unknown and not is_fetched and (run := _run_around(folder)) is not None:
        with contextlib.suppress(InputError):
            _remember_if_written_here(run)
            if (original := original_of(run)) is not None:
                _remember_if_written_here(original)
        unknown = trust.unknown_among(unknown)
    return [each for each in code if each.digest in unknown]


def _remember_if_written_here(run: RunFolder) -> None:
    if was_written_here(run, [run.journal_file]):
        code = _code_of_run(run)
        trust.remember([each.digest for each in code if was_written_here(run, each.files)])


def _code_of_run(run: RunFolder) -> Iterator[StoredCode]:
    for each in _with_trials(run):
        settings = each.experiment_file, each.best_file, each.policy_dir / EXPERIMENT_FILE
        for file in filter(Path.is_file, settings):
            with contextlib.suppress(InputError):  # what cannot be read cannot be used
                yield _settings_in(file)
        yield from _code_of_policies(each)
        yield from map(_as_code, each.checkpoints.files)
    files = [*run.path.glob("*.pkl"), *run.objects_dir.glob("*.pkl")]
    yield from map(_as_code, [*filter(Path.is_file, files), *_copies_in(run)])


def _code_of_policies(run: RunFolder) -> list[StoredCode]:
    return code_of_policy(run.policy_dir) + code_of_policy(run.initial_policy_dir)


def _with_trials(run: RunFolder) -> list[RunFolder]:
    return [run, *map(RunFolder, run.path.glob("trials/*"))]


def _copies_in(run: RunFolder) -> list[Path]:
    copies = [] if (kept := provenance_of(run)) is None else kept.copies.values()
    return list(filter(Path.is_file, (run.path / copy for copy in copies)))


def _code_in_checkpoint(checkpoint: StoredCode) -> list[StoredCode]:
    """The checkpoint itself if a pickle in it could run code, and otherwise its policies' code."""
    if not is_whole(file := checkpoint.files[0]):  # it is set aside unread
        return []
    with zipfile.ZipFile(file) as archive, Scratch() as folder:
        for member in archive.infolist():
            name = member.filename
            if name.rpartition("/")[2] == _NEVER_RESUMED_FROM:
                continue
            if ".msgpack" in name or (".pkl" in name and not is_plain_data(archive.read(member))):
                return [checkpoint]
            if not name.endswith((".pkl", ".npy", ".npz", ".safetensors")):
                archive.extract(member, folder)
        policies = (each.parent for each in folder.rglob(DESCRIPTION_FILE))
        return [code for each in policies for code in code_of_policy(each)]


def _as_code(file: Path) -> StoredCode:
    what = f"the pickles in {file.name}" if file.suffix == ".zip" else file.name
    return StoredCode(what, [file], trust.digest_of_file(file))


def _settings_in(file: Path) -> StoredCode:
    return StoredCode(f"what {file.name} names", [file], digest_of_settings(file))


def _run_around(folder: Path) -> RunFolder | None:
    """The run or the whole sweep whose folder this is, or lies directly in."""
    for run in map(RunFolder, (folder.resolve(), folder.resolve().parent)):
        if run.manifest_file.is_file():
            return run.sweep or run
    return None


def _is_beside(run: RunFolder, reference: str) -> bool:
    """Whether it names a file of the current folder, outside any folder there that has the run."""
    here = Path.cwd()
    if is_address(reference) or here.is_relative_to(run.storage):
        return False
    module = reference.partition(":")[0].partition(".")[0]
    if parts := split_file_reference(reference):
        file = parts[0]
    elif module in sys.stdlib_module_names:
        return False
    elif not (file := here / f"{module}.py").is_file():
        file = here / module / "__init__.py"
    file, top = file.resolve(), run.storage
    if top.is_relative_to(here):
        top = here / top.relative_to(here).parts[0]
    return file.is_file() and file.is_relative_to(here) and not file.is_relative_to(top)
