"""Finding the line of a CSV file that names its columns."""

import csv
import itertools
from collections.abc import Callable, Collection, Sequence

HEADER_WITHIN = 100  # lines
_DELIMITERS = ",;\t|"


def find_header(
    lines: Sequence[str], names: Collection[str], spelled: Callable[[str], str]
) -> tuple[int, str] | None:
    """The line of a CSV file and the delimiter that give the most of `names`, if any gives one."""

    def matches(candidate: tuple[int, str]) -> int:
        index, delimiter = candidate
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True), [])
        return len(set(names) & set(map(spelled, cells)))

    candidates = itertools.product(range(min(len(lines), HEADER_WITHIN)), _DELIMITERS)
    best = max(candidates, key=matches, default=None)
    return best if best is not None and matches(best) else None
