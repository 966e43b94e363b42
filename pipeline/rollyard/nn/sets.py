"""The encoder of a set or a graph. It depends on neither the order nor the number of the items.

Each item passes through the same MLP, and the results are pooled (Zaheer et al., 2017,
arXiv:1703.06114). Before that, the items may attend to each other or pass messages along edges.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rollyard.nn.distribution import MASKED_LOGIT
from rollyard.nn.torso import DenseLayers

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.sets import SetField, Table

_HEADS = 4


class Padded(NamedTuple):
    """The tables of some rows, each padded with zeros to the longest of them."""

    features: Tensor  # [rows, most, width]
    indices: Tensor  # [rows, most, 1], or for edges 2
    present: Tensor  # [rows, most, 1]

    @classmethod
    def of(cls, table: Table, tables: np.ndarray, device: torch.device) -> Padded:
        packed = table.packed(tables)
        present = np.arange(packed.counts.max(initial=1)) < packed.counts[:, None]
        values = np.zeros((*present.shape, table.num_columns), np.float32)
        values[present] = packed.values
        features, indices = torch.from_numpy(values).to(device).tensor_split([table.width], dim=2)
        return cls(features, indices.long(), torch.from_numpy(present).to(device)[..., None])


class Candidates(NamedTuple):
    """The embedding of a network whose action picks an item."""

    context: Tensor  # [rows, width]: all that any other embedding has
    vectors: Tensor  # [rows, most, item width], of the set that is picked from
    items: Padded
    room: int  # the options of the pick


Embedding = Tensor | Candidates


def context_of(embedding: Embedding) -> Tensor:
    return embedding.context if isinstance(embedding, Candidates) else embedding


def with_context(embedding: Embedding, context: Tensor) -> Embedding:
    return embedding._replace(context=context) if isinstance(embedding, Candidates) else context


def item_width(settings: PolicySettings) -> int:
    """That of the last hidden layer, in a whole number of attention heads."""
    return -(-(settings.hidden or [64])[-1] // _HEADS) * _HEADS


class SetEncoder(nn.Module):
    def __init__(self, field: SetField, settings: PolicySettings) -> None:
        super().__init__()
        (items, *edges), width = field.tables, item_width(settings)
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        self.each = DenseLayers([items.width, width, width], settings.activation).orthogonal(1, rng)
        layers = range(settings.set_layers)
        self.messages = nn.ModuleList(
            MessagePassing(width, table.width, settings.activation)
            for table in edges
            for _ in layers
        )
        attends = settings.set_encoder == "attention"
        self.attention = nn.ModuleList(Attention(width) for _ in layers if attends)
        self.width = 2 * width + 1  # of what `pooled` gives

    def forward(self, items: Padded, edges: Padded | None = None) -> Tensor:
        """A vector for each item. Those of the padding mean nothing."""
        vectors: Tensor = self.each(items.features)
        for layer in self.messages:
            vectors = layer(vectors, edges)
        for layer in self.attention:
            vectors = layer(vectors, items.present)
        return vectors


def pooled(vectors: Tensor, present: Tensor) -> Tensor:
    """The mean, the maximum and log(1 + count). All are zero for an empty set.

    A sum would grow with the count, and so leave the range of training on a larger set.
    """
    count = present.float().sum(dim=1)
    mean = (vectors * present).sum(dim=1) / count.clamp(min=1)
    largest = vectors.where(present, MASKED_LOGIT).amax(dim=1) * (count > 0)
    return torch.cat([mean, largest, count.log1p()], dim=1)


class Attention(nn.Module):
    """A transformer's layer with no positions, as in Kool et al. (2019, arXiv:1803.08475)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.project, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mix = DenseLayers([width, 2 * width, width], "relu")

    def forward(self, vectors: Tensor, present: Tensor) -> Tensor:
        heads = self.project(self.norms[0](vectors)).unflatten(2, (3 * _HEADS, -1)).transpose(1, 2)
        # A finite bias, since a row of an empty set has nothing to attend to.
        bias = (~present).transpose(1, 2)[:, None] * MASKED_LOGIT
        queries, keys, values = heads.split(_HEADS, dim=1)
        attended = scaled_dot_product_attention(queries, keys, values, bias)
        vectors = vectors + self.join(torch.cat(attended.unbind(1), dim=2))
        mixed: Tensor = self.mix(self.norms[1](vectors))
        return vectors + mixed


class MessagePassing(nn.Module):
    """One round of Gilmer et al. (2017, arXiv:1704.01212).

    A message goes both ways along each edge, and knows which way. A node takes in the mean of its
    messages, and how many they were.
    """

    def __init__(self, width: int, edge_features: int, activation: str) -> None:
        super().__init__()
        self.ends = nn.Linear(width, 2 * width, bias=False)
        self.edge = nn.Linear(edge_features + 1, width)
        self.update = DenseLayers([2 * width + 1, width, width], activation)

    def forward(self, nodes: Tensor, edges: Padded) -> Tensor:
        forwards = torch.ones_like(edges.present, dtype=nodes.dtype)
        both_ways = [torch.cat([edges.features, way], dim=2) for way in (forwards, -forwards)]
        sources, targets = edges.indices.split(1, dim=2)
        senders, receivers = torch.cat([sources, targets], 1), torch.cat([targets, sources], 1)
        present, (sent, received) = edges.present.repeat(1, 2, 1), self.ends(nodes).chunk(2, dim=2)
        wide = -1, -1, nodes.shape[2]
        messages = sent.gather(1, senders.expand(wide)) + received.gather(1, receivers.expand(wide))
        messages = (messages + self.edge(torch.cat(both_ways, dim=1))).relu() * present
        totals = torch.zeros_like(nodes).scatter_add(1, receivers.expand(wide), messages)
        degrees = torch.zeros_like(nodes[..., :1]).scatter_add(1, receivers, present.float())
        heard = [nodes, totals / degrees.clamp(min=1), degrees.log1p()]
        change: Tensor = self.update(torch.cat(heard, dim=2))
        return nodes + change


class Pointer(nn.Linear):
    """An item's score, from its vector and the actor's query (Vinyals et al., 2015, 1506.03134)."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)
        self.weight.data *= 0.1  # so that the first policy is close to uniform

    def scores(self, candidates: Candidates, query: Tensor) -> Tensor:
        """[rows, room], and zero at an index that has no item."""
        _, vectors, (_, places, present), room = candidates
        scores = self((vectors + query[:, None]).relu()) * present
        return query.new_zeros(query.shape[0], room).scatter_add(1, places[..., 0], scores[..., 0])
