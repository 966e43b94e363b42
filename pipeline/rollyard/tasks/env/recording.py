"""The Parquet file that `rollyard record` writes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from rollyard.core.errors import InputError
from rollyard.data.columns import FORMAT_VERSION, VERSION_KEY

FILE_NAME = "episodes.parquet"


@dataclass(frozen=True)
class Recording:
    """With several agents, `agents` names those whose steps it holds."""

    file: Path
    episodes: int
    steps: int
    return_mean: float
    agents: tuple[str, ...] = ()


@contextlib.contextmanager
def writing_into(folder: Path) -> Iterator[Callable[[pa.Table], None]]:
    """Yields a function that appends a table. The file appears whole, or not at all."""
    file, draft = folder / FILE_NAME, folder / f".{FILE_NAME}.draft"
    if file.exists():
        raise InputError(f"output: {file} exists. Name another folder, such as one inside this.")
    writers: list[parquet.ParquetWriter] = []

    def append(table: pa.Table) -> None:
        table = table.replace_schema_metadata({VERSION_KEY: str(FORMAT_VERSION)})
        if not writers:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(draft.unlink, missing_ok=True)
            writers.append(stack.enter_context(parquet.ParquetWriter(draft, table.schema)))
        writers[0].write_table(table)

    try:
        with contextlib.ExitStack() as stack:
            yield append
            writers[0].close()
            draft.replace(file)
    except OSError as error:
        raise InputError(f"output: cannot write {file}: {error.strerror or error}.") from None
