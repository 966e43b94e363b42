"""The kinds of value that a setting can have, read as people type them."""

import numbers
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")


def unquoted(value: Any) -> Any:
    return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def _whole(value: Any) -> Any:
    value = unquoted(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return int(value) if is_number and value % 1 == 0 else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    words = SWITCH_WORDS | {"true": True, "false": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1, le=10**15)]
Width = Annotated[Count, Field(le=8192)]
# Channels, kernel size and stride.
Convolution = Annotated[list[Width], Field(min_length=3, max_length=3)]
Number = Annotated[float, BeforeValidator(unquoted)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Switch = Annotated[bool, BeforeValidator(_switch)]
Text = Annotated[str, Field(min_length=1)]
AnyCase = BeforeValidator(_lower)
# A list or a mapping whose lines are all commented out reads as null.
OrEmpty = BeforeValidator(lambda value: [] if value is None else value)
OrNoKeys = BeforeValidator(lambda value: {} if value is None else value)
OrNone = BeforeValidator(lambda value: "none" if value is None or value is False else value)
# One text stands for a list of one.
Texts = Annotated[
    list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])
]
Keywords = Annotated[dict[str, Any], OrNoKeys]
Schedule = Annotated[Literal["constant", "linear", "cosine"], AnyCase]


class ConflictError(ValueError):
    """Settings that are each valid and cannot hold together."""

    def __init__(self, keys: list[str], message: str) -> None:
        super().__init__(message)
        self.keys = keys


class MissingEnvError(ValueError):
    """The algorithm learns from an env, and none is named."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
