"""Importing the user's modules as they were when the command began, whatever is saved since."""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

# Names a JSON file that gives, for each of the user's files, the run's copy of it.
INDEX_VARIABLE = "ROLLYARD_KEPT_CODE"

_copies: dict[str, str] = {}


def install() -> None:
    """Call this in each process of a run. A node that cannot see the run was sent a copy."""
    index = Path(os.environ.get(INDEX_VARIABLE, ""))
    if os.path.isfile(index):  # noqa: PTH113
        _copies.update(json.loads(index.read_bytes()))
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _KeptCodeFinder())


def exists(file: Path) -> bool:
    return file.is_file() or os.path.realpath(file) in _copies


def spec_for(name: str, file: str | Path) -> ModuleSpec:
    kind = _Loader if os.path.realpath(file) in _copies else SourceFileLoader
    spec = importlib.util.spec_from_file_location(name, file, loader=kind(name, str(file)))
    assert spec is not None
    return spec


def source_of(file: str | Path) -> bytes:
    return Path(_copies.get(os.path.realpath(file), file)).read_bytes()


class _Loader(SourceFileLoader):
    """The module keeps its own `__file__`, so that it finds the data beside it."""

    def get_code(self, fullname: str) -> CodeType:
        source, own = source_of(self.path), Path(self.path)
        # Tracebacks and numba's cache go by this name, so it must be a file with this very text.
        is_unchanged = own.is_file() and own.read_bytes() == source
        name = self.path if is_unchanged else _copies[os.path.realpath(own)]
        return compile(source, name, "exec", dont_inherit=True)


class _KeptCodeFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and spec.origin is not None:
            is_kept = os.path.realpath(spec.origin) in _copies
            return spec_for(name, spec.origin) if is_kept else spec
        stem = name.rpartition(".")[2]
        for folder in path or sys.path:  # it may have been deleted since
            for file in (Path(folder, stem, "__init__.py"), Path(folder, f"{stem}.py")):
                if str(file) in _copies:
                    return spec_for(name, file)
        return spec
