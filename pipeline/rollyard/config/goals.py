"""The settings that say what a run aims for, in which stages, and when it may stop."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollyard.config.fields import (
    ConflictError,
    Count,
    Keywords,
    Number,
    Positive,
    Section,
    Switch,
    Text,
    unquoted,
)

RETURN, LENGTH, INFO = "return", "length", "info."
# The keys that a resume may change, to train a run longer.
EXTENDABLE = "steps", "target_return", "stop.patience", "stop.minutes"

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_IN_WORDS = {"<=": "at most", ">=": "at least", "<": "below", ">": "above"}
_CHANCE = re.compile(r"chance\s*\(\s*([^<>≤≥]*?)\s*([<>≤≥].*)\)", re.IGNORECASE)
_BOUND = re.compile(r"\s*([<>]=?)\s*(\S+)\s*")
# The violation of a strict bound by a value that lies exactly on it.
_LEAST_VIOLATION = 1e-12


class Chance(NamedTuple):
    """A measure that is 1 for an episode whose sum of another measure passes a threshold."""

    summed: str
    comparison: str
    threshold: float

    def has_happened(self, sums: Any) -> Any:
        return _COMPARISONS[self.comparison](sums, self.threshold)


class Bound(NamedTuple):
    measure: str
    comparison: str
    limit: float

    @property
    def label(self) -> str:
        return label_of(self.measure)

    @property
    def sign(self) -> int:
        """The factor that makes the measure a cost, of which less is safer."""
        return 1 if "<" in self.comparison else -1

    @property
    def is_known_at_each_step(self) -> bool:
        return not is_function(self.measure)

    def holds_for(self, mean: float) -> bool:
        return bool(_COMPARISONS[self.comparison](mean, self.limit))


def _measure(name: str) -> str:
    if match := _CHANCE.fullmatch(name):
        if not (match[1].lower() in (RETURN, LENGTH) or match[1].startswith(INFO)):
            raise ValueError("a chance is of return, length or info.KEY: chance(info.heat > 10)")
        return f"chance({_measure(match[1])} {_bound(match[2])})"
    if name.lower() in (RETURN, LENGTH):
        return name.lower()
    if (name.startswith(INFO) and name != INFO) or ":" in name:
        return name
    raise ValueError(
        "expected return, length, info.KEY or file.py:function, or a chance such as "
        "chance(info.heat > 10)"
    )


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
    teach: Switch = True  # whether the bounds also shape what is learned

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
        return info_keys_of(self.measures)

    @property
    def bounds(self) -> list[Bound]:
        return [Bound(name, *_parts_of(bound)) for name, bound in self.subject_to.items()]

    def chances_from(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """By label, the measures that follow from the `sums` of one episode or of many."""
        chances = {label_of(name): chance_in(name) for name in self.measures}
        return {
            label: 1.0 * chance.has_happened(sums[chance.summed])
            for label, chance in chances.items()
            if chance is not None
        }

    @property
    def functions(self) -> list[str]:
        return [name for name in self.measures if is_function(name)]

    def violation(self, means: Mapping[str, float]) -> float:
        """Zero if every bound holds. Otherwise the sum of the excesses, relative to the limits."""
        excesses = (
            abs(means[bound.label] - bound.limit) / (abs(bound.limit) or 1)
            for bound in self._not_met(means)
        )
        return sum((max(excess, _LEAST_VIOLATION) for excess in excesses), 0.0)

    def broken(self, means: Mapping[str, float]) -> list[str]:
        return [
            f"{each.label} is {means[each.label]:.4g} and must be {self.subject_to[each.measure]}"
            for each in self._not_met(means)
        ]

    def _not_met(self, means: Mapping[str, float]) -> list[Bound]:
        """`means` are by label."""
        return [bound for bound in self.bounds if not bound.holds_for(means[bound.label])]

    @model_validator(mode="after")
    def _is_one_objective(self) -> Self:
        if self.maximize and self.minimize:
            raise ConflictError(
                ["objective.maximize", "objective.minimize"],
                "there can be only one objective. Set one to null, and bound it in subject_to.",
            )
        for bound in self.bounds:
            if chance_in(bound.measure) and not 0 <= bound.limit <= 1:
                raise ConflictError(
                    ["objective.subject_to"],
                    f"{bound.measure} is a share from 0 to 1. For 5%, write 0.05.",
                )
        labels = [*map(label_of, self.functions), LENGTH, "cut", "episode", "seed"]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise ConflictError(
                ["objective"], f"the name {twice[0]} is taken. Give that function another."
            )
        return self


def is_function(measure: str) -> bool:
    return ":" in measure and not summed_for(measure).startswith(INFO)


def chance_in(measure: str) -> Chance | None:
    match = _CHANCE.fullmatch(measure)
    return None if match is None else Chance(match[1], *_parts_of(match[2]))


def summed_for(measure: str) -> str:
    """The measure itself, or the one that it is a chance of."""
    return measure if (chance := chance_in(measure)) is None else chance.summed


def info_keys_of(measures: Iterable[str]) -> list[str]:
    summed = dict.fromkeys(map(summed_for, measures))
    return [name.removeprefix(INFO) for name in summed if name.startswith(INFO)]


def label_of(measure: str) -> str:
    """Its name in tables and metrics. A function goes by its own name, without its file."""
    if (chance := chance_in(measure)) is not None:  # in words, since MLflow takes no < in a name
        return f"chance of {chance.summed} {_IN_WORDS[chance.comparison]} {chance.threshold:.15g}"
    return measure.rpartition(":")[2] if is_function(measure) else measure


class StopSettings(Section):
    patience: Count | None = None
    minutes: Positive | None = None


class Stage(Section):
    env_config: Keywords = {}
    until_return: Number | None = None
