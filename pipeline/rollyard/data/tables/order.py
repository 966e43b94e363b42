"""Which rows of a table make an episode, in what order, and a key for each episode.

A key is a hash that stays the same when the rows are shuffled, or when others are added.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from rollyard.data.columns import DONE, TERMINATED, TRUNCATED
from rollyard.data.episodes import end_flags, episode_spelling
from rollyard.data.sheet import Sheet
from rollyard.data.tables.table import Table
from rollyard.environment.spaces.layout import key_of

_NEARLY_ALL = 0.9


class Order(NamedTuple):
    rows: np.ndarray  # of the table, by episode and step
    ends: np.ndarray  # which of those end an episode
    terminated: np.ndarray
    keys: np.ndarray  # of each episode
    notices: list[str]


class _Rows(NamedTuple):
    """A column for each."""

    names: np.ndarray  # a hash of the episode's name, or 0 where it has none
    groups: np.ndarray  # the rows of an episode have the same name and the same group
    steps: np.ndarray  # NaN where no column has them
    terminated: np.ndarray
    is_over: np.ndarray
    has_flags: np.ndarray


def mixed(numbers: np.ndarray) -> np.ndarray:
    """A hash of each of some 64-bit numbers: the output function of SplitMix64."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(bits ^ bits >> np.uint64(31))


def row_hashes(*blocks: np.ndarray) -> np.ndarray:
    """Of the rows of some [rows, columns] arrays."""
    hashes = np.zeros(len(blocks[0]), np.uint64)
    for column in (column for block in blocks for column in block.T):
        numbers = np.nan_to_num(column, nan=-0.123456).astype(np.float32) + np.float32(0)
        hashes = mixed(hashes ^ numbers.view(np.uint32))
    return hashes


def order_of(table: Table, contents: np.ndarray) -> Order:
    """`contents` has a hash of each row."""
    notices: list[str] = []
    parts = [_rows_of(table, index, notices) for index in range(len(table.sheets))]
    names, groups, steps, terminated, is_over, has_flags = map(
        np.concatenate, zip(*parts, strict=True)
    )
    rows = np.lexsort((steps, groups, names))
    goes_on = (np.diff(names[rows]) == 0) & (np.diff(groups[rows]) == 0)
    _require_one_row_a_step(table, rows, goes_on, steps, is_over)
    notices += _gaps(table, rows, goes_on, steps)
    firsts = np.flatnonzero(np.append(True, ~goes_on))
    lengths = np.diff(firsts, append=len(rows))
    whole = np.add.reduceat(contents[rows], firsts)
    keys = np.where(names[rows[firsts]] == 0, _numbered(whole), names[rows[firsts]])
    by_key = np.lexsort((whole, keys))
    ends = np.zeros(len(rows), bool)
    ends[np.cumsum(lengths[by_key]) - 1] = True
    offsets = firsts[by_key] - (np.cumsum(lengths[by_key]) - lengths[by_key])
    rows = rows[np.arange(len(rows)) + offsets.repeat(lengths[by_key])]
    if table.settings.ends is None and lengths.max() > 1 and not has_flags.all():
        notices.append(
            "dataset: each episode is taken to end for good at its last row. If the logs only stop "
            "there, set columns.ends to truncated."
        )
    is_final = table.settings.ends != "truncated"
    terminated = np.where(has_flags[rows], terminated[rows], ends & is_final)
    return Order(rows, ends, terminated, keys[by_key], list(dict.fromkeys(notices)))


def _numbered(hashes: np.ndarray) -> np.ndarray:
    """Equal episodes get different keys, or a table of few distinct rows could not be split."""
    order = np.argsort(hashes, kind="stable")
    places = np.arange(len(hashes))
    is_new = np.append(True, np.diff(hashes[order]) != 0)
    repeats = np.empty_like(places)
    repeats[order] = places - np.maximum.accumulate(np.where(is_new, places, 0))
    return mixed(hashes + mixed(repeats))


