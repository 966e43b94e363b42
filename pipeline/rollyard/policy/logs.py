"""A policy that was learned from a table, and that takes and gives that table's own cells."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from rollyard.core import policy as interfaces
from rollyard.core.errors import InputError
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.layout import LARGEST, Cell, CellError, Column, Layout, key_of
from rollyard.policy.batches import count_rows
from rollyard.policy.loading import DESCRIPTION_FILE
from rollyard.policy.player import Player
from rollyard.policy.policy import SingleAgentPolicy

_ROWS_AT_ONCE = 4096


class LogsPolicy(interfaces.Policy):
    """A row is a mapping by column, or the cells of `observations` in that order.

    An action is a cell of the action column. With several such columns it is a dict by column.

    Attributes:
        observations: the names of the columns that it reads. Any others are passed over.
        actions: with one categorical action, its categories, in the order of any mask.
    """

    kind = "logs"
    has_memory = False

    def __init__(self, layout: Layout, inner: SingleAgentPolicy) -> None:
        self.layout, self._inner = layout, inner
        self.algorithm, self.env_steps = inner.algorithm, inner.env_steps
        self.sampled, self.masked, self.seen = inner.sampled, inner.masked, inner.seen
        self.observations = [column.name for column in layout.observations]
        is_one_choice = len(layout.actions) == 1 and layout.actions[0].categories
        self.actions = list(layout.actions[0].categories or ()) if is_one_choice else None

    def reset(self, seed: int | None = None) -> None:
        """A `seed` makes sampled actions repeatable."""
        self._inner.reset(seed)

    def act(self, observation: Any, *, action_mask: Any = None, sample: bool | None = None) -> Any:
        """`action_mask` has a flag for each of `actions`. The row's own mask columns do as well."""
        values, mask = self.read(observation, action_mask)
        return self.actions_of(self.decide(values[None], mask[None], sample))[0]

    def probabilities(
        self, observation: Any, action_mask: Any = None, *, sample: bool | None = None
    ) -> np.ndarray:
        """The probability with which `act` would take each of `actions`."""
        values, mask = self.read(observation, action_mask)
        return self._inner._probabilities(self.player_at(values[None], mask[None]), True, sample)

    def act_batch(
        self, observations: Any, action_masks: Any = None, *, sample: bool | None = None
    ) -> Any:
        """The actions for a DataFrame, a dict of columns or a list of rows.

        They are an array, or with several action columns a list of dicts.
        """
        values, masks = self._read_batch(observations, action_masks)
        actions = self.actions_of(self.decide(values, masks, sample))
        if len(self.layout.actions) > 1:
            return actions
        return np.array(actions, object if len(set(map(type, actions))) > 1 else None)

    def read(self, row: Any, action_mask: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The values of the observed columns, and the flag of each option."""
        row = self._by_name(row)
        try:
            values = [each.value_of(_cell(row, each.name)) for each in self.layout.observations]
            return np.array(values, float), self._mask_of(row, action_mask)
        except CellError as error:
            raise InputError(f"{error}.") from None

    def decide(self, values: np.ndarray, masks: np.ndarray, sample: bool | None) -> np.ndarray:
        """[rows, action columns]: the decisions for [rows, observed columns]."""
        rng = self._inner._rng if (self.sampled if sample is None else sample) else None
        decided = np.empty((len(values), len(self.layout.actions)))
        for first in range(0, len(values), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            decided[part] = self.player_at(values[part], masks[part]).decide(True, rng)
        return self.layout.decoder.to_raw_actions(decided)

    def player_at(self, values: np.ndarray, masks: np.ndarray) -> Player:
        nothing = np.zeros((len(values), 0), np.float32)
        inputs = Inputs(self.layout.features(values), nothing, masks, nothing, nothing)
        return Player(self._inner._network, self.layout.decoder, inputs)

    def actions_of(self, raw_actions: np.ndarray) -> list[Any]:
        columns, values = self.layout.actions, self.layout.action_values(raw_actions)
        cells = [column.cells_of(own) for column, own in zip(columns, values.T, strict=True)]
        if len(columns) == 1:
            return cells[0]
        names = [column.name for column in columns]
        return [dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]

    def with_sampling(self, sampled: bool | None) -> Self:
        return type(self)(self.layout, self._inner.with_sampling(sampled))

    def save(self, folder: str | os.PathLike[str]) -> None:
        self._inner._save(folder, {"kind": self.kind, "layout": self.layout.describe()})

    @classmethod
    def load(cls, folder: Path) -> Self:
        described = json.loads((folder / DESCRIPTION_FILE).read_bytes())["layout"]
        return cls(Layout.from_description(described), SingleAgentPolicy.load(folder))

    def _by_name(self, row: Any) -> Mapping[Any, Any]:
        if hasattr(row, "keys"):  # also a row of a DataFrame
            return row if isinstance(row, Mapping) else dict(row)
        cells = np.ravel(np.array(row, object)).tolist()
        if len(cells) != len(self.observations):
            raise InputError(
                f"The policy takes a dict of {', '.join(self.observations):.300}, "
                f"or those cells in that order. It got {row!r:.200}."
            )
        return dict(zip(self.observations, cells, strict=True))

    def _mask_of(self, row: Mapping[Any, Any], flags: Any) -> np.ndarray:
        """An action is allowed only if both the `flags` and the row's own columns allow it."""
        layout, mask = self.layout, self.layout.mask
        flags = row.get(MASK_KEY) if flags is None and mask != MASK_KEY else flags
        allowed = np.ones(layout.decoder.num_options, bool) if flags is None else self._flags(flags)
        names = [mask] if isinstance(mask, str) else list(filter(None, mask or ()))
        missing = [
            name for name in names if name not in row and key_of(name) not in map(key_of, row)
        ]
        if missing and flags is None:
            raise CellError(
                f"{missing[0]} is missing. This policy acts under masks, so give that column, or "
                f"action_mask with a flag for each of {self.actions!r:.300}"
            )
        if isinstance(mask, str) and not missing:
            allowed &= layout.allowed(_cell(row, mask))
        elif isinstance(mask, tuple) and not missing:
            allowed &= self._flags([name is None or _cell(row, name) for name in mask])
        if allowed.size and not allowed.any():
            raise CellError(f"The mask allows none of the actions {self.actions!r:.300}")
        return allowed

    def _flags(self, given: Any) -> np.ndarray:
        keys = [key_of(flag) for flag in np.ravel(np.array(given, object))]
        if len(keys) != (count := self.layout.decoder.num_options) or not set(keys) <= {0, 1}:
            raise CellError(
                f"The mask is {given!r:.200}, and must have true or false for each of the "
                f"{count} options"
            )
        return np.array(keys, bool)

    def _read_batch(self, batch: Any, masks: Any) -> tuple[np.ndarray, np.ndarray]:
        if hasattr(batch, "columns"):
            is_named = any(isinstance(name, str) for name in batch.columns)
            batch = {name: batch[name].to_numpy() for name in batch} if is_named else batch.values
        if isinstance(batch, np.ndarray) and batch.shape[1:] == (len(self.observations),):
            batch = dict(zip(self.observations, batch.T, strict=True))
        if isinstance(batch, Mapping) and not all(map(np.ndim, batch.values())):
            raise InputError(
                "`act_batch` takes many cells for each column. For one row, use `act`."
            )
        count = count_rows(batch)
        if masks is not None and len(masks) != count:
            raise InputError(
                f"There are {count:,} rows and {len(masks):,} masks. Give one for each."
            )
        values = np.empty((count, len(self.observations)))
        flags = np.ones((count, self.layout.decoder.num_options), bool)
        is_whole = isinstance(batch, Mapping) and self._read_columns(batch, values)
        if is_whole and masks is None and not (self.layout.mask or MASK_KEY in batch):
            return values, flags
        for at in range(count):
            row = {k: v[at] for k, v in batch.items()} if isinstance(batch, Mapping) else batch[at]
            try:
                values[at], flags[at] = self.read(row, None if masks is None else masks[at])
            except InputError as error:
                raise InputError(f"In row {at:,} of the batch: {error}") from None
        return values, flags

    def _read_columns(self, batch: Mapping[Any, Any], values: np.ndarray) -> bool:
        """Fill `values`. False if a cell is faulty, and its row has to be found."""
        try:
            for index, column in enumerate(self.layout.observations):
                values[:, index] = _values_of(column, _cell(batch, column.name))
        except (CellError, TypeError):
            return False
        return True


def _cell(row: Mapping[Any, Any], name: str) -> Any:
    if name in row:
        return row[name]
    for given in row:
        if key_of(given) == key_of(name):
            return row[given]
    raise CellError(
        f"{name} is missing. The observation has only {', '.join(map(str, row)):.200}, and needs "
        "each column that the policy was trained on"
    )


def _values_of(column: Column, cells: Sequence[Cell] | np.ndarray) -> Any:
    if isinstance(cells, np.ndarray):
        if column.categories is None and cells.dtype.kind in "fiub":
            may_be_empty = column.fill is not None
            if ((np.abs(cells) < LARGEST) | (np.isnan(cells) & may_be_empty)).all():
                return cells
        cells = cells.tolist()
    # Each distinct cell is read once.
    known = {cell: column.value_of(cell) for cell in set(cells)}
    return [known[cell] for cell in cells]
