"""One file's columns, found by name and read as numbers, with errors that name the row."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollyard.datasets.columns import loosely
from rollyard.errors import InputError

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_ACCOUNTANTS_MINUS = r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$"


def _pattern(decimal: str, grouping: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$"


# By decimal mark: what may stand between thousands.
_GROUPING = {".": ", '", ",": ". '"}
_NUMBER = {mark: _pattern(mark, grouping) for mark, grouping in _GROUPING.items()}


class Sheet:
    """`places` numbers its rows as the user sees them, by `unit`: "line" or "row"."""

    def __init__(self, file: Path, table: pa.Table, places: Sequence[int], unit: str) -> None:
        self.file, self.names, self.size = file, table.column_names, table.num_rows
        self._table, self._places, self._unit = table, places, unit
        self._loose: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._loose.setdefault(loosely(name), []).append(index)
        self.used: set[int] = set()

    def find(self, name: str) -> int | None:
        """One number may also be written as the first of a list."""
        key = loosely(name)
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

    def labels(self, name: str) -> np.ndarray:
        """A number for each distinct value, in the order of their first rows."""
        text = _plain(self._table.column(self.find(name)).cast(pa.string()))
        self.require(name, ~np.isin(text.to_numpy(), ("", "nan")), "its number or its name")
        labels: np.ndarray = text.combine_chunks().dictionary_encode().indices.to_numpy()
        return labels

    def numbers(self, name: str) -> np.ndarray:
        """As float64, and NaN for whatever is no number."""
        column = self._table.column(self.find(name))
        if pa.types.is_string(column.type):
            text = _plain(column)
            for word, digit in _WORDS.items():
                text = pc.if_else(pc.equal(text, word), digit, text)
            mark = self._decimal_mark
            text = pc.if_else(pc.match_substring_regex(text, _NUMBER[mark]), text, None)
            text = pc.replace_substring_regex(text, f"[{_GROUPING[mark]}]", "")
            column = pc.replace_substring(text, mark, ".")
        try:
            values: np.ndarray = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            raise InputError(f"{self.file}: {name} holds {column.type}, not numbers.") from None
        return values

    @cached_property
    def _decimal_mark(self) -> str:
        """Of the columns found so far. A cell such as 0,5 settles it, and one such as 1,234 not."""
        votes, doubt = dict.fromkeys(_NUMBER, 0), None
        for index in sorted(self.used):
            column = self._table.column(index)
            if not pa.types.is_string(column.type) or loosely(self.names[index]) == "episode":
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
