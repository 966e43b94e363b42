"""The source of a custom network or a rule, gathered so that it can travel with a policy."""

import ast
import importlib
import importlib.util
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from rollyard.config.places import start_folder
from rollyard.core.scratch import Scratch
from rollyard.environment.loading.kept_code import exists, source_of
from rollyard.environment.loading.own_code import is_own
from rollyard.environment.loading.references import find_module


class Sources(NamedTuple):
    reference: str  # module:Name, to be imported from `files` or else from what is installed
    files: dict[str, bytes]  # by path, as in package/module.py


def read_sources(reference: str, key: str = "policy.custom") -> Sources:
    """The named file, and the user's own files that it imports, directly or not."""
    entry, name = find_module(reference, key)
    file = Path(entry.__file__ or "")
    folders = [start_folder(), file.parents[min(entry.__name__.count("."), len(file.parents) - 1)]]
    files: dict[str, bytes] = {}
    waiting = [entry] if reference.rpartition(":")[0].endswith(".py") or is_own(entry) else []
    while waiting:
        module = waiting.pop()
        path = module.__name__.replace(".", "/")
        path += "/__init__.py" if hasattr(module, "__path__") else ".py"
        if path not in files:
            files[path] = source_of(module.__file__ or "")
            waiting += [
                imported
                for imported in _imports_in(files[path], module.__package__)
                if is_own(imported)
                and any(map(Path(str(imported.__file__)).is_relative_to, folders))
            ]
    # A package that is only passed through may import much that the network does not need.
    packages = {f"{up.as_posix()}/__init__.py" for path in files for up in Path(path).parents[:-1]}
    return Sources(f"{entry.__name__}:{name}", dict.fromkeys(sorted(packages), b"") | files)


def are_imported(files: dict[str, bytes]) -> bool:
    """Whether this process has the modules of these files, from the same text."""
    for path, text in files.items():
        file = getattr(sys.modules.get(_module_of(path)), "__file__", None)
        if text and not (file and exists(Path(file)) and source_of(file) == text):
            return False
    return True


def _module_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class SourceImports:
    """Inside a `with` block, the files stand in for any modules of the same names."""

    def __init__(self, files: dict[str, bytes]) -> None:
        scratch = Scratch("rollyard-source")
        self._folder = str(scratch.path)
        weakref.finalize(self, scratch.close)
        for path, text in files.items():
            Path(self._folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(self._folder, path).write_bytes(text)
        self._names = list(map(_module_of, files))
        self._set_aside: dict[str, ModuleType] = {}
        self.has_late_imports = len(files) > 1 and any(map(_imports_in_a_function, files.values()))

    def __enter__(self) -> None:
        self._swap()
        sys.path.insert(0, self._folder)

    def __exit__(self, *exception: object) -> None:
        sys.path.remove(self._folder)
        self._swap()

    def _swap(self) -> None:
        present = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
        sys.modules.update(self._set_aside)
        self._set_aside = present


def _imports_in_a_function(source: bytes) -> bool:
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    nodes = (node for function in functions for node in ast.walk(function))
    return any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)


def _imports_in(source: bytes, package: str | None) -> Iterator[ModuleType]:
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
            if not all(name in sys.modules for name in names):
                names.append(base)
        yield from (sys.modules[name] for name in names if name in sys.modules)
