"""Laying sequences out for one forward pass, so that little is computed twice or for padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollyard.core.texts import shared_length

Ids = tuple[int, ...]

# Attention costs the square of a line's width, and a wider line gains little.
_USUAL_WIDTH = 384


class Tokens(NamedTuple):
    """Only the tokens of the completion get a probability."""

    prompt: Ids
    completion: Ids = ()

    @property
    def inputs(self) -> Ids:
        """What a causal model reads. The last token predicts nothing that is needed."""
        return self.prompt + self.completion[:-1]


class Layout(NamedTuple):
    """Rows as lines of model input. A place is an index into the flattened [lines, width]."""

    ids: np.ndarray  # [lines, width]
    positions: np.ndarray  # [lines, width]
    attends: np.ndarray  # [lines, width, width] for trees, or else the real tokens, [lines, width]
    places: list[np.ndarray]  # for each row, the place of each of its inputs


def as_trees(lines: Sequence[Sequence[Ids]]) -> Layout:
    """Each line is a prefix tree of its rows, in which a token attends to its ancestors only.

    So a prompt is computed once for its group, as is any beginning that prompts or completions
    share, and rows of any lengths lie side by side without padding.
    """
    trees: list[dict[tuple[int, int], int]] = []  # (the parent's node, the token) gives the node
    paths = []
    for rows in lines:
        trees.append({})
        nodes = trees[-1]
        for row in rows:
            path, node = [], -1
            for token in row:
                path.append(node := nodes.setdefault((node, token), len(nodes)))
            paths.append((len(trees) - 1, np.array(path)))
    width = max(map(len, trees))
    ids, positions = np.zeros((2, len(trees), width), np.int64)
    attends = np.tile(np.eye(width, dtype=bool), (len(trees), 1, 1))
    for line, nodes in enumerate(trees):
        for (parent, token), node in nodes.items():
            ids[line, node] = token
            if parent >= 0:
                positions[line, node] = positions[line, parent] + 1
                attends[line, node] |= attends[line, parent]
    return Layout(ids, positions, attends, [line * width + path for line, path in paths])


def as_padded(rows: Sequence[Ids], pad: int, on_the_left: bool = False) -> Layout:
    """A line for each row. The mask goes by length, since the padding may be the end token."""
    width = max(map(len, rows))
    ids, is_real = np.full((len(rows), width), pad), np.zeros((len(rows), width), bool)
    places = []
    for line, row in enumerate(rows):
        columns = np.arange(len(row)) + (width - len(row) if on_the_left else 0)
        ids[line, columns], is_real[line, columns] = row, True
        places.append(line * width + columns)
    return Layout(ids, (is_real.cumsum(1) - 1).clip(min=0), is_real, places)


def plan_trees(units: Sequence[Sequence[Ids]], most_tokens: int) -> list[list[list[int]]]:
    """The indices of the units in each line of each micro-batch. A unit's rows stay together."""
    order = sorted(range(len(units)), key=lambda index: units[index][0])
    rows = [row for index in order for row in units[index]]
    total = sum(_new_tokens(rows[at], rows[at - 1] if at else ()) for at in range(len(rows)))
    longest = max(map(len, rows))
    widest = max(min(_USUAL_WIDTH, most_tokens), min(2 * longest, most_tokens))
    even = total / -(-total // widest)
    lines: list[list[int]] = []
    widths: list[int] = []
    previous: Ids = ()
    for index in order:
        unit = units[index]
        own = sum(map(_new_tokens, unit[1:], unit))
        added = own + _new_tokens(unit[0], previous)
        if not lines or widths[-1] >= even or widths[-1] + added > max(most_tokens, widths[-1]):
            lines.append([])
            widths.append(0)
            added = own + len(unit[0])
        lines[-1].append(index)
        widths[-1] += added
        previous = unit[-1]
    return [[lines[at] for at in batch] for batch in by_length(widths, most_tokens)]


def by_length(
    lengths: Sequence[int], most_tokens: int, rows: Sequence[int] | None = None
) -> Iterator[list[int]]:
    """Indices in batches of like length, of at most that many tokens once they are padded."""
    batch: list[int] = []
    count = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        more = 1 if rows is None else rows[index]
        if batch and (count + more) * lengths[batch[0]] > most_tokens:
            yield batch
            batch, count = [], 0
        batch.append(index)
        count += more
    if batch:
        yield batch


def _new_tokens(row: Ids, previous: Ids) -> int:
    """How many nodes it adds to a tree that holds the previous row."""
    return len(row) - shared_length(row, previous)
