"""The settings that say what a run aims for, in which stages, and when it may stop."""

import operator
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollyard.config.fields import (
    ConflictError,
    Count,
    Keywords,
    Number,
    Positive,
    Section,
    Text,
    unquoted,
)

RETURN, LENGTH, INFO = "return", "length", "info."
# The keys that a resume may change, to train a run longer.
EXTENDABLE = "steps", "target_return", "stop.patience", "stop.minutes"

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_BOUND = re.compile(r"\s*([<>]=?)\s*(\S+)\s*")
# The violation of a strict bound by a value that lies exactly on it.
_LEAST_VIOLATION = 1e-12


def _measure(name: str) -> str:
    if name.lower() in (RETURN, LENGTH):
        return name.lower()
    if (name.startswith(INFO) and name != INFO) or ":" in name:
        return name
    raise ValueError("expected return, length, info.KEY or file.py:function")


def _parts_of(bound: str) -> tuple[str, float]:
    match = _BOUND.fullmatch(bound)
    if match is None or not isinstance(limit := unquoted(match[2]), float):
        raise ValueError('expected a bound in quotes, such as "<= 5" or ">= 0.9"')
    return match[1], limit


def _bound(value: Any) -> str:
    comparison, limit = _parts_of(str(value).replace("≤", "<=").replace("≥", ">="))
    return f"{comparison} {limit:.15g}"


def _with_dotted_keys(bounds: Any) -> Any:
    """The command line gives `info.wear` nested. A later bound wins, and null takes one out."""
    if not isinstance(bounds, dict):
        return {} if bounds is None else bounds

    def flat(values: dict[Any, Any], prefix: str) -> dict[str, Any]:
        by_name: dict[str, Any] = {}
        for key, value in values.items():
            name = f"{prefix}{key}"
            by_name |= flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
        return by_name

    return {name: bound for name, bound in flat(bounds, "").items() if bound is not None}


# One number for each episode.
Measure = Annotated[Text, AfterValidator(_measure)]
Bounds = dict[Measure, Annotated[str, BeforeValidator(_bound)]]


class Objective(Section):
    """Both the objective and each constraint are means over episodes."""

    maximize: Measure | None = None
    minimize: Measure | None = None
    subject_to: Annotated[Bounds, Field(max_length=20), BeforeValidator(_with_dotted_keys)] = {}

    @property
    def measure(self) -> str:
        return self.minimize or self.maximize or RETURN

    @property
    def sign(self) -> int:
        """The factor that makes higher better."""
        return -1 if self.minimize else 1

    @property
    def is_the_return(self) -> bool:
        return self.measure == RETURN and not self.minimize and not self.subject_to

    @property
    def measures(self) -> list[str]:
        return list(dict.fromkeys([self.measure, *self.subject_to]))

    @property
    def info_keys(self) -> list[str]:
        return [name.removeprefix(INFO) for name in self.measures if name.startswith(INFO)]

    @property
    def functions(self) -> list[str]:
        return [name for name in self.measures if is_function(name)]

    def violation(self, means: Mapping[str, float]) -> float:
        """Zero if every bound holds. Otherwise the sum of the excesses, relative to the limits."""
        total = 0.0
        for name in self._not_met(means):
            _, limit = _parts_of(self.subject_to[name])
            total += max(abs(means[label_of(name)] - limit) / (abs(limit) or 1), _LEAST_VIOLATION)
        return total

    def broken(self, means: Mapping[str, float]) -> list[str]:
        return [
            f"{label_of(name)} is {means[label_of(name)]:.4g} and must be {self.subject_to[name]}"
            for name in self._not_met(means)
        ]

    def _not_met(self, means: Mapping[str, float]) -> list[str]:
        """`means` are by label."""
        parts = {name: _parts_of(bound) for name, bound in self.subject_to.items()}
        return [
            name
            for name, (comparison, limit) in parts.items()
            if not _COMPARISONS[comparison](means[label_of(name)], limit)
        ]

    @model_validator(mode="after")
    def _is_one_objective(self) -> Self:
        if self.maximize and self.minimize:
            raise ConflictError(
                ["objective.maximize", "objective.minimize"],
                "there can be only one objective. Set one to null, and bound it in subject_to.",
            )
        labels = [*map(label_of, self.functions), LENGTH, "cut", "episode", "seed"]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise ConflictError(
                ["objective"], f"the name {twice[0]} is taken. Give that function another."
            )
        return self


def is_function(measure: str) -> bool:
    return ":" in measure and not measure.startswith(INFO)


def label_of(measure: str) -> str:
    """Its name in tables and metrics. A function goes by its own name, without its file."""
    return measure.rpartition(":")[2] if is_function(measure) else measure


class StopSettings(Section):
    patience: Count | None = None
    minutes: Positive | None = None


class Stage(Section):
    env_config: Keywords = {}
    until_return: Number | None = None
