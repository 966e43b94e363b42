"""The columns of a table as an observation and an action.

A cell becomes a *value*: its number, NaN if it is empty, or the index of its category. Values then
become features, with each category one-hot and a flag beside each number that may be empty.
"""

import difflib
import functools
import math
import numbers
import unicodedata
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from rollyard.core.errors import did_you_mean
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.structure import describe, rebuild

Cell = str | int | float | bool | None
# How programs write an empty cell. Among numbers, the others mean that too.
EMPTY = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null"})
NO_NUMBER = EMPTY | {"none", "-", "?"}
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
LARGEST, _ALIKE = 1e30, 0.8
EVERYTHING = "*"  # in a column that lists the allowed actions


def key_of(cell: Any) -> str | float:
    """The same for all spellings of a category, such as `East` and `east `, or `6` and `6.0`."""
    if not isinstance(cell, numbers.Real):
        text = " ".join(unicodedata.normalize("NFKC", str(cell)).casefold().split()).rstrip(".\0")
        if cell is None or text in EMPTY:
            return ""
        try:
            cell = _FLAGS[text] if text in _FLAGS else float(text)
        except ValueError:
            return text
    number = float(cell)
    # A Parquet file may hold 0.1 in float32, which has seven digits.
    return "" if math.isnan(number) else number if number % 1 == 0 else float(f"{number:.7g}")


class CellError(ValueError):
    """What is wrong with a cell, in a sentence that starts with its column's name."""


@dataclass(frozen=True)
class Column:
    """It holds `categories`, or else numbers.

    Attributes:
        fill: stands in for an empty cell among observed numbers. None if the logs had no such cell.
        low, high, is_whole: of a continuous action.
    """

    name: str
    categories: tuple[Cell, ...] | None = None
    fill: float | None = None
    low: float = -LARGEST
    high: float = LARGEST
    is_whole: bool = False

    @functools.cached_property
    def indices(self) -> dict[str | float, int]:
        return {key_of(category): index for index, category in enumerate(self.categories or ())}

    @property
    def width(self) -> int:
        """Of its features."""
        return len(self.categories) if self.categories else 1 + (self.fill is not None)

    def value_of(self, cell: Any) -> float:
        cell = cell.item() if isinstance(cell, np.generic) else cell
        is_plain_number = self.categories is None and isinstance(cell, int | float)
        key = float(cell) if is_plain_number and cell == cell else key_of(cell)
        if self.categories is not None and key in self.indices:
            return self.indices[key]
        if key == "" or (self.categories is None and key in NO_NUMBER):
            if self.fill is None:
                raise CellError(
                    f"{self.name} is empty, which it never was in the policy's logs. Give a value"
                )
            return math.nan
        if self.categories is not None:
            known = [str(each) for each in self.categories if each is not None]
            raise CellError(
                f"{self.name} is {cell!r:.80}, which the policy's logs never had."
                f"{did_you_mean(str(cell), known)} They had {', '.join(known):.300}"
            )
        if not isinstance(key, float):
            raise CellError(f"{self.name} is {cell!r:.80}, and must be one number, such as 0.5")
        if not abs(key) < LARGEST:
            raise CellError(f"{self.name} is {cell!r:.80}, and must be a finite number below 1e30")
        return key

    def cells_of(self, values: np.ndarray) -> list[Cell]:
        if self.categories is not None:
            return [self.categories[index] for index in values.astype(np.int64).tolist()]
        if self.is_whole:
            return list(np.rint(values).astype(np.int64).tolist())
        return [None if math.isnan(value) else value for value in values.tolist()]


