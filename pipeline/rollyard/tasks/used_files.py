"""Which of the user's files an experiment uses, found while its code is tried."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from rollyard.config.places import anchored_path, local_path, local_storage, start_folder
from rollyard.config.schema import Experiment
from rollyard.environment.loading import kept_code
from rollyard.environment.loading.own_code import is_own_file, own_files
from rollyard.storage.provenance import Provenance, digest_of
from rollyard.storage.run_folder import RunFolder

_CODE_SUFFIXES = (".py", ".pyc", ".nbi", ".nbc")
_HOLDING_PATHS = {"env_config", "wrappers", "schedule", "search", "curriculum"}


class UsedFiles:
    """Without `watch` it knows only the files that the settings name."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._project = experiment, start_folder().resolve()
        self._is_watching = False
        self._read: set[Path] = set()
        self._written: set[Path] = set()
        self._of_env: set[Path] = set()
        self._modules_before = set(sys.modules)
        self._packages: dict[str, str] = {}

    def watch(self) -> None:
        """Note each file that this process opens. It must hold no other code of the user's."""
        self._is_watching = True
        sys.addaudithook(self._note_opening)

    def end_of_env(self) -> None:
        """What is first used after this is the network's, the baseline's or the dataset's."""
        experiment = self._experiment
        self._of_env = {*self._code(), *self._read} - self._named_in(experiment.env_config)
        self._of_env |= self._named_in([experiment.scored_env_config, experiment.wrappers])
        if self._is_watching:
            self._packages = _versions_of(set(sys.modules) - self._modules_before)

    def result(self) -> tuple[Provenance, dict[str, bytes]]:
        """The provenance, and the text of each file of code."""
        experiment, code = self._experiment, self._code()
        settings: list[Any] = [
            experiment.model_dump(include=_HOLDING_PATHS),
            experiment.evaluation.env_config,
            experiment.evaluation.all_scenarios,
            experiment.randomize,
        ]
        settings.append(experiment.policy.custom_config)
        folders = {self._project, *(file.parent for file in code)}
        folders |= {each for each in self._named_in(settings, os.path.isdir) if each != each.parent}
        data = {file for file in list(self._read) if self._is_data(file, folders)}
        data |= self._named_in(settings)
        for run in experiment.other_runs:
            data |= {file.resolve() for file in _weights_under(local_path(run))}
        data |= {file.resolve() for file in experiment.task().data_files()}
        digests = {
            self._name(file): digest_of(file) for file in sorted(data - self._written - code)
        }
        sources = {self._name(file): kept_code.source_of(file) for file in sorted(code)}
        provenance = Provenance(
            code={name: hashlib.sha256(text).hexdigest() for name, text in sources.items()},
            data={name: digest for name, digest in digests.items() if digest},
            env_files=sorted({*digests, *sources} & set(map(self._name, self._of_env))),
            versions=self._packages,
        )
        self._is_watching = False  # an audit hook cannot be removed
        return provenance, sources

    def _note_opening(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and self._is_watching
            and isinstance(arguments[0], str | bytes | os.PathLike)
        ):
            is_writing = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            file = Path(os.path.realpath(os.fsdecode(arguments[0])))
            (self._written if is_writing else self._read).add(file)

    def _code(self) -> set[Path]:
        return own_files() - self._written if self._is_watching else set()

    def _is_data(self, file: Path, folders: set[Path]) -> bool:
        """Whether a file that was read is the project's data, and not some tool's."""
        storage = local_storage(self._experiment.storage)
        is_result = file.is_relative_to(storage) and storage not in folders
        if file.suffix in _CODE_SUFFIXES or is_result or not is_own_file(file):
            return False
        inside = (file.relative_to(each).parts for each in folders if file.is_relative_to(each))
        return file.is_file() and any(not any(map(_belongs_to_a_tool, parts)) for parts in inside)

    def _named_in(self, settings: Any, fits: Callable[[Path], bool] = os.path.isfile) -> set[Path]:
        files = (self._project / os.path.expanduser(text) for text in _texts_in(settings))  # noqa: PTH111
        return {file.resolve() for file in files if fits(file)}

    def _name(self, file: Path) -> str:
        return anchored_path(file, self._project)


def _weights_under(run: Path) -> Iterator[Path]:
    policy_dir = RunFolder(run).policy_dir
    return (policy_dir if policy_dir.is_dir() else run).rglob("*.safetensors")


def _belongs_to_a_tool(name: str) -> bool:
    return name.startswith(".") or name.endswith((".dist-info", ".egg-info", "__pycache__"))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _versions_of(modules: set[str]) -> dict[str, str]:
    """The versions of the installed packages that have the name of one of these modules."""
    names = sorted({name for name in modules if "." not in name} - sys.stdlib_module_names)
    return {
        name: package.version
        for name in names
        if name.isidentifier() and name != "rollyard"
        for package in distributions(name=name)
    }
