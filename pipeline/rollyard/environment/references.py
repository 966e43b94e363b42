"""Finding the class or factory that a reference such as `file.py:Name` stands for, and back."""

import difflib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium

from rollyard.errors import InputError
from rollyard.experiment.loading import split_file_reference

Factory = Callable[..., Any]


def find_factory(reference: str) -> Factory | None:
    """The class or function behind `reference`; None where it is an id for `gymnasium.make`."""
    if parts := split_file_reference(reference):
        file, name = parts
        if not file.is_file():
            raise InputError(
                f"env: there is no file {file}. In an experiment file the path starts from that "
                "file's folder; elsewhere from the current folder."
            )
        if file.suffix == ".pkl":
            return _unpickled(file.read_bytes())
        return _member(_import_file(file.resolve()), name, reference)
    module_name, colon, name = reference.partition(":")
    if not colon:
        return None
    _search_in(Path.cwd())
    module = importlib.import_module(module_name)
    is_id = "-" in name or "/" in name or name in gymnasium.registry
    return None if is_id else _member(module, name, reference)


def portable(env: str | Factory) -> str | Factory:
    """`env` in a form that another process can use: a reference if it has one, else a callable."""
    if isinstance(env, str):
        spec = gymnasium.registry.get(env)
        if spec is None or _ships_with_gymnasium(spec):
            return env
        # Registered in this process only.
        return functools.partial(gymnasium.make, spec, disable_env_checker=True)
    module = sys.modules.get(getattr(env, "__module__", ""))
    name, file = getattr(env, "__qualname__", ""), getattr(module, "__file__", None)
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not env:
        return env
    return f"{module.__name__ if module.__package__ or not file else file}:{name}"


def _ships_with_gymnasium(spec: gymnasium.envs.registration.EnvSpec) -> bool:
    # The registry does not say who registered an id, and anyone may reuse Gymnasium's classes.
    is_listed = f'"{spec.id}"' in inspect.getsource(gymnasium.envs)
    return is_listed and str(spec.entry_point).startswith("gymnasium.")


@functools.cache  # each load would make new functions, for numba to compile again
def _unpickled(pickled: bytes) -> Factory:
    factory: Factory = cloudpickle.loads(pickled)
    return factory


def _import_file(file: Path) -> ModuleType:
    """Under the name that the user's own `import` would give it, where it has one.

    Its relative imports then work, and numba's cache, which records that name, serves both.
    """
    here = Path.cwd()
    for folder in (here, file.parent):
        _search_in(folder)
    package_root = next(up for up in file.parents if not (up / "__init__.py").is_file())
    for root in (here, package_root):
        parts = file.with_suffix("").relative_to(root).parts if file.is_relative_to(root) else ()
        if parts and all(map(str.isidentifier, parts)):
            _search_in(root)
            if _leads_to(".".join(parts), file):
                return importlib.import_module(".".join(parts))
    # The file is named like another module, or lies in a package that does not import.
    name = f"env_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_in(folder: Path) -> None:
    """Last, so that a user's file never hides an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _leads_to(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except Exception:  # finding a module runs its packages' code
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file


def _member(module: ModuleType, name: str, reference: str) -> Factory:
    member = getattr(module, name, None)
    if callable(member):
        factory: Factory = member
        return factory
    defined = [
        key
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    near = difflib.get_close_matches(name, defined, 1)
    mend = f"Did you mean {near[0]}?" if near else f"It defines: {', '.join(defined) or 'none'}."
    raise InputError(f"env: {reference} does not end in :Name of a class or function there. {mend}")
