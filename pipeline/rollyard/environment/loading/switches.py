"""Reading `on`, `off`, `yes` and `no` in the arguments of the user's code.

YAML 1.2 reads them as text, and in Python any text is true. Only the code says what it wants.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from rollyard.config.fields import SWITCH_WORDS

_WORDS = SWITCH_WORDS | {"true": True, "false": False}


class SwitchWord(str):
    """For an argument that may be a switch or text: `off` equals "off", and is false."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return _WORDS[self.lower()]

    def __eq__(self, other: object) -> bool:
        return other is bool(self) or super().__eq__(other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def with_switches(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A word becomes a bool where the default or the annotation of its argument is one."""
    if not _holds_a_word(arguments):
        return dict(arguments)
    # A subclass may pass its **kwargs on to the constructor that declares them.
    owners = reversed(function.__mro__[:-1]) if isinstance(function, type) else [function]
    declared = {name: each for owner in owners for name, each in _parameters(owner).items()}
    examples = {name: _example_of(parameter) for name, parameter in declared.items()}
    for example in list(examples.values()):
        if isinstance(example, Mapping):  # the default of a constructor that takes one dict
            examples = {**example, **examples}
    return dict(_read(arguments, examples))


def _holds_a_word(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_holds_a_word, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and value.lower() in _WORDS


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a native function declares none
        return {}


def _example_of(parameter: inspect.Parameter) -> Any:
    """A value of the type that the parameter takes, or None where nothing shows that."""
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    if words & {"str", "Literal"} and not words & {"dict", "Dict", "Mapping"}:
        return None if "bool" in words else ""
    if "bool" in words and words <= {"bool", "class", "None", "Optional", "typing"}:
        return False
    return None if parameter.default is parameter.empty else parameter.default


def _read(value: Any, example: Any) -> Any:
    if not _holds_a_word(value):
        return value
    if isinstance(value, Mapping):
        examples = example if isinstance(example, Mapping) else {}
        return {key: _read(item, examples.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_read(item, None) for item in value]
    if isinstance(example, bool):
        return _WORDS[value.lower()]
    return value if isinstance(example, str) else SwitchWord(value)
