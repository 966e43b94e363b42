"""The rows of a dataset one at a time, each with its place.

Parquet, saved folders and the Hub are read by `datasets`. Its readers of JSON and CSV are not used,
since they change values: "2020-01-01" becomes a time, "5" a number, and decimals are rounded.
"""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec

from rollyard.core.errors import InputError
from rollyard.data.csv_rows import CsvRows
from rollyard.data.language import sources
from rollyard.data.language.sources import Part

MAX_ROWS, MAX_ROW_CHARACTERS = 2_000_000, 2**26

_CHUNK = 2**20
_GAP = re.compile(r"[\s,]*")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean|count)\W*", re.IGNORECASE)


def read_records(
    part: Part, names: Collection[str], needs_one: bool = True
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place and columns. A CSV file's header is the line with the most of `names`.

    Unless it `needs_one` of those, it may be the first line with the most cells.
    """
    with _explained(part):
        if part.kind == "arrow":
            rows = _arrow_rows(part)
        else:
            rows = _csv_rows(part, names, needs_one) if part.kind == "csv" else _json_rows(part)
        for place, row in rows:
            if not isinstance(row, dict):
                raise InputError(
                    f'{part}, {place}: expected an object, such as {{"prompt": "..."}}: {row!r:.80}'
                )
            yield f"{part}, {place}", row


def require_few_enough_rows(parts: Iterable[Part]) -> None:
    """The rows are counted without being parsed, so that a refusal is quick."""
    total = 0
    for part in parts:
        with _explained(part):
            total += _quick_count(part)
        if total > MAX_ROWS:
            raise too_many_rows(part)


def too_many_rows(part: Part) -> InputError:
    return InputError(f"With {part} it passes the limit of {MAX_ROWS:,} rows. Use a part of it.")


@contextlib.contextmanager
def _explained(part: Part) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{part} is not in UTF-8. Save it as that; Excel calls it CSV UTF-8."
        ) from None
    except (OSError, EOFError, ValueError, csv.Error) as error:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"{part} cannot be read ({reason:.300}).") from None


def _quick_count(part: Part) -> int:
    """The count may be too low, as for a list of objects in one line. Reading counts them again."""
    if part.kind == "arrow":
        return sources.row_count(part)
    with _opened(Path(part.name)) as stream:
        if part.kind == "json":
            return sum(line[0] == "{" for line in itertools.islice(stream, 3 * MAX_ROWS))
        # The delimiter is not yet known, so a line's end is inside a cell if a quote is open.
        count, is_quoted = -1, False
        for line in itertools.islice(stream, 3 * MAX_ROWS):
            is_quoted ^= line.count('"') % 2 == 1
            count += not is_quoted and len(line) > 1
        return count


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[IO[str]]:
    """Only Unicode is read, since a wrong guess at a code page would be learned as it is."""
    with fsspec.filesystem("file").open(str(file), compression="infer") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        yield io.TextIOWrapper(raw, encoding)


def _json_rows(part: Part) -> Iterator[tuple[str, Any]]:
    """Objects one after the other, or in one list. Either may go by either suffix."""
    decoder, line = json.JSONDecoder(), 1
    with _opened(Path(part.name)) as stream:
        text = stream.read(_CHUNK)
        is_list = text.lstrip().startswith("[")
        at = counted = text.index("[") + 1 if is_list else 0
        line += text.count("\n", 0, at)
        while True:
            at = _GAP.match(text, at).end()  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if is_list and text.startswith("]", at):
                at, is_list = at + 1, False
                continue
            try:
                row, at = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                rest = text[at:]  # the row may go on in what has not been read yet
                more = stream.read(max(_CHUNK, len(rest))) if len(rest) < MAX_ROW_CHARACTERS else ""
                if more:
                    text, at, counted = rest + more, 0, 0
                    continue
                if not (rest or is_list):
                    return
                reason = getattr(error, "msg", error) if rest else "the list is not closed"
                raise InputError(
                    f"{part}, line {line}: this row is not valid JSON: {reason}."
                ) from None
            yield f"line {line}", row


def _csv_rows(part: Part, names: Collection[str], needs_one: bool) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _opened(Path(part.name)) as stream:
        example = "prompt,answer" if needs_one else None
        rows = CsvRows(str(part), stream, names, str.lower, example, is_prose=True)
        header, line, cells = rows.header, 0, list[str]()
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{part} has two columns named {repeated[0]}. Keep one.")
        for line, cells in rows:
            yield f"line {line}", {k: cell for k, cell in zip(header, cells, strict=False) if k}
    words = [cell.strip() for cell in cells if any(map(str.isalpha, cell))]
    if len(words) == 1 and _TOTAL.fullmatch(words[0]):
        raise InputError(
            f"{part}, line {line}: the last row is labelled {words[0]!r}, as a sheet's totals are. "
            "Remove it. If it is an example, move it further up."
        )


def _arrow_rows(part: Part) -> Iterator[tuple[str, Any]]:
    for number, row in enumerate(sources.opened(part), 1):
        yield f"row {number}", {name: _without_gaps(value) for name, value in row.items()}


def _without_gaps(value: Any) -> Any:
    """Arrow gives each struct of a column every key that any of them has, with nulls."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value
