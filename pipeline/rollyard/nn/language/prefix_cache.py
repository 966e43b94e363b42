"""The keys and values of every token that a model has read, as a prefix tree.

So a conversation is not read again at each turn, and what conversations begin with is read once.
The new tokens of a pass lie side by side in one line, with no padding. Only attention has to tell
their conversations apart, so the attention function here takes the place of the model's.
"""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from rollyard.nn.language.model import LanguageModel
from rollyard.nn.language.packing import Ids, Tokens

_ATTENTION = "rollyard_prefix_cache"
_COST_OF_A_COPY = 4  # of a key into a tile, beside that of one query's attention to it
_PROBE = (5, 6, 7, 8), (5, 6, 9), (7, 5)
_AGREES = weakref.WeakKeyDictionary[Any, bool]()  # by module

# The nodes of a sequence's tokens, from its first one on.
Path = np.ndarray


class _Run(NamedTuple):
    """The tokens from `start` to the end of the path are computed."""

    path: Path
    start: int

    @property
    def size(self) -> int:
        return len(self.path) - self.start


class _Pass(NamedTuple):
    """A tile is a few neighbouring queries, and all the nodes that any of them attends to."""

    layers: dict[Any, tuple[Tensor, Tensor]]  # keys and values as [nodes, heads, width]
    node_count: int
    new_nodes: Tensor  # [tokens]
    queries: Tensor  # [tiles, tile size], indices among the tokens
    keys: Tensor  # [tiles, most nodes]
    attends: Tensor  # [tiles, tile size, most nodes]


