"""The scenarios of `evaluation.grid`: one for each combination of some keys' values."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rollyard.config.layers import overlay

MAX_CELLS = 200


class Cell(NamedTuple):
    name: str  # such as "friction 0.3 delay 3"
    changes: dict[str, Any]  # of `env_config`


def cells_of(grid: Mapping[str, list[Any]]) -> list[Cell]:
    """The last key changes fastest."""
    if not grid:
        return []
    axes = [zip(_parts_for(key, values), values, strict=True) for key, values in grid.items()]
    cells = []
    for combination in itertools.product(*axes):
        parts, values = zip(*combination, strict=True)
        changes: dict[str, Any] = {}
        for key, value in zip(grid, values, strict=True):
            for name in reversed(key.split(".")):
                value = {name: value}
            changes = overlay(changes, value)
        cells.append(Cell(" ".join(parts), changes))
    return cells


def axes_of(grid: Mapping[str, list[Any]]) -> list[list[str]]:
    return [_parts_for(key, values) for key, values in grid.items()]


def _parts_for(key: str, values: list[Any]) -> list[str]:
    """They become part of metrics' names, so values that would not fit one are numbered."""
    texts = list(map(str, values))
    if len(set(texts)) < len(texts) or not all(re.fullmatch(r"[\w.-]{1,24}", t) for t in texts):
        texts = [f"no. {place}" for place in range(1, len(values) + 1)]
    return [f"{key} {text}" for text in texts]
