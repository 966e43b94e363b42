"""One file's columns, found by name and read as numbers, with errors that name the row."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollyard.datasets.columns import loosely, may_hold_arrays
from rollyard.errors import InputError

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_ACCOUNTANTS_MINUS = r"^(?:\(([\d.,]*[\d.])\)|([\d.,]+)-)$"
# How a list, an array, a tensor or a tuple starts in print. `(5)` is an accountant's -5.
_PRINTED_ARRAY = r"^\s*(\[|(array|tensor)\(|\(.*,[\s)])"
_AROUND_THE_NUMBERS = re.compile(r"(dtype|device|shape)=(\(.*?\)|[^,)]*)|[\w.]+\(|[\[\](),]")


def _pattern(decimal: str, grouping: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$"


# By decimal mark: what may stand between thousands.
_GROUPING = {".": ", '", ",": ". '"}
_NUMBER = {mark: _pattern(mark, grouping) for mark, grouping in _GROUPING.items()}


class Sheet:
    """`places` numbers its rows as the user sees them, by `unit`: "line" or "row"."""

    def __init__(self, file: Path, table: pa.Table, places: Sequence[int], unit: str) -> None:
        self.file, self.size, self.notices = file, table.num_rows, list[str]()
        self._places, self._unit = places, unit
        self._printed: set[str] = set()  # columns from printed arrays, which have decimal points
        self._cut_short: dict[str, int] = {}  # the first row of each column that holds "..."
        named = zip(table.column_names, table.columns, strict=True)
        parts = [part for name, column in named for part in self._spread(name, column)]
        self.names = [name for name, _ in parts]
        self._table = pa.table([column for _, column in parts], self.names)
        self._loose: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._loose.setdefault(loosely(name), []).append(index)
        self.used: set[int] = set()

    def find(self, name: str) -> int | None:
        """One number may also be written as the first of a list."""
        key = loosely(name)
        if (stem := re.sub(r"_\d+$", "", key)) in self._cut_short:
            raise self.error(
                self._cut_short[stem],
                f'{stem} holds "...", so it was saved with most of its numbers left out. Save the '
                "log as Parquet, or with a column for each number.",
            )
        found = self._loose.get(key) or self._loose.get(f"{key}_0", [])
        if len(found) > 1:
            found = [index for index in found if self.names[index].strip() == name] or found
        if len(found) > 1:
            raise InputError(f"{self.file} has {len(found)} columns named {name}. Keep one.")
        self.used.update(found)
        return found[0] if found else None

    def place(self, row: int) -> str:
        return f"{self._unit} {self._places[row]}"

    def error(self, row: int, text: str) -> InputError:
        return InputError(f"{self.file}, {self.place(row)}: {text}")

    def require(self, name: str, fits: np.ndarray, expected: str) -> None:
        for row in np.flatnonzero(~fits)[:1].tolist():
            value = self._table.column(self.find(name))[row].as_py()
            shown = "empty" if value is None or not str(value).strip() else f"{value!r:.80}"
            raise self.error(row, f"{name} is {shown}, and must be {expected}.")

    def labels(self, name: str, may_be_empty: bool = False) -> np.ndarray:
        """A number for each distinct value, in the order of their first rows."""
        text = _plain(self._table.column(self.find(name)).cast(pa.string()))
        if not may_be_empty:
            self.require(name, ~np.isin(text.to_numpy(), ("", "nan")), "its number or its name")
        labels: np.ndarray = text.combine_chunks().dictionary_encode().indices.to_numpy()
        return labels

    def numbers(self, name: str) -> np.ndarray:
        """As float64, and NaN for whatever is no number."""
        index = self.find(name)
        assert index is not None
        column = self._table.column(index)
        if pa.types.is_string(column.type):
            text = _plain(column)
            for word, digit in _WORDS.items():
                text = pc.if_else(pc.equal(text, word), digit, text)
            mark = "." if self.names[index] in self._printed else self._decimal_mark
            text = pc.if_else(pc.match_substring_regex(text, _NUMBER[mark]), text, None)
            text = pc.replace_substring_regex(text, f"[{_GROUPING[mark]}]", "")
            column = pc.replace_substring(text, mark, ".")
        try:
            values: np.ndarray = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            raise InputError(f"{self.file}: {name} holds {column.type}, not numbers.") from None
        return values

    def _spread(self, name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
        """A column for each element where the cells are printed arrays, as pandas saves them."""
        is_reward = loosely(name) == "reward"
        if not (
            (is_reward or may_hold_arrays(name))
            and pa.types.is_string(column.type)
            and pc.any(pc.match_substring_regex(column, _PRINTED_ARRAY)).as_py()
        ):
            yield name, column
            return
        cells = column.fill_null("").to_pylist()
        rows = [_AROUND_THE_NUMBERS.sub(" ", cell).split() for cell in cells]
        cut_short = next((row for row, elements in enumerate(rows) if "..." in elements), None)
        if cut_short is not None:
            self._cut_short[loosely(name)] = cut_short
        if cut_short is not None or (is_reward and max(map(len, rows)) > 1):
            yield name, column  # which is an error only if the column is needed
            return
        for index in range(max(map(len, rows))):
            self._printed.add(f"{name}_{index}")
            elements = [row[index] if index < len(row) else "" for row in rows]
            yield f"{name}_{index}", pa.chunked_array([elements], pa.string())

    @cached_property
    def _decimal_mark(self) -> str:
        """Of the columns found so far. A cell such as 0,5 settles it, and one such as 1,234 not."""
        votes, doubt = dict.fromkeys(_NUMBER, 0), None
        for index in sorted(self.used):
            column = self._table.column(index)
            is_typed = pa.types.is_string(column.type) and self.names[index] not in self._printed
            if not is_typed or loosely(self.names[index]) == "episode":
                continue
            text = _plain(column)
            point, comma = (pc.match_substring_regex(text, _NUMBER[m]).to_numpy() for m in ".,")
            votes["."] += int((point & ~comma).sum())
            votes[","] += int((comma & ~point).sum())
            for row in np.flatnonzero(point & comma & pc.match_substring(text, ",").to_numpy())[:1]:
                doubt = doubt or (int(row), self.names[index], text[row])
        if doubt and not any(votes.values()):
            raise self.error(
                doubt[0],
                f"{doubt[1]} is {doubt[2]}, whose comma may mark decimals or thousands. Save the "
                "file with decimal points and no separator of thousands.",
            )
        return max(votes, key=votes.__getitem__)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = column.fill_null("")
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.utf8_normalize(text, "NFKC")
        for typed, plain in (("[\u2212\u2013]", "-"), ("\u2019", "'"), ("[\u200b\ufeff]", "")):
            text = pc.replace_substring_regex(text, typed, plain)
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    return pc.replace_substring_regex(text, _ACCOUNTANTS_MINUS, r"-\1\2")
