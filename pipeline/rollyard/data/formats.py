"""A Parquet or a CSV file as a sheet."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from rollyard.config.places import PARQUET_SUFFIXES
from rollyard.core.errors import InputError
from rollyard.data.columns import (
    DONE,
    FORMAT_VERSION,
    REWARD,
    TERMINATED,
    VERSION_KEY,
    loosely,
    may_hold_arrays,
)
from rollyard.data.csv_rows import CsvRows
from rollyard.data.sheet import NUMBER, NamedColumn, Sheet
from rollyard.storage import migrations

MAX_CSV_BYTES = 2**28

_CHUNK = 10_000  # rows


def read_sheet(file: Path, most_rows: int, own_names: Sequence[str] | None = None) -> Sheet | None:
    """Returns None if the file has more than `most_rows` rows.

    With `own_names`, it may name its columns in any way, and some of them are expected to be those.
    """
    try:
        with file.open("rb") as stream:
            is_parquet = stream.read(4) == b"PAR1" or file.suffix.lower() in PARQUET_SUFFIXES
        return (
            _read_parquet(file, most_rows) if is_parquet else _read_csv(file, most_rows, own_names)
        )
    except (OSError, pa.ArrowException, csv.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{file} cannot be read ({reason}). Save or copy it again.") from None


def _read_parquet(file: Path, most_rows: int) -> Sheet | None:
    with parquet.ParquetFile(file) as opened:
        version = int((opened.schema_arrow.metadata or {}).get(VERSION_KEY, 0))
        migrations.require_known_version(version, FORMAT_VERSION, file)
        if opened.metadata.num_rows > most_rows:
            return None
        table = opened.read()
    named = zip(table.column_names, table.columns, strict=True)
    parts = [part for name, column in named for part in _flat(name, column)]
    return Sheet(file, parts, range(1, table.num_rows + 1), "row")


def _flat(name: str, column: pa.ChunkedArray) -> Iterator[NamedColumn]:
    """A column for each field of a struct, and for each element of a list, however nested.

    None stands for a column of lists or maps that no observation, action or mask could be.
    """
    if pa.types.is_struct(column.type):
        for field, part in zip(column.type, column.flatten(), strict=True):
            yield from _flat(f"{name}.{field.name}", part)
    elif isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        if not may_hold_arrays(name):
            yield name, None
        else:
            elements: list[NamedColumn] = []
            for index in range(pc.max(pc.list_value_length(column)).as_py() or 0):
                one = pc.list_slice(column, index, index + 1, return_fixed_size_list=True)
                elements += _flat(name, pc.list_element(one, 0))
            yield from ((f"{name}_{index}", each) for index, (_, each) in enumerate(elements))
    elif pa.types.is_nested(column.type):
        yield name, None
    elif pa.types.is_dictionary(column.type):
        yield from _flat(name, column.cast(column.type.value_type))
    else:
        is_text = pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type)
        yield name, column.cast(pa.string()) if is_text else column


def _read_csv(file: Path, most_rows: int, own_names: Sequence[str] | None) -> Sheet | None:
    if file.stat().st_size > MAX_CSV_BYTES:
        raise InputError(
            f"{file} is past the limit of {MAX_CSV_BYTES // 2**20} MiB for a CSV file. Split it "
            "between episodes, or save it as Parquet."
        )
    if (text := charset_normalizer.from_path(file).best()) is None:
        raise InputError(f"{file} is neither text nor Parquet. Save it as CSV or Parquet.")
    names = {"episode", *REWARD, *TERMINATED, *DONE, *map(loosely, own_names or ())}
    example = "episode,obs_0,obs_1,action,reward,terminated" if own_names is None else None
    rows = CsvRows(str(file), io.StringIO(str(text), newline=None), names, loosely, example)
    header, places, chunks, remaining = rows.header, list[int](), [], iter(rows)
    for number, cells in enumerate(rows.above_header, 1):
        row = dict(zip(map(loosely, header), cells, strict=False))
        wanted = (row.get(name, "") for name in (*REWARD, *map(loosely, own_names or ())))
        has_number = any(re.match(NUMBER, cell.strip(" []").lower()) for cell in wanted)
        if len(cells) == len(header) and has_number:
            raise InputError(
                f"{file}, line {number}: this row stands above the names of the columns, which "
                f"are on line {rows.header_line}. Move the names to the top."
            )
    while chunk := dict(itertools.islice(remaining, _CHUNK)):
        places += chunk
        if len(places) > most_rows:
            return None
        padded = (
            cells[: len(header)] + [""] * (len(header) - len(cells)) for cells in chunk.values()
        )
        chunks.append([pa.array(column, pa.string()) for column in zip(*padded, strict=True)])
    columns = [pa.chunked_array([c[i] for c in chunks], pa.string()) for i in range(len(header))]
    return Sheet(file, list(zip(header, columns, strict=True)), places, "line")
