"""Laying sequences out for one forward pass, so that little is computed twice or for padding."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollyard.core.conversation import shared_length

Ids = tuple[int, ...]

# In a line this wide, attention takes about as long as all the rest of a small model.
_WIDTH_OF_EQUAL_COST = 2000
_WIDTHS_TRIED = 48


class Tokens(NamedTuple):
    """Only the `targets` get a probability, and so carry loss.

    The completion runs from the first of them to the last. `loss_mask` has a flag for each of its
    tokens where others' turns lie in between, and is otherwise None.
    """

    prompt: Ids
    completion: Ids = ()
    loss_mask: tuple[bool, ...] | None = None

    @classmethod
    def masked(cls, ids: Ids, flags: Sequence[bool]) -> "Tokens":
        """`flags` has one for each token. The first token has nothing to be predicted from."""
        learned = [at for at, flag in enumerate(flags) if flag and at]
        start, end = learned[0], learned[-1] + 1
        mask = None if len(learned) == end - start else tuple(flags[start:end])
        return cls(ids[:start], ids[start:end], mask)

    @property
    def flags(self) -> list[bool]:
        """For each token of the prompt and the completion, whether it carries loss."""
        return [False] * len(self.prompt) + list(self.loss_mask or [True] * len(self.completion))

    @property
    def targets(self) -> Ids:
        if self.loss_mask is None:
            return self.completion
        return tuple(itertools.compress(self.completion, self.loss_mask))

    @property
    def inputs(self) -> Ids:
        """What a causal model reads. The last token predicts nothing that is needed."""
        return self.prompt + self.completion[:-1]


def rows_of_turns(turns: Iterable[tuple[Ids, int]]) -> list[Tokens]:
    """A turn is its context and its reply as one sequence, and the index at which the reply starts.

    One whose sequence begins with that of the turn before it shares that turn's row.
    """
    rows: list[tuple[Ids, list[bool]]] = []
    for ids, start in turns:
        flags = [False] * start + [True] * (len(ids) - start)
        if rows and ids[: len(rows[-1][0])] == rows[-1][0]:
            earlier = rows.pop()[1]
            flags[: len(earlier)] = earlier
        rows.append((ids, flags))
    return [Tokens.masked(*row) for row in rows]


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
    """The indices of the units in each line of each micro-batch. A unit's rows stay together.

    Wide lines share more and need less padding, but attention costs the square of their width. So
    several widths are tried.
    """
    order = sorted(range(len(units)), key=lambda index: units[index][0])
    alone, added, previous = [], [], Ids()  # a unit's nodes in a new line, and after its neighbour
    for unit in (units[index] for index in order):
        alone.append(nodes_in(unit))
        added.append(alone[-1] - shared_length(unit[0], previous))
        previous = unit[-1]

    def planned(widest: float) -> tuple[float, list[list[list[int]]]]:
        lines, widths = list[list[int]](), list[int]()
        for index, as_first, as_next in zip(order, alone, added, strict=True):
            if lines and widths[-1] + as_next <= widest:
                lines[-1].append(index)
                widths[-1] += as_next
            else:
                lines.append([index])
                widths.append(as_first)
        batches = list(by_length(widths, most_tokens))
        shapes = ((len(batch), widths[batch[0]]) for batch in batches)
        cost = sum(count * width * (1 + width / _WIDTH_OF_EQUAL_COST) for count, width in shapes)
        return cost, [[lines[at] for at in batch] for batch in batches]

    narrowest = min(max(alone), most_tokens)
    widest = max(min(sum(added), most_tokens), narrowest)
    return min(map(planned, np.geomspace(narrowest, widest, _WIDTHS_TRIED).round()))[1]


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


def nodes_in(rows: Sequence[Ids]) -> int:
    """The size of their tree, if each row shares only with the one before it."""
    return sum(map(len, rows)) - sum(map(shared_length, rows[1:], rows))
