"""A JSON Lines, JSON, CSV or Parquet file of text as records, each with its place in the file."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from rollyard.core.errors import InputError

MAX_BYTES, MAX_ROWS = 2**30, 2_000_000

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # lines


class Record(NamedTuple):
    place: str  # such as "prompts.jsonl, line 3"
    columns: dict[str, Any]


def read_records(file: Path, known: Collection[str]) -> list[Record]:
    """The `known` names of columns may be written in any case, and with spaces around them."""
    readers = {
        **dict.fromkeys((".jsonl", ".ndjson", ".json"), _of_json),
        **dict.fromkeys((".csv", ".tsv"), _of_csv),
        **dict.fromkeys((".parquet", ".pq"), _of_parquet),
    }
    if not file.is_file():
        raise InputError(
            f"There is no file {file}. In an experiment file the path starts from that file's "
            "folder; elsewhere from the current folder."
        )
    if file.suffix.lower() not in readers:
        raise InputError(f"{file} must end in .jsonl, .json, .csv, .tsv or .parquet.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is past the limit of {MAX_BYTES // 2**30} GiB. Use a part of it.")
    try:
        rows = list(itertools.islice(readers[file.suffix.lower()](file, known), MAX_ROWS + 1))
    except (OSError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{file} cannot be read ({reason}). Save or copy it again.") from None
    if not rows:
        raise InputError(f"{file} has no rows.")
    if len(rows) > MAX_ROWS:
        raise _too_many_rows(file)
    return [_record(f"{file}, {place}", row, known) for place, row in rows]


def find_header(
    lines: Sequence[str], names: Collection[str], spelled: Callable[[str], str]
) -> tuple[int, str] | None:
    """The line of a CSV file and the delimiter that give the most of `names`, if any gives one."""

    def matches(candidate: tuple[int, str]) -> int:
        index, delimiter = candidate
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True), [])
        return len(set(names) & set(map(spelled, cells)))

    candidates = itertools.product(range(min(len(lines), _HEADER_WITHIN)), _DELIMITERS)
    best = max(candidates, key=matches, default=None)
    return best if best is not None and matches(best) else None


def _record(place: str, row: Any, known: Collection[str]) -> Record:
    if not isinstance(row, dict):
        raise InputError(f'{place}: expected an object, such as {{"prompt": "..."}}: {row!r:.80}')
    columns = {_plain(name) if _plain(name) in known else name: row[name] for name in row}
    if len(columns) < len(row):
        raise InputError(f"{place}: two columns have the same name. Keep one.")
    return Record(place, columns)


def _plain(name: str) -> str:
    return name.strip().lower()


def _too_many_rows(file: Path) -> InputError:
    return InputError(f"{file} is past the limit of {MAX_ROWS:,} rows. Use a part of it.")


def _text_of(file: Path) -> str:
    """Only Unicode is read, since a wrong guess at a code page would be learned as it is."""
    found = charset_normalizer.from_path(file, cp_isolation=["utf_8", "utf_16"], threshold=1e9)
    if (text := found.best()) is None:
        raise InputError(f"{file} is not in UTF-8. Save it as that; Excel calls it CSV UTF-8.")
    return io.StringIO(str(text), newline=None).read().removeprefix("\N{BYTE ORDER MARK}")


def _of_json(file: Path, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Objects one after the other, or in one list. Either may go by either suffix."""
    text, decoder, gap = _text_of(file), json.JSONDecoder(), re.compile(r"[\s,]*")
    is_list = text.lstrip().startswith("[") and text.rstrip().endswith("]")
    at, end = (text.index("[") + 1, text.rindex("]")) if is_list else (0, len(text))
    line, counted = 1, 0
    while (skipped := gap.match(text, at, end)) and (start := skipped.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}, line {line}: this row is not valid JSON: {error}.") from None
        yield f"line {line}", row


def _of_csv(file: Path, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(_text_of(file)).readlines()

    if (found := find_header(lines, known, _plain)) is None:
        raise InputError(f"{file} has no line that names its columns, such as `prompt,answer`.")
    start, delimiter = found
    header = next(csv.reader([lines[start]], delimiter=delimiter, skipinitialspace=True))
    # A completion may start with a space, so spaces are dropped only where the header has them too.
    is_spaced = f"{delimiter} " in lines[start]
    rest = lines[start + 1 :]
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header = [name.strip() for name in header]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{file} has two columns named {repeated[0]}. Keep one.")
    while True:
        place = f"line {start + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f'{file}, {place}: {error}. Put a cell that holds " in quotes, and double that.'
            ) from None
        if cells is None:
            return
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{file}, {place}: there are {len(cells)} cells under {len(header)} names. Put "
                f"quotes around a cell that holds {delimiter!r}."
            )
        if "".join(cells).strip() and [cell.strip() for cell in cells] != header:
            yield place, {n: _cell(cell) for n, cell in zip(header, cells, strict=False) if n}


def _cell(text: str) -> Any:
    """A conversation is in a cell as JSON, or as pandas prints it."""
    if re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", text):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                return parse(text.strip())
    return text


def _of_parquet(file: Path, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa  # slow to import
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file) as opened:
            if opened.metadata.num_rows > MAX_ROWS:
                raise _too_many_rows(file)
            rows = opened.read().to_pylist()
    except pa.ArrowException as error:
        raise OSError(str(error)) from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
