"""Finding the class or factory that a reference such as `file.py:Name` stands for, and back."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import cast

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollyard.config.places import split_file_reference, start_folder
from rollyard.core.errors import InputError, did_you_mean, is_users_failure, user_traceback
from rollyard.environment.loading import kept_code
from rollyard.environment.loading.constructors import Factory
from rollyard.environment.loading.registry import is_known_everywhere, registered
from rollyard.storage import migrations

_HOOKS = "on_report", "on_evaluation"


def find_factory(reference: str) -> Factory | EnvSpec | None:
    """What makes the env behind `reference`; None where it is an id in Gymnasium's registry."""
    file, _ = split_file_reference(reference) or (None, "")
    if file is not None and file.suffix == ".pkl" and file.is_file():
        return _unpickled(file.read_bytes())
    if file is None and ":" not in reference:
        return None
    module, name = find_module(reference, "env")
    is_id = "-" in name or "/" in name or name in gymnasium.registry
    return None if is_id and not hasattr(module, name) else _member(module, name, reference, "env")


def find_callable(reference: str, key: str) -> Factory:
    """The class or function behind `file.py:Name` or `module:Name`, the value of setting `key`."""
    file, _ = split_file_reference(reference) or (None, "")
    if file is not None and file.suffix == ".pkl" and file.is_file():
        return cast(Factory, _unpickled(file.read_bytes()))
    return _member(*find_module(reference, key), reference, key)


def make_callback(reference: str) -> object:
    expected = "A callback is a class that takes no arguments, with on_report or on_evaluation."
    make = find_callable(reference, "callbacks")
    try:
        callback = make()
    except Exception as error:
        raise InputError(
            f"callbacks: cannot make {reference}:\n{user_traceback(error)}\n{expected}"
        ) from error
    hooks = [
        name
        for name in dir(callback)
        if name.startswith("on_") and callable(getattr(callback, name))
    ]
    if unknown := [name for name in hooks if name not in _HOOKS]:
        raise InputError(f"callbacks: nothing would call {unknown[0]} of {reference}. {expected}")
    if not hooks:
        raise InputError(f"callbacks: {reference} has no hook. {expected}")
    return callback


def find_module(reference: str, key: str) -> tuple[ModuleType, str]:
    """The module that `reference` names, and the name after its colon."""
    file, name = split_file_reference(reference) or (None, "")
    if file is not None and not kept_code.exists(file):
        raise InputError(
            f"{key}: there is no file {file}. In an experiment file the path starts from that "
            "file's folder; elsewhere from the current folder."
        )
    if file is None and ":" not in reference:
        raise InputError(f"{key}: write {reference} as file.py:Name or module:Name.")
    try:
        if file is not None:
            module = _import_file(file.resolve())
        else:
            module_name, _, name = reference.partition(":")
            _search_in(start_folder())
            module = importlib.import_module(module_name)
    except (InputError, gymnasium.error.Error):
        raise
    except BaseException as error:
        if not is_users_failure(error):
            raise
        raise InputError(f"{key}: cannot import {reference}:\n{user_traceback(error)}") from error
    return module, name


def reference_to(function: Factory) -> str | None:
    """The reference by which another process can import `function`, if there is one."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name, file = getattr(function, "__qualname__", ""), getattr(module, "__file__", None)
    if module is None or module.__name__ == "__main__":
        return None
    if getattr(module, name, None) is not function:
        return None
    return f"{module.__name__ if module.__package__ or not file else file}:{name}"


def importable_name(function: Factory, key: str) -> str:
    if (reference := reference_to(function)) is None:
        raise InputError(
            f"{key}: other processes cannot import {getattr(function, '__name__', function)}. "
            "Define it at the top level of a file of its own, and name it as file.py:Name."
        )
    return reference


def portable(env: str | Factory) -> str | Factory | EnvSpec:
    """`env` in a form that another process can use: a reference, or else something to pickle."""
    if not isinstance(env, str):
        return reference_to(env) or env
    spec = registered(env)
    return env if spec is None or is_known_everywhere(spec) else spec


@functools.cache  # each load would make new functions, for numba to compile again
def _unpickled(pickled: bytes) -> Factory | EnvSpec:
    factory: Factory | EnvSpec = migrations.unpickle(pickled)
    return factory


def _import_file(file: Path) -> ModuleType:
    """Import a file under the name that the user's own `import` would give it, if it has one.

    Its relative imports then work, and numba's cache, which records that name, serves both.
    """
    here = start_folder()
    # A script's plain imports mean its siblings first; those of a package's module do not.
    in_package = kept_code.exists(file.parent / "__init__.py")
    for folder in (here, file.parent) if in_package else (file.parent, here):
        _search_in(folder)
    package_root = next(up for up in file.parents if not kept_code.exists(up / "__init__.py"))
    for root in (here, package_root):
        parts = file.with_suffix("").relative_to(root).parts if file.is_relative_to(root) else ()
        if parts and all(map(str.isidentifier, parts)):
            _search_in(root)
            if _leads_to(".".join(parts), file):
                return importlib.import_module(".".join(parts))
    # The file is named like another module, or lies in a package that does not import.
    name = f"env_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = kept_code.spec_for(name, file)
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_in(folder: Path) -> None:
    """Add it to the end of the path, so that a user's file never hides an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _leads_to(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except Exception:  # finding a module runs its packages' code
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file


def _member(module: ModuleType, name: str, reference: str, key: str) -> Factory:
    member = getattr(module, name, None)
    if callable(member):
        factory: Factory = member
        return factory
    defined = [
        other
        for other, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    fix = did_you_mean(name, defined) or f" It defines: {', '.join(defined) or 'none'}."
    raise InputError(f"{key}: {reference} does not end in :Name of a class or function there.{fix}")