@dataclass(frozen=True)
class Layout:
    """The categorical `actions` come first, as in a decision.

    Attributes:
        mask: the column that lists the allowed actions, or each option's column of flags. An option
            with None is always allowed.
        env_spaces, huge_bound: of the env whose fields the columns are, where that is known.
    """

    observations: tuple[Column, ...]
    actions: tuple[Column, ...]
    mask: str | tuple[str | None, ...] | None = None
    env_spaces: tuple[Space[Any], Space[Any]] | None = None
    huge_bound: float | None = None

    @functools.cached_property
    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """Those of a network on these columns."""
        if self.env_spaces is not None:
            return self.env_spaces
        fields = [
            spaces.Discrete(len(column.categories))
            if column.categories
            else spaces.Box(-np.inf, np.inf, (column.width,))
            for column in self.observations
        ]
        actions = [
            spaces.Discrete(len(column.categories))
            if column.categories
            else spaces.Box(column.low, column.high, (1,), np.float64)
            for column in self.actions
        ]
        return spaces.Tuple(fields), spaces.Tuple(actions)

    @functools.cached_property
    def decoder(self) -> ActionDecoder:
        return ActionDecoder(self.spaces[1], self.huge_bound)

    @functools.cached_property
    def num_features(self) -> int:
        return sum(column.width for column in self.observations)

    def features(self, values: np.ndarray) -> np.ndarray:
        """From [rows, observed columns]."""
        features, first = np.zeros((len(values), self.num_features), np.float32), 0
        for column, own in zip(self.observations, values.T, strict=True):
            if column.categories:
                features[np.arange(len(own)), first + own.astype(np.int64)] = 1
            elif column.fill is None:
                features[:, first] = own
            else:
                features[:, first + 1] = is_empty = np.isnan(own)
                features[:, first] = np.where(is_empty, column.fill, own)
            first += column.width
        return features

    def raw_actions(self, values: np.ndarray) -> np.ndarray:
        """The decisions for [rows, action columns]."""
        raw_actions, choices = self.decoder.to_raw_actions(values), len(self.decoder.choices)
        raw_actions[:, :choices] = values[:, :choices]
        return raw_actions.astype(np.float32)

    def action_values(self, raw_actions: np.ndarray) -> np.ndarray:
        """The inverse of `raw_actions`, within the bounds."""
        values, choices = self.decoder.to_values(raw_actions), len(self.decoder.choices)
        values[:, :choices] = raw_actions[:, :choices]
        return values

    def allowed(self, cell: Any) -> np.ndarray:
        """The flags of the options that a cell lists, as in `6|8|10` or `[call, wait]`."""
        column = self.actions[0]
        if isinstance(cell, str) and cell.strip() == EVERYTHING:
            cell = list(column.indices)
        elif key_of(cell) in column.indices:  # a name may hold a separator itself
            cell = [cell]
        elif not isinstance(cell, list | tuple | set | np.ndarray):
            text = str(cell).strip("[]() ")
            separator = next((each for each in "|;," if each in text), None)
            cell = [item.strip(" '\"") for item in text.split(separator)]
        listed, names = set(map(key_of, cell)), [k for k in column.indices if isinstance(k, str)]
        # Any other name is that of an action which was never logged, and so is no option.
        for name in listed - column.indices.keys():
            if isinstance(name, str) and (
                near := difflib.get_close_matches(name, names, 1, _ALIKE)
            ):
                raise CellError(
                    f"the mask lists {name!r:.80}, which was never logged. Correct it if it means "
                    f"{near[0]!r:.80}, or else give the mask as a column of flags for each action"
                )
        return np.array([key in listed for key in column.indices])

    def describe(self) -> dict[str, Any]:
        parts = asdict(replace(self, env_spaces=None))
        return parts | {"env_spaces": self.env_spaces and list(map(describe, self.env_spaces))}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        def columns(key: str) -> tuple[Column, ...]:
            return tuple(
                Column(**each | {"categories": each["categories"] and tuple(each["categories"])})
                for each in described[key]
            )

        mask, both = described["mask"], described["env_spaces"]
        return cls(
            columns("observations"),
            columns("actions"),
            tuple(mask) if isinstance(mask, list) else mask,
            both and (rebuild(both[0]), rebuild(both[1])),
            described["huge_bound"],
        )
