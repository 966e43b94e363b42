"""The user's own modules: which they are, and what their objects hold at the moment."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_PACKAGE = Path(__file__).resolve().parents[2]
_INSTALLED: tuple[Path | str, ...] = (
    _PACKAGE,
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    np.generic,
    Path,
    range,
    date,
    timedelta,
    Decimal,
    Enum,
)


def is_own_file(file: Path) -> bool:
    """Whether it is neither Python's, nor Rollyard's, nor part of an installed package."""
    if {"site-packages", "dist-packages"} & set(file.parts):
        return False
    return not any(map(file.is_relative_to, _INSTALLED))


def is_own(module: object) -> bool:
    """Whether it is Python source that is not installed, and so missing on another machine."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and file.endswith(".py") and _leads_to_own_file(file)


@functools.cache  # it is asked of every loaded module, more than once
def _leads_to_own_file(path: str) -> bool:
    return is_own_file(Path(path).resolve())


def own_files() -> set[Path]:
    """The files of the user's modules that are loaded, and of those that they may import later."""
    files: set[Path] = set()
    waiting = [
        (Path(str(module.__file__)).resolve(), module.__package__)
        for module in list(sys.modules.values())
        if is_own(module)
    ]
    while waiting:
        file, package = waiting.pop()
        if file not in files and file.is_file() and is_own_file(file):
            files.add(file)
            for name in names_imported(file.read_bytes(), package):
                waiting += _files_of(name)
    return files


def names_imported(source: bytes, package: str | None) -> Iterator[str]:
    """The modules that it imports. `from a import b` gives `a` and `a.b`, which may be a module."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing it will say so
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import from outside a package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _files_of(name: str) -> list[tuple[Path, str]]:
    """Where the module and its packages would be found, each with its package. Nothing is run."""
    parts = name.split(".")
    if name in sys.modules:
        return []
    candidates = []
    for folder in sys.path:
        for depth in range(1, len(parts) + 1):
            stem = Path(folder, *parts[:depth]).resolve()
            candidates.append((stem / "__init__.py", ".".join(parts[:depth])))
            candidates.append((stem.parent / f"{stem.name}.py", ".".join(parts[: depth - 1])))
    return candidates


def fingerprint(thing: Any) -> dict[str, str]:
    """A digest of each plain value and each function of the user's that `thing` can reach.

    It is by their names, and is the same in any process where they are the same.
    """
    digests: dict[str, str] = {}
    home = getattr(thing, "__module__", None)
    seen, waiting = set(), [("", thing)]
    for name, value in waiting:
        if (digest := _digest(value)) is not None:
            digests[name] = digest
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, FunctionType):
                digests[name] = _code_digest(value.__code__)
            waiting += _parts_of(name, value, home)
    return digests


def _parts_of(name: str, value: Any, home: str | None) -> list[tuple[str, Any]]:
    def is_users(defined: Any) -> bool:
        module = getattr(defined, "__module__", None)
        return module in (home, "__main__") or is_own(sys.modules.get(module or ""))

    def members(prefix: str, holder: Any) -> list[tuple[str, Any]]:
        return [
            (f"{prefix}.{key}", item)
            for key, item in getattr(holder, "__dict__", {}).items()
            if not key.startswith(("__", "_abc_")) or isinstance(item, FunctionType)
        ]

    if isinstance(value, type):
        bases = filter(is_users, value.__mro__)
        return [member for base in bases for member in members(base.__name__, base)]
    if isinstance(value, FunctionType):
        if not is_users(value):
            return []
        used = sorted(_names_used(value.__code__) & value.__globals__.keys())
        parts = [(f"{_short(value.__module__)}.{key}", value.__globals__[key]) for key in used]
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                parts.append((f"{name}'s {key}", cell.cell_contents))
        parts.append((f"{name}'s defaults", (value.__defaults__, value.__kwdefaults__)))
        return parts
    if isinstance(value, ModuleType):
        return members(_short(value.__name__), value) if is_own(value) else []
    if isinstance(value, property):
        return [(name, value.fget), (f"{name}'s setter", value.fset)]
    if isinstance(value, staticmethod | classmethod | MethodType):
        return [(name, value.__func__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), (f"{name}'s arguments", (value.args, value.keywords))]
    if isinstance(value, dict):
        return [(f"{name}[{key!r}]", item) for key, item in value.items() if _digest(key)]
    if isinstance(value, list | tuple):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, SimpleNamespace | Namespace):
        return members(name, value)
    if is_users(type(value)):
        return [(name, type(value)), *members(name, value)]
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")  # as by numba, or by a cache
    return [] if wrapped is None else [(name, wrapped)]


def _short(module: str) -> str:
    """One file may be imported under a longer name in another process."""
    return module.rpartition(".")[2]


def _digest(value: Any) -> str | None:
    """A digest of plain data, or None for anything else."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content = repr((value.shape, value.dtype)).encode() + value.tobytes()
    elif type(value).__name__ in ("DataFrame", "Series") and hasattr(value, "to_numpy"):
        content = repr(value.to_numpy().tolist()).encode()
    elif type(value).__name__ == "Tensor" and hasattr(value, "tolist"):
        content = repr(value.tolist()).encode()
    elif type(value).__module__.startswith("gymnasium.spaces") or isinstance(value, _PLAIN):
        content = repr(value).encode()
    elif isinstance(value, list | tuple | set | frozenset) and all(
        isinstance(item, _PLAIN) for item in value
    ):
        is_ordered = isinstance(value, list | tuple)
        content = repr(list(value) if is_ordered else sorted(map(repr, value))).encode()
    else:
        return None
    return hashlib.sha256(content).hexdigest()


def _code_digest(code: CodeType) -> str:
    """A digest that leaves out the file and lines, which an edit elsewhere would change."""
    constants = [
        _code_digest(each) if isinstance(each, CodeType) else _digest(each)
        for each in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _names_used(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_used, inner))