def _rows_of(table: Table, index: int, notices: list[str]) -> _Rows:
    sheet, first = table.sheets[index], int(table.starts[index])
    terminated = is_over = np.zeros(sheet.size, bool)
    if (name := table.name_in(sheet, "terminated")) is not None:
        terminated = is_over = sheet.flags(name, may_be_empty=True)
    elif any(sheet.find(usual) is not None for usual in (*TERMINATED, *DONE)):
        name, (terminated, is_over) = "terminated", end_flags(sheet, table.settings.ends)
    else:
        for usual in TRUNCATED:  # it says no more than that an episode's rows end
            sheet.find(usual)
    steps = np.full(sheet.size, np.nan)
    if (step := table.name_in(sheet, "step")) is not None:
        steps = _steps_in(sheet, step)
    names, groups = np.zeros(sheet.size, np.uint64), first + np.arange(sheet.size)
    if (episode := table.name_in(sheet, "episode")) is not None:
        names = _names_in(sheet, episode, notices)
        # `record` numbers the episodes of each file anew, while a patient is the same in all.
        groups[:] = 0 if table.settings.episode else index
    elif name is not None and is_over.any():
        starts = is_over[:-1] | (np.diff(steps) < 0)
        groups = first + np.cumsum(np.append(0, starts))
        if not starts.all():
            notices.append(
                f"dataset: {sheet.file} has no column of episodes, so its rows are read in order, "
                f"as {starts.sum() + 1:,} episodes by their ends."
            )
    else:
        notices.append(
            "dataset: each row is read as an episode of one step. If a decision has an effect on "
            "later rows, set columns.episode to the column that they share."
        )
    return _Rows(names, groups, steps, terminated, is_over, np.full(sheet.size, name is not None))


def _steps_in(sheet: Sheet, name: str) -> np.ndarray:
    cells = sheet.cells(name)
    steps = cells.numbers.copy()
    if np.isnan(steps).all():
        import pandas as pd  # slow to import

        times = pd.to_datetime(cells.texts, format="ISO8601", errors="coerce", utc=True)
        steps = (times - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy()[cells.labels]
    sheet.require(name, np.isfinite(steps), "a number, or in all rows a date such as 2026-03-31")
    return steps


def _names_in(sheet: Sheet, name: str, notices: list[str]) -> np.ndarray:
    """Hashes, from the text of the cells, since an id may have more digits than a float."""
    labels, names = sheet.labels(name)
    sheet.require(name, np.array([key_of(each) != "" for each in names])[labels], "a name")
    spellings = [each if _is_plain(each) else episode_spelling(each) for each in names]
    if len(first_of := dict(zip(spellings, names, strict=True))) < len(names):
        one, other = next(
            (a, first_of[s]) for a, s in zip(names, spellings, strict=True) if first_of[s] != a
        )
        notices.append(
            f"dataset: {sheet.file} names an episode in more than one way, such as {one!r:.80} and "
            f"{other!r:.80}. Those are read as one."
        )
    digests = b"".join(hashlib.blake2b(each.encode(), digest_size=8).digest() for each in spellings)
    return np.frombuffer(digests, "<u8")[labels]


def _is_plain(name: str) -> bool:
    return name.isdecimal() and name[0] != "0"


def _require_one_row_a_step(
    table: Table, rows: np.ndarray, goes_on: np.ndarray, steps: np.ndarray, is_over: np.ndarray
) -> None:
    if (repeats := goes_on & (np.diff(steps[rows]) == 0)).any():
        before, row = rows[repeats.argmax() :][:2]
        raise table.error(
            row,
            f"its episode already has this step, in {table.place(before)}. Keep one of the two.",
        )
    if (is_past_end := goes_on & is_over[rows[:-1]]).any():
        before, row = rows[is_past_end.argmax() :][:2]
        raise table.error(
            row,
            f"its episode has ended in {table.place(before)}. Give each episode a name of its own, "
            "and put its rows in order or set columns.step.",
        )


def _gaps(table: Table, rows: np.ndarray, goes_on: np.ndarray, steps: np.ndarray) -> list[str]:
    """Where nearly all steps are evenly spaced, a gap is a missing or a misnamed row."""
    spacings = np.diff(steps[rows])[goes_on]
    if not len(spacings):
        return []
    if np.isnan(spacings).any():
        return ["dataset: no column counts the steps, so an episode's rows are taken in order."]
    is_gap = ~np.isclose(spacings, np.median(spacings))
    if not 0 < is_gap.mean() < 1 - _NEARLY_ALL:
        return []
    row = rows[1:][goes_on][is_gap.argmax()]
    return [
        f"dataset: {is_gap.sum():,} of the rows do not follow their episode's last step at the "
        f"usual distance, such as {table.place(row)}. A row may be missing, or have a wrong name."
    ]
