"""The pooling encoder and its pointer, forwards and backwards. Equals `nn/sets.py`.

The items of a block of rows lie one after another, with no padding. `starts` says where each row's
begin, and has one more entry for the end.
"""

import math
from typing import Any

import numpy as np

from rollyard.environment.spaces.inputs import Packed
from rollyard.kernels import kernel, kernel_that_allocates
from rollyard.nn.compiled.mlp import ZERO, MlpPasses, Normalizer

ITEMS_AT_ONCE = 512  # their activations then stay in a core's cache


class PooledSet:
    """The passes through one of a network's sets. Each call continues the latest `pool`."""

    def __init__(self, network: Any, index: int) -> None:
        self._network, self._layers = network, network.sets[index].each
        own, clip = network.item_columns[index], np.float32(network.observation_clip)
        self._normalizer = Normalizer(
            network.item_mean.numpy()[own], network.item_std.numpy()[own], clip
        )
        self._make_room(2 * ITEMS_AT_ONCE)
        self.width = network.sets[index].width

    def refresh(self) -> None:
        """Call this whenever the weights have changed."""
        self._passes.refresh()

    def pool(self, packed: Packed, rows: np.ndarray) -> np.ndarray:
        """[rows, width]: what `pooled` gives for those rows."""
        self.items, self.starts = _items_of(packed.starts, rows)
        if len(self.items) > self._room:
            self._make_room(2 * len(self.items))
        self.vectors = self._passes.forward_rows(packed.values, self.items)
        self._summaries = _pool(self.vectors, self.starts)
        return self._summaries

    def backward(
        self, by_summaries: np.ndarray, by_vectors: np.ndarray | None, gradient: np.ndarray
    ) -> None:
        """Add to `gradient`. `by_vectors` is the part that has come through a pointer."""
        if len(self.items):
            _pool_backward(self.vectors, self.starts, self._summaries, by_summaries.copy())
            if by_vectors is not None:
                self.vectors += by_vectors
            self._passes.add_gradient(len(self.items), gradient)

    def _make_room(self, items: int) -> None:
        self._room = items
        self._passes = MlpPasses(self._network, self._layers, items, self._normalizer)
        self._passes.refresh()


class PointerPasses:
    """`columns` says where in a row of scores each item's score is."""

    def __init__(self, network: Any, picked: PooledSet) -> None:
        first, width = network.pointer.weight.storage_offset(), network.pointer.in_features
        self._own, self._picked = slice(first, first + width + 1), picked
        self._terms = network.weights.numpy()[self._own]  # the weights, and then the bias
        self.width = width

    def forward(self, queries: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> None:
        self._queries, self._columns, picked = queries.copy(), columns, self._picked
        _point(picked.vectors, picked.starts, self._queries, self._terms, columns, scores)

    def backward(
        self, by_scores: np.ndarray, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the gradients for the items' vectors and for the queries."""
        parts = self._picked.vectors, self._picked.starts, self._queries, self._terms, self._columns
        return _point_backward(*parts, by_scores, gradient[self._own])


@kernel_that_allocates
def _items_of(all_starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of those rows' items among all, and their `starts`."""
    starts = np.zeros(len(rows) + 1, np.int64)
    for row in range(len(rows)):
        starts[row + 1] = starts[row] + all_starts[rows[row] + 1] - all_starts[rows[row]]
    items = np.empty(starts[-1], np.int64)
    for row in range(len(rows)):
        for item in range(starts[row], starts[row + 1]):
            items[item] = all_starts[rows[row]] + item - starts[row]
    return items, starts


@kernel_that_allocates
def _pool(vectors: np.ndarray, starts: np.ndarray) -> np.ndarray:
    width = vectors.shape[1]
    summaries = np.zeros((len(starts) - 1, 2 * width + 1), np.float32)
    for row in range(len(summaries)):
        count, mean, largest = starts[row + 1] - starts[row], summaries[row], summaries[row, width:]
        summaries[row, -1], share = math.log1p(count), np.float32(1 / max(count, 1))
        for item in range(starts[row], starts[row + 1]):
            vector, is_first = vectors[item], item == starts[row]
            for i in range(width):
                mean[i] += share * vector[i]
            for i in range(width):
                largest[i] = vector[i] if is_first or vector[i] > largest[i] else largest[i]
    return summaries


@kernel
def _pool_backward(
    vectors: np.ndarray, starts: np.ndarray, summaries: np.ndarray, by_summaries: np.ndarray
) -> None:
    """Overwrite `vectors` with their gradient. The first largest item uses up that of a maximum."""
    width = vectors.shape[1]
    for row in range(len(summaries)):
        share = np.float32(1 / max(starts[row + 1] - starts[row], 1))
        largest, by_mean, by_largest = (
            summaries[row, width:],
            by_summaries[row],
            by_summaries[row, width:],
        )
        for item in range(starts[row], starts[row + 1]):
            vector = vectors[item]
            for i in range(width):
                own = by_largest[i] if vector[i] == largest[i] else ZERO
                by_largest[i] -= own
                vector[i] = share * by_mean[i] + own


@kernel
def _point(
    vectors: np.ndarray,
    starts: np.ndarray,
    queries: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    scores: np.ndarray,
) -> None:
    for row in range(len(queries)):
        for item in range(starts[row], starts[row + 1]):
            vector, query, score = vectors[item], queries[row], terms[-1]
            for i in range(len(vector)):
                hidden = vector[i] + query[i]
                score += terms[i] * (hidden if hidden > ZERO else ZERO)
            scores[row, columns[item]] = score


@kernel_that_allocates
def _point_backward(
    vectors: np.ndarray,
    starts: np.ndarray,
    queries: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    by_scores: np.ndarray,
    by_terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    by_vectors, by_queries = (
        np.empty(vectors.shape, np.float32),
        np.zeros(queries.shape, np.float32),
    )
    for row in range(len(queries)):
        query, by_query = queries[row], by_queries[row]
        for item in range(starts[row], starts[row + 1]):
            vector, by_vector, by_score = (
                vectors[item],
                by_vectors[item],
                by_scores[row, columns[item]],
            )
            by_terms[-1] += by_score
            for i in range(len(vector)):
                hidden = vector[i] + query[i]
                by_terms[i] += by_score * (hidden if hidden > ZERO else ZERO)
            for i in range(len(vector)):
                by_vector[i] = by_score * terms[i] if vector[i] + query[i] > ZERO else ZERO
            for i in range(len(vector)):
                by_query[i] += by_vector[i]
    return by_vectors, by_queries
