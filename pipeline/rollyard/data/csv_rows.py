"""The rows of a CSV file as people save it, one at a time and each with its line.

`pyarrow.csv` is not used: it refuses short rows and a space before a quote, accepts a quote that is
never closed, and counts rows where a user needs lines.
"""

import csv
import itertools
from collections.abc import Callable, Collection, Iterator

from rollyard.core.errors import InputError

_HEADER_WITHIN = 100  # lines
_DELIMITERS = ",;\t|"


class CsvRows:
    """The header is the line that has the most of `names`, under any usual delimiter.

    Args:
        file: the name for errors.
        normalize: turns a heading into the spelling that `names` have.
        example: a header to show if there is none. With None, the widest line is then taken.
        is_prose: whether the cells are text to learn from. Their leading spaces are then kept,
            unless the header has them too, and a misplaced quote is an error.
    """

    def __init__(
        self,
        file: str,
        lines: Iterator[str],
        names: Collection[str],
        normalize: Callable[[str], str],
        example: str | None,
        is_prose: bool = False,
    ) -> None:
        first_lines = list(itertools.islice(lines, _HEADER_WITHIN))

        def matches(candidate: tuple[int, str]) -> tuple[int, int]:
            index, delimiter = candidate
            reader = csv.reader([first_lines[index]], delimiter=delimiter, skipinitialspace=True)
            cells = [normalize(cell.strip()) for cell in next(reader, [])]
            count = len(set(names).intersection(cells))
            return count, 0 if count else len(cells)

        candidates = itertools.product(range(len(first_lines)), _DELIMITERS)
        best = max(candidates, key=matches, default=None)
        if best is None and example is None:
            raise InputError(f"{file} is empty.")
        if best is None or not (matches(best)[0] or example is None):
            raise InputError(
                f"{file} has no line that names its columns, such as {example}. Add one at the top."
            )
        start, delimiter = best
        rest = itertools.chain(first_lines[start:], lines)
        header_reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        self.header, self.header_line = [name.strip() for name in next(header_reader)], start + 1
        self.above_header = list(csv.reader(first_lines[:start], delimiter=delimiter))
        self._file, self._first_line = file, self.header_line + header_reader.line_num
        is_spaced = not is_prose or f"{delimiter} " in first_lines[start]
        self._reader = csv.reader(
            rest, delimiter=delimiter, skipinitialspace=is_spaced, strict=is_prose
        )

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its cells. Blank rows and repeated headers are skipped."""
        header, reader, line = self.header, self._reader, self._first_line
        try:
            for cells in reader:
                if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
                    raise InputError(
                        f"{self._file}, line {line}: there are {len(cells)} cells under "
                        f"{len(header)} names. Put quotes around a cell that holds "
                        f"{reader.dialect.delimiter!r}."
                    )
                if "".join(cells).strip() and not (
                    cells[0].strip() == header[0] and list(map(str.strip, cells)) == header
                ):
                    yield line, cells
                line = self._first_line + reader.line_num
        except csv.Error as error:
            raise InputError(
                f'{self._file}, line {line}: {error}. Put a cell that holds " in quotes, and '
                "double that."
            ) from None