class PrefixCache:
    """It is valid only while the model's weights stay as they are.

    `longest` is the longest sequence that it can hold, and zero for a model that it does not suit.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.clear()
        if model.module not in _AGREES:
            _AGREES[model.module] = self._agrees_with_the_model()
            self.clear()
        self.longest = model.longest_in_a_tree if _AGREES[model.module] else 0

    def __len__(self) -> int:
        return len(self._tokens)

    def clear(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # by the parent's node and the token
        self._tokens: list[int] = []
        self._layers: dict[Any, tuple[Tensor, Tensor]] = {}

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """`read` needs this, and no other use of the model works inside it."""
        self._model.module.set_attn_implementation(_ATTENTION)
        try:
            yield
        finally:
            self._model.module.set_attn_implementation("sdpa")

    def read(self, paths: Sequence[Path], tokens: Sequence[Ids]) -> tuple[list[Path], Tensor]:
        """Each path with its tokens added, and the logits of the token after each."""
        runs = [self._extended(path, own) for path, own in zip(paths, tokens, strict=True)]
        ends, size = [run.path[-1] for run in runs], self._model.micro_batch_tokens
        logits: dict[int, Tensor] = {}
        for pieces in _in_parts(runs, size):
            nodes = np.concatenate([run.path[run.start :] for run in pieces])
            kept = np.flatnonzero(np.isin(nodes, ends))
            logits |= zip(nodes[kept].tolist(), self._forward(pieces, nodes, kept), strict=True)
        return [run.path for run in runs], torch.stack([logits[end] for end in ends])

    def _extended(self, path: Path, tokens: Ids) -> _Run:
        """A last token that is known already is computed again, for its logits."""
        known, node, nodes = len(self), int(path[-1]) if len(path) else -1, []
        for token in tokens:
            nodes.append(node := self._children.setdefault((node, token), len(self)))
            if node == len(self):
                self._tokens.append(token)
        path = np.concatenate([path, nodes]).astype(np.int64)
        return _Run(path, len(path) - max(len(self) - known, 1))

    def _forward(self, runs: list[_Run], nodes: np.ndarray, kept: np.ndarray) -> Tensor:
        model = self._model
        positions = np.concatenate([np.arange(run.start, len(run.path)) for run in runs])
        layout = map(model.tensor, (nodes, *_tiled(runs)))
        model.most_among_shards(1)
        output = model.call(
            input_ids=model.tensor([[self._tokens[node] for node in nodes]]),
            position_ids=model.tensor(positions[None]),
            logits_to_keep=model.tensor(kept),
            use_cache=False,
            prefix_pass=_Pass(self._layers, len(self), *layout),
        )
        logits: Tensor = output.logits[0]
        return logits

    @torch.no_grad()
    def _agrees_with_the_model(self) -> bool:
        """It does not where attention is more than a softmax, as with sinks or a cap."""
        model = self._model
        if not model.longest_in_a_tree:
            return False
        if model.module.config.get_text_config()._attn_implementation != "sdpa":
            return False
        expected = model.log_probs([Tokens(prompt, (6,)) for prompt in _PROBE])
        try:
            with self.attending():
                _, logits = self.read([np.zeros(0)] * len(_PROBE), _PROBE)
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False
        found = logits.float().log_softmax(-1)[:, 6].numpy(force=True)
        tolerance = 0.5 if model.is_mixed_precision else 1e-3
        return np.allclose(found, np.concatenate(expected), atol=tolerance)


def _in_parts(runs: Sequence[_Run], size: int) -> Iterator[list[_Run]]:
    """In their order, and cut up so that each part but the last has that many tokens."""
    part, room = list[_Run](), size
    for path, start in runs:
        while start < len(path):
            end = min(start + room, len(path))
            part.append(_Run(path[:end], start))
            room, start = room - (end - start), end
            if not room:
                yield part
                part, room = [], size
    if part:
        yield part


def _tiled(runs: list[_Run]) -> tuple[np.ndarray, ...]:
    """The last three fields of a `_Pass`. Neighbours mostly share a beginning, and so its keys."""
    total = sum(run.size for run in runs)
    size = max(total // len(runs), _runs_in_a_tile(runs))
    tiles = list(_in_parts(runs, size))
    nodes = [functools.reduce(np.union1d, (run.path for run in tile)) for tile in tiles]
    keys = np.zeros((len(tiles), max(map(len, nodes))), np.int64)
    attends = np.zeros((len(tiles), size, keys.shape[1]), bool)
    for index, (tile, own) in enumerate(zip(tiles, nodes, strict=True)):
        keys[index], row = np.pad(own, (0, keys.shape[1] - len(own)), "edge"), 0
        for run in tile:
            rows = attends[index, row : (row := row + run.size)]
            rows[:, own.searchsorted(run.path)] = np.tri(run.size, len(run.path), run.start, bool)
        attends[index, row:, 0] = True  # a softmax over nothing is no number
    queries = np.arange(len(tiles) * size).clip(max=total - 1).reshape(-1, size)
    return queries, keys, attends


def _runs_in_a_tile(runs: list[_Run]) -> int:
    """More of them copy their shared keys less often, but each meets the others' own keys too."""
    shared = sum(
        np.count_nonzero(one.path[: len(other.path)] == other.path[: len(one.path)])
        for one, other in itertools.pairwise(runs)
    )
    own = sum(len(run.path) for run in runs[1:]) - shared
    return max(min(math.isqrt(_COST_OF_A_COPY * shared // max(own, 1)), len(runs)), 1)


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    prefix_pass: _Pass,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Each tensor is [1, heads, tokens, width], and the result is [1, tokens, heads, width]."""
    new = [each[0].transpose(0, 1) for each in (key, value)]
    stored = prefix_pass.layers.get(layer) or (new[0][:0], new[1][:0])
    stored = prefix_pass.layers[layer] = (
        _with_room(stored[0], prefix_pass.node_count),
        _with_room(stored[1], prefix_pass.node_count),
    )
    for store, own in zip(stored, new, strict=True):
        store[prefix_pass.new_nodes] = own
    keys, values = (_of_tiles(store, prefix_pass.keys) for store in stored)
    queries = _of_tiles(query[0].transpose(0, 1), prefix_pass.queries)
    # The heads that share a head of keys become further queries of it, which is faster.
    grouped = queries.reshape(len(queries), keys.shape[1], -1, queries.shape[3])
    attends = prefix_pass.attends.repeat(1, queries.shape[1] // keys.shape[1], 1)[:, None]
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, keys, values, attends, scale=scaling
    ).reshape(*queries.shape[:3], -1)
    return output.transpose(1, 2).flatten(0, 1)[None, : query.shape[2]], None


def _of_tiles(rows: Tensor, indices: Tensor) -> Tensor:
    """[tiles, heads, indices of a tile, width]."""
    return rows.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


def _with_room(store: Tensor, count: int) -> Tensor:
    if count <= len(store):
        return store
    return torch.cat([store, store.new_empty(count + count // 2 - len(store), *store.shape[1:])])


transformers.AttentionInterface.register(_ATTENTION, _attention)
