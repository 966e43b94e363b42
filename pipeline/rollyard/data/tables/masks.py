"""The action masks of a table: a column that lists what was allowed, or columns of flags."""

from dataclasses import replace

import numpy as np

from rollyard.core.errors import InputError
from rollyard.data.columns import MASK
from rollyard.data.sheet import Sheet
from rollyard.data.tables.table import Table
from rollyard.environment.spaces.layout import Cell, CellError, Column, Layout, key_of

Mask = str | tuple[str | None, ...] | None  # as in a `Layout`


def with_masked_actions(table: Table, column: Column) -> Column:
    """An action that has a column of flags is an option, even if it was never taken."""
    given, known = table.settings.mask, column.indices
    if column.categories is None:
        return column
    if not isinstance(given, dict):
        numbered = _numbered_flags(table.sheets[0])
        is_indices = known.keys() <= set(range(len(numbered)))
        return replace(column, categories=tuple(range(len(numbered)))) if is_indices else column
    added: list[Cell] = []
    for name in given:
        if (key := key_of(name)) not in known:
            added.append(name if isinstance(key, str) else int(key) if key % 1 == 0 else key)
    return replace(column, categories=(*column.categories, *added))


def mask_in(table: Table, sheet: Sheet, layout: Layout) -> Mask:
    given = sheet.declared.get("mask") if sheet.declared else table.settings.mask
    if given is None:
        flags = _numbered_flags(sheet)
        if flags and len(flags) != layout.decoder.num_options:
            raise InputError(
                f"{sheet.file} has {len(flags)} columns such as {flags[0]}, and the actions have "
                f"{layout.decoder.num_options} options. Say which is whose in columns.mask."
            )
        return tuple(flags) or None
    if len(layout.actions) > 1 or not layout.actions[0].categories:
        raise InputError("columns.mask is for one categorical action. Leave it out.")
    for name in given.values() if isinstance(given, dict) else [given]:
        table.require(sheet, name, "columns.mask")
    if isinstance(given, str):
        return given
    by_key = {key_of(action): name for action, name in given.items()}
    return tuple(by_key.get(key) for key in layout.actions[0].indices)


def flags_in(sheet: Sheet, mask: Mask, layout: Layout) -> np.ndarray:
    """[rows, options]."""
    flags = np.ones((sheet.size, layout.decoder.num_options), bool)
    if isinstance(mask, str):
        labels, texts = sheet.labels(mask)
        distinct = np.empty((len(texts), flags.shape[1]), bool)
        for label, text in enumerate(texts):
            try:
                distinct[label] = layout.allowed(text)
            except CellError as error:
                raise sheet.error(int((labels == label).argmax()), f"{error}.") from None
        return distinct[labels]
    for option, name in enumerate(mask or ()):
        if name is not None:
            flags[:, option] = sheet.flags(name)
    return flags


def _numbered_flags(sheet: Sheet) -> list[str]:
    """The columns that `rollyard record` would name action_mask_0 and so on."""
    for root in MASK:
        names: list[str] = []
        while sheet.find(f"{root}_{len(names)}") is not None:
            names.append(f"{root}_{len(names)}")
        if names:
            return names
    return []
