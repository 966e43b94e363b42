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
            factory: Factory = cloudpickle.loads(file.read_bytes())
            return factory
        return _member(_import_file(file.resolve()), name, reference)
    module_name, colon, name = reference.partition(":")
    if not colon:
        return None
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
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


def _import_file(file: Path) -> ModuleType:
    name = file.stem
    loaded = sys.modules.get(name)
    if loaded is not None and getattr(loaded, "__file__", None) == str(file):
        return loaded
    # A name of its own, since the file may be called random.py, or like another env's file.
    name = f"{name}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}".replace(".", "_")
    if name not in sys.modules:
        for folder in (str(file.parent), str(Path.cwd())):
            if folder not in sys.path:
                sys.path.append(folder)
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
