"""One file's columns, found by name and read as numbers, with errors that name the row."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollyard.core.errors import InputError
from rollyard.data.columns import REWARD, loosely, may_hold_arrays

_MINUS = "\N{MINUS SIGN}"  # as spreadsheets write it in some languages
NUMBER = rf"^[-+{_MINUS}]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?$"
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# How a list, an array, a tensor or a tuple starts in print. `(5)` is none: in accounts it is -5.
_PRINTED_ARRAY = r"^\s*(\[|(array|tensor)\(|\(.*,[\s)])"
_AROUND_THE_NUMBERS = re.compile(r"(dtype|device|shape)=(\(.*?\)|[^,)]*)|[\w.]+\(|[\[\](),]")

NamedColumn = tuple[str, pa.ChunkedArray | None]


class Cells(NamedTuple):
    """A column that may hold numbers and text. A flag such as `yes` is both."""

    numbers: np.ndarray  # NaN where a cell is none
    labels: np.ndarray  # each cell's index in `texts`, or -1 for a plain number
    texts: list[str]

    @classmethod
    def joined(cls, parts: "Sequence[Cells]") -> "Cells":
        firsts = np.cumsum([0, *(len(part.texts) for part in parts)])
        labels = [
            np.where(p.labels < 0, -1, p.labels + n) for p, n in zip(parts, firsts, strict=False)
        ]
        texts = [text for part in parts for text in part.texts]
        return cls(np.concatenate([part.numbers for part in parts]), np.concatenate(labels), texts)


class Sheet:
    """`places` numbers its rows as the user sees them, by `unit`: "line" or "row".

    A column is None if it holds no plain values, and `lists` names those. A served log has
    `declared` its columns, under the keys of the setting `columns`.
    """

    def __init__(
        self, file: Path, columns: Sequence[NamedColumn], places: Sequence[object], unit: str
    ) -> None:
        self.lists = [name for name, column in columns if column is None]
        self.file, self.size, self.notices = file, len(places), list[str]()
        self._places, self._unit, self.declared = places, unit, dict[str, Any]()
        self._printed: set[str] = set()  # columns from printed arrays, which have decimal points
        self._cut_short: dict[str, int] = {}  # the first row of each column that holds "..."
        plain = (each for each in columns if each[1] is not None)
        parts = [part for name, column in plain for part in self._spread(name, column)]
        self.names, self._columns = [name for name, _ in parts], [column for _, column in parts]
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
        matches = self._loose.get(key) or self._loose.get(f"{key}_0", [])
        if len(matches) > 1:
            matches = [index for index in matches if self.names[index].strip() == name] or matches
        if len(matches) > 1:
            raise InputError(f"{self.file} has {len(matches)} columns named {name}. Keep one.")
        self.used.update(matches)
        return matches[0] if matches else None

    def place(self, row: int) -> str:
        return f"{self._unit} {self._places[row]}"

    def error(self, row: int, text: str) -> InputError:
        return InputError(f"{self.file}, {self.place(row)}: {text}")

    def require(self, name: str, fits: np.ndarray, expected: str) -> None:
        if not fits.all():
            row = int(fits.argmin())
            value = self._columns[self._index_of(name)][row].as_py()
            shown = "empty" if value is None or not str(value).strip() else f"{value!r:.80}"
            raise self.error(row, f"{name} is {shown}, and must be {expected}.")

    def is_blank(self, index: int) -> bool:
        return self.labels_at(index)[1] == [""]

    def labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        """`labels_at` for a column in which no cell may be empty."""
        labels, values = self.labels_at(self._index_of(name))
        self.require(name, ~np.isin(values, ("", "nan"))[labels], "its number or its name")
        return labels, values

    def labels_at(self, index: int) -> tuple[np.ndarray, list[str]]:
        """Each row's index among the distinct values, and those in order of appearance."""
        try:
            text = _plain(self._columns[index].cast(pa.string()))
        except pa.ArrowException:  # bytes that are no text
            text = pa.chunked_array([list(map(str, self._columns[index].to_pylist()))])
        encoded = text.combine_chunks().dictionary_encode()
        return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()

    def flags(self, name: str, may_be_empty: bool = False) -> np.ndarray:
        values = self.numbers(name)
        fits = (values == 0) | (values == 1)
        if may_be_empty:
            labels, texts = self.labels_at(self._index_of(name))
            fits |= np.isin(texts, ("", "nan"))[labels]
        self.require(name, fits, "true or false, or 1 or 0")
        flags: np.ndarray = values == 1
        return flags

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN for any cell that is not a number."""
        return self.numbers_at(self._index_of(name))

    def numbers_at(self, index: int) -> np.ndarray:
        column, name = self._columns[index], self.names[index]
        if pa.types.is_string(column.type):
            text = _plain(column)
            for word, digit in _WORDS.items():
                text = pc.if_else(pc.equal(text, word), digit, text)
            text = pc.if_else(pc.match_substring_regex(text, NUMBER), text, None)
            column = pc.replace_substring(text, ",", ".")
        try:
            values: np.ndarray = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            raise InputError(f"{self.file}: {name} holds {column.type}, not numbers.") from None
        return values

    def cells(self, name: str) -> Cells:
        index = self._index_of(name)
        column = self._columns[index]
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            numbers = self.numbers_at(index)
            return Cells(numbers, np.where(np.isnan(numbers), 0, -1), [""])
        try:
            self._columns[index] = column = column.cast(pa.string())
        except pa.ArrowException:
            raise InputError(f"{self.file}: {name} holds {column.type}, and no text.") from None
        is_number = pc.match_substring_regex(_plain(column), NUMBER)
        texts = pc.if_else(is_number, None, pc.utf8_trim_whitespace(column.fill_null("")))
        encoded = texts.combine_chunks().dictionary_encode()
        labels = encoded.indices.fill_null(-1).to_numpy()
        return Cells(self.numbers_at(index), labels, encoded.dictionary.to_pylist())

    def _index_of(self, name: str) -> int:
        index = self.find(name)
        assert index is not None
        return index

    def _spread(self, name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
        """A column for each element where the cells are printed arrays, as pandas saves them."""
        is_reward = loosely(name) in REWARD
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

    def require_one_decimal_mark(self, names: Sequence[str] | None = None) -> None:
        """Raise if a comma could separate thousands, by default in any column found so far."""
        first: dict[str, tuple[int, str, str]] = {}  # the row, name and text of a cell of each form
        for index in sorted(self.used if names is None else map(self._index_of, names)):
            column, name = self._columns[index], self.names[index]
            is_text = pa.types.is_string(column.type)
            if not is_text or name in self._printed or loosely(name) == "episode":
                continue
            text = _plain(column)
            has_comma, is_doubtful, has_point = (
                pc.match_substring_regex(text, pattern).to_numpy()
                for pattern in (r"^[-+]?\d*,\d+", r"^[-+]?[1-9]\d{0,2},\d{3}$", r"\d\.\d")
            )
            forms = {
                "comma": has_comma,
                "decimal comma": has_comma & ~is_doubtful,
                "point": has_point,
            }
            for form, cells in forms.items():
                if cells.any():
                    first.setdefault(form, (row := int(cells.argmax()), name, text[row].as_py()))
        if "comma" in first and ("point" in first or "decimal comma" not in first):
            row, name, cell = first["comma"]
            raise self.error(
                row,
                f"{name} is {cell}, whose comma may mark decimals or thousands. Save the file with "
                "one decimal mark, and no separator of thousands.",
            )


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(column.fill_null("")))
    return pc.replace_substring(text, _MINUS, "-")
