"""All the examples of a dataset. They lie in a temporary file, and memory holds a few numbers."""

import array
import collections
import functools
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rollyard.core.conversation import Conversation
from rollyard.core.errors import InputError
from rollyard.core.messages import OWN_KEYS
from rollyard.data.language import records
from rollyard.data.language.grouping import Grouping
from rollyard.data.language.layouts import COLUMNS, Example, Form, Row, RowOptions
from rollyard.data.language.sources import Part, parts_of


class Table:
    """Every row is checked as it is read.

    Attributes:
        form: that of the options, or "prompts" if `can_label` and the first row has no pair.
        columns: the names that any row has. `unused` has those that some example leaves out.
        template_keys: the keys of messages, and the variables, that only a chat template could use.
        roles: those of all messages.
        has_tools: whether any conversation has some.
        left_out: how many rows hold nothing to learn, by the reason.
    """

    def __init__(self, parts: Sequence[Part], options: RowOptions, can_label: bool) -> None:
        self.form: Form = options.form
        self.columns: dict[str, None] = {}
        self.unused, self.template_keys, self.roles = set[str](), set[str](), set[str]()
        self.has_tools = False
        self.left_out: collections.Counter[str] = collections.Counter()
        self.first_left_out: dict[str, str] = {}
        self._decimal_marks: set[str] = set()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, grouping = array.array("q", [0]), Grouping()
        records.require_few_enough_rows(parts)
        for part in parts:
            for place, columns in records.read_records(part, COLUMNS, not options.is_for_an_env):
                row = Row(place, columns, options)
                if can_label and self.form == "pairs" and not (self.columns or row.has_pair):
                    self.form = "prompts"
                if (example := self._noted(row)) is not None:
                    self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(example)))
                    grouping.add(example)
                if len(self) > records.MAX_ROWS:
                    raise records.too_many_rows(part)
        self._file.flush()
        if not len(self):
            but = "".join(f" but those in which {reason}" for reason in self.left_out)
            raise InputError(f"{parts[0]} has no rows{but}.")
        self.groups = grouping.groups()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[Example]:
        return map(self.at, range(len(self)))

    def at(self, index: int | np.integer) -> Example:
        start, end, groups = self._ends[index], self._ends[index + 1], self.groups
        example: Example = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return replace(example, key=int(groups.keys[index]), depth=int(groups.depths[index]))

    def by_group(self, rows: np.ndarray, ranks: np.ndarray) -> Iterator[list[Example]]:
        """The examples of those rows, a group at a time. `ranks` orders the table's groups."""
        ordered = rows[np.argsort(ranks[rows], kind="stable")]
        for _, indices in itertools.groupby(ordered, self.groups.keys.__getitem__):
            yield list(map(self.at, indices))

    def _noted(self, row: Row) -> Example | None:
        example, place = row.example(self.form), row.place
        self.columns |= dict.fromkeys(row.columns)
        if example is None:
            self._leave_out("chosen and rejected are the same", place)
            return None
        self.unused |= row.unused
        self._decimal_marks |= row.decimal_marks
        if len(self._decimal_marks) > 1:
            raise InputError(
                f"{place}: some rewards have a comma and some a point, so one of those may "
                "separate thousands. Write all with a point for decimals, and nothing else."
            )
        for text in (example.prompt, *example.completions):
            if isinstance(text, Conversation):
                for message in text.messages:  # a tool's name only repeats that of its call
                    own = OWN_KEYS | {"name"} if message["role"] == "tool" else OWN_KEYS
                    self.template_keys.update(message.keys() - own)
                self.template_keys.update(text.template_kwargs)
                self.roles.update(text.roles)
                self.has_tools |= bool(text.tools)
                if text is not example.prompt and not any(text.learned):
                    self._leave_out("no turn of the assistant has weight", place)
                    return None
        return example

    def _leave_out(self, reason: str, place: str) -> None:
        self.left_out[reason] += 1
        self.first_left_out.setdefault(reason, place)


def read_table(
    given: str | Sequence[str], splits: Sequence[str], options: RowOptions, can_label: bool = False
) -> Table:
    """With `can_label`, a reward makes the pairs of a dataset that has only prompts."""
    parts = tuple(parts_of(given, splits)[0])
    states = [file.stat() for part in parts for file in part.files]
    version = tuple((each.st_ino, each.st_size, each.st_mtime_ns) for each in states)
    return _read_once(parts, version, options, can_label)


@functools.lru_cache(maxsize=4)  # a trial's trainer and its scorer read the same two datasets
def _read_once(
    parts: Sequence[Part], version: object, options: RowOptions, can_label: bool
) -> Table:
    return Table(parts, options, can_label)
