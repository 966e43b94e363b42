"""Whether a column holds numbers or categories, and its cells as values of that kind."""

import difflib
import re
from collections import Counter

import numpy as np

from rollyard.core.errors import InputError
from rollyard.data.columns import loosely
from rollyard.data.sheet import Cells
from rollyard.data.tables.table import Table
from rollyard.environment.spaces.layout import (
    LARGEST,
    NO_NUMBER,
    Cell,
    CellError,
    Column,
    key_of,
)

MAX_CATEGORIES = 1000
# An action whose numbers take more values than this, or repeat less often, is continuous.
_MOST_LEVELS, _LEAST_REPEATS = 20, 5
# A number with a unit or a separator of thousands, a date, or a time.
_LIKE_A_NUMBER = re.compile(r"[^\w\s]{0,2}\s?[-+]?\d[\d.,'/:tz +-]*([^\W\d]{1,4}|[^\w\s]{1,2})?")
_RARE, _ALIKE, _MOST_NOTICES = 2, 0.75, 3


def column_for(table: Table, name: str, cells: Cells, is_action: bool) -> Column:
    spelled = [key if isinstance(key, float) else np.nan for key in map(key_of, cells.texts)]
    numbers = np.where(cells.labels < 0, cells.numbers, np.array([*spelled, 0])[cells.labels])
    settings, filled = table.settings, numbers[~np.isnan(numbers)]
    is_categorical = loosely(name) in map(loosely, settings.categorical)
    is_continuous = loosely(name) in map(loosely, settings.continuous)
    if not (is_categorical or is_continuous):
        is_categorical = _holds_words(table, name, cells, is_action)
        if is_action and len(filled) and not is_categorical:
            levels = len(np.unique(filled))
            is_categorical = levels <= min(_MOST_LEVELS, max(len(filled) / _LEAST_REPEATS, 2))
    if is_categorical:
        return Column(name, _categories(table, name, cells, is_action))
    if not len(filled):
        raise InputError(
            f"{name} has no number: it is empty or text in every row. Leave this column out."
        )
    if is_action:
        is_whole = bool((filled % 1 == 0).all())
        return Column(name, low=float(filled.min()), high=float(filled.max()), is_whole=is_whole)
    return Column(name, fill=float(np.median(filled)) if len(filled) < table.size else None)


def values_in(table: Table, column: Column, cells: Cells, is_action: bool) -> np.ndarray:
    values, is_text = cells.numbers.copy(), cells.labels >= 0
    # Each distinct cell is read once, apart from numbers that are fine as they are.
    is_read = ~is_text & (column.categories is not None or ~(np.abs(values) < LARGEST))
    for rows, given in ((is_text, cells.labels), (is_read, cells.numbers)):
        distinct, first, inverse = np.unique(given[rows], return_index=True, return_inverse=True)
        read = np.empty(len(distinct))
        for index in np.argsort(first).tolist():
            cell = cells.texts[distinct[index]] if given is cells.labels else distinct[index].item()
            try:
                if is_action and key_of(cell) == "":
                    raise CellError(f"{column.name} is empty. Give the action, or take the row out")
                read[index] = column.value_of(cell)
            except CellError as error:
                raise table.error(int(np.flatnonzero(rows)[first[index]]), f"{error}.") from None
        values[rows] = read[inverse]
    return values


def misspellings(table: Table, column: Column, values: np.ndarray) -> list[str]:
    """Notices of any rare category whose name is much like a common one's."""
    if not column.categories:
        return []
    counts = np.bincount(values.astype(np.int64), minlength=len(column.categories))
    names = {index: each for index, each in enumerate(column.categories) if isinstance(each, str)}
    common = [name for index, name in names.items() if counts[index] > 10 * _RARE]
    notices: list[str] = []
    for index, name in names.items():
        if 0 < counts[index] <= _RARE and len(notices) < _MOST_NOTICES:
            near = difflib.get_close_matches(name, common, 1, _ALIKE)
            if near := near or [each for each in common if len(each) > 2 and each in name]:
                notices.append(
                    f"dataset: {table.place(int((values == index).argmax()))}: {column.name} is "
                    f"{name!r:.80}, which is read as a category of its own. If it means "
                    f"{near[0]!r:.80}, correct it."
                )
    return notices


def merged_with_empty(column: Column, cells: Cells) -> list[str]:
    """A notice of `NA` among categories, where it may be North America as well as no answer."""
    names = [text for text in cells.texts if text.strip().upper() == "NA"]
    if not (column.categories and names):
        return []
    return [
        f"dataset: in {column.name}, {names[0]!r} is read as an empty cell, and so as one category "
        "with any others that are empty. If it is a name, spell it out."
    ]


def _holds_words(table: Table, name: str, cells: Cells, is_action: bool) -> bool:
    """Raises if a column has numbers in most cells, and something else in some."""
    counts = np.bincount(cells.labels + 1, minlength=len(cells.texts) + 1)
    keys = [key_of(text) for text in cells.texts]
    # Yes and no are numbers to observe, but an action is given back in its own words.
    is_word = np.array(
        [key != "" if is_action else isinstance(key, str) and key not in NO_NUMBER for key in keys],
        bool,
    )
    if not (words := counts[1:][is_word].sum()):
        return False
    is_like = is_word & [bool(_LIKE_A_NUMBER.fullmatch(str(key))) for key in keys]
    is_like &= [isinstance(key, str) for key in keys]
    alike = counts[1:][is_like].sum()
    if counts[0] + alike > words - alike:
        row = int(np.isin(cells.labels, np.flatnonzero(is_word)).argmax())
        raise table.error(
            row,
            f"{name} is {cells.texts[cells.labels[row]]!r:.80}, in a column that seems to hold "
            "numbers. Write plain numbers, with no unit. If these are names, list the column in "
            "columns.categorical.",
        )
    return True


def _categories(table: Table, name: str, cells: Cells, is_action: bool) -> tuple[Cell, ...]:
    """In an order that does not depend on the rows', each in its most common spelling."""
    counts = np.bincount(cells.labels + 1, minlength=len(cells.texts) + 1)[1:].tolist()
    texts = Counter[str]()
    for text, count in zip(cells.texts, counts, strict=True):
        texts[text] += count
    numbers, spellings = np.unique(cells.numbers[cells.labels < 0]), dict[str | float, Cell]()
    if (count := max(len(numbers), len(set(map(key_of, texts))))) > MAX_CATEGORIES:
        raise InputError(
            f"{name} has {count:,} categories, past the limit of {MAX_CATEGORIES:,}. If it names "
            "the episodes, set it as columns.episode. Otherwise group its values, or leave it out."
        )
    for text, _ in sorted((+texts).items(), key=lambda each: (-each[1], each[0])):
        flag = {"true": True, "false": False}.get(text.lower(), text)
        spellings.setdefault(key := key_of(text), None if key == "" else flag)
    for key in map(key_of, numbers.tolist()):
        spellings.setdefault(key, int(key) if (numbers % 1 == 0).all() else key)
    if is_action:
        spellings.pop("", None)
    return tuple(spellings[key] for key in sorted(spellings, key=lambda k: (isinstance(k, str), k)))
