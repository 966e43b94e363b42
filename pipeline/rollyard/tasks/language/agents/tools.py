"""Plain functions as tools. A call can only name one of them, and give it checked arguments."""

import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterable
from typing import Any

import pydantic
import transformers

from rollyard.core.errors import InputError
from rollyard.environment.loading.references import find_callable
from rollyard.nn.language.calls import BadCallError

MOST_CHARACTERS = 100_000  # of a result

Function = Callable[..., Any]


class Toolbox:
    """`schemas` are what the model is shown, or None if there are no tools."""

    def __init__(self, functions: Iterable[Function]) -> None:
        self.functions: dict[str, Function] = {}
        schemas = []
        for function in functions:
            schemas.append(_schema_of(function))
            if (name := schemas[-1]["function"]["name"]) in self.functions:
                raise InputError(f"tools: two are named {name}. Rename one of them.")
            self.functions[name] = function
        self.schemas: list[dict[str, Any]] | None = schemas or None

    def bound(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, with each argument as its type hint has it. Raises a `BadCallError`."""
        if (function := self.functions.get(name)) is None:
            raise BadCallError(f"There is no tool {name:.80}. Use {', '.join(self.functions)}.")
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            raise BadCallError(f"{name}: {error!s:.200}.") from None
        checked, types = dict(arguments), _types_of(getattr(function, "__func__", function))
        for key in filter(types.__contains__, arguments):
            try:
                checked[key] = types[key].validate_python(arguments[key])
            except pydantic.ValidationError as error:
                raise BadCallError(f"{name}: {key}: {error.errors()[0]['msg']}.") from None
        return functools.partial(function, **checked)


def functions_named(references: Iterable[str]) -> list[Function]:
    return [find_callable(reference, "tools") for reference in references]


def text_of_result(result: Any) -> str:
    if hasattr(result, "tolist"):
        result = result.tolist()
    if not isinstance(result, str):
        with contextlib.suppress(TypeError, ValueError):
            result = json.dumps(result, ensure_ascii=False, default=str)
    text = str(result)
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]} [cut]"


def _schema_of(function: Function) -> dict[str, Any]:
    try:
        schema: dict[str, Any] = transformers.utils.get_json_schema(function)
    except Exception as error:  # its own errors have no common base
        of_an_env = " Each public method of an env in TRL's form is a tool, so begin others with _."
        raise InputError(
            f"tools: {getattr(function, '__qualname__', function)} needs type hints, and a "
            "docstring that describes each argument under `Args:`."
            f"{of_an_env if inspect.ismethod(function) else ''} {error}"
        ) from None
    return schema


@functools.lru_cache(maxsize=256)
def _types_of(function: Function) -> dict[str, pydantic.TypeAdapter[Any]]:
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    hints = typing.get_type_hints(function, include_extras=True)
    return {
        name: pydantic.TypeAdapter(hint, config=None if _has_fields(hint) else config)
        for name, hint in hints.items()
        if name != "return"
    }


def _has_fields(hint: Any) -> bool:
    """pydantic takes no config for a model, a dataclass or a TypedDict."""
    return inspect.isclass(hint) and bool(getattr(hint, "__annotations__", None))
