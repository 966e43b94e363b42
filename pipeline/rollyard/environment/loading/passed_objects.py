"""A class or function that is passed from Python, whose file may no longer say what it is."""

import copy
import functools
import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from rollyard.config.objects import reference_for
from rollyard.core.errors import InputError
from rollyard.environment.loading.constructors import Factory
from rollyard.environment.loading.own_code import fingerprint, is_own
from rollyard.environment.loading.references import (
    find_callable,
    importable_name,
    portable,
    reference_to,
)
from rollyard.environment.loading.separate_process import call_in_new_process


@dataclass(frozen=True)
class Pickled:
    """Bytes that turn into the env's factory in whichever process unpickles them."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self.content,)


def as_passed(env: str | Factory) -> tuple[Any, list[str]]:
    """Like `portable`, but pickled where an import would differ. Also returns notices."""
    resolved = portable(env)
    thing = resolved.entry_point if isinstance(resolved, EnvSpec) else env
    if isinstance(resolved, EnvSpec):
        _pickled(resolved)
    if not callable(thing) or not (changed := _changed_since_import(thing, "env")):
        return resolved, []
    content = _pickled_by_value(
        resolved if isinstance(resolved, EnvSpec) else env, thing, "env", changed
    )
    return Pickled(content), [f"env: {changed}. It is trained as it was passed, and stored so."]


def as_named(function: Any, key: str) -> tuple[str, list[str]]:
    """The reference to a wrapper, a network, a rule, a measure or a callback, with notices."""
    name = getattr(function, "__name__", type(function).__name__)
    if key == "callbacks" and not isinstance(function, type):
        function = functools.partial(copy.copy, function)  # each trial makes its callbacks
    if reference_to(function) is None and key != "policy.custom":
        return reference_for(_pickled(function, key), name), []
    reference = importable_name(function, key)
    if not (changed := _changed_since_import(function, key)):
        return reference, []
    if key == "policy.custom":
        raise _differs_from_file(key, changed, "a policy keeps the source of its network")
    reference = reference_for(_pickled_by_value(function, function, key, changed), name)
    return reference, [f"{key}: {changed}. It is used as it was passed, and stored so."]


def _pickled_by_value(sent: Any, thing: Any, key: str, changed: str) -> bytes:
    """With the classes and functions of the user's modules, and of the one that defines `thing`."""
    home = sys.modules.get(getattr(thing, "__module__", ""))
    by_value = cloudpickle.list_registry_pickle_by_value() | {"__main__"}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if (is_own(module) or module is home) and module.__name__ == name and name not in by_value
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _pickled(sent)
    except InputError as error:
        raise _differs_from_file(
            key, changed, f"it cannot be pickled ({error.__cause__})"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _differs_from_file(key: str, changed: str, why: str) -> InputError:
    return InputError(
        f"{key}: {changed}, and the run cannot take it as it is, since {why}. Put the change into "
        'the file, and give its name as text, such as "shop.py:Shop", to use the file\'s version.'
    )


def _changed_since_import(thing: Any, key: str) -> str | None:
    here, name = fingerprint(thing), getattr(thing, "__name__", "the factory")
    fresh = call_in_new_process(
        name, _fresh_fingerprint, reference_to(thing) or _pickled(thing), key
    )
    names = sorted(each or name for each in {*here, *fresh} if here.get(each) != fresh.get(each))
    return f"{', '.join(names):.200} is not in this process what its file says" if names else None


def _fresh_fingerprint(sent: str | bytes, key: str) -> dict[str, str]:
    is_named = isinstance(sent, str)
    return fingerprint(find_callable(str(sent), key) if is_named else cloudpickle.loads(sent))


def _pickled(thing: Any, key: str = "env") -> bytes:
    try:
        content: bytes = cloudpickle.dumps(thing)
    except Exception as error:
        raise InputError(
            f"{key}: it cannot be sent to another process ({error}). Define it in a file, and "
            "open files and connections inside it."
        ) from error
    return content
