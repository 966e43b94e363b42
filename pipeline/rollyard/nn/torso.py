"""The MLP between a network's encoder and each of its heads."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

NORM_EPSILON = 1e-5


class DenseLayers(nn.Sequential):
    """A torso of hidden layers, and the linear layer that gives a head its outputs.

    The weights start as torch's layers do, unless `orthogonal` replaces them. With
    `is_normalized`, each hidden layer is standardised before its activation (Ba et al., 2016,
    arXiv:1607.06450), so the outputs stay bounded for inputs unlike any so far.
    """

    norms: Sequence[nn.LayerNorm] = ()  # on the class, for pickled layers that lack it
    unseen_inputs: Sequence[int] = ()
    _is_seen: Tensor

    def __init__(self, sizes: list[int], activation: str, is_normalized: bool = False) -> None:
        linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        layers: list[nn.Module] = []
        norms = [nn.LayerNorm(width, NORM_EPSILON) for width in sizes[1:-1] if is_normalized]
        for index, layer in enumerate(linears):
            layers += [layer, *norms[index : index + 1]]
            layers.append(nn.Tanh() if activation == "tanh" else nn.ReLU())
        super().__init__(*layers[:-1])
        self.activation, self.norms = activation, norms
        self.linears, self._activate = linears, torch.tanh_ if activation == "tanh" else torch.relu_
        self.terms: list[tuple[Tensor, Tensor]] = [(each.weight, each.bias) for each in linears]

    @property
    def is_plain(self) -> bool:
        """False once another kind of layer has been added, which only the torch engine can run."""
        return len(self) == 2 * len(self.linears) - 1 + len(self.norms)

    def orthogonal(self, last_gain: float, rng: np.random.Generator) -> Self:
        torch_rng = torch.Generator().manual_seed(int(rng.integers(2**63)))
        for layer in self.linears:
            gain = last_gain if layer is self.linears[-1] else math.sqrt(2)
            nn.init.orthogonal_(layer.weight, gain, torch_rng)
            nn.init.zeros_(layer.bias)
        return self

    def hide_inputs(self, columns: Sequence[int]) -> None:
        """Those inputs count as zero from now on, so their weights neither act nor learn."""
        if columns:
            self.unseen_inputs, is_seen = columns, torch.ones(self.linears[0].in_features)
            is_seen[list(columns)] = 0
            self.register_buffer("_is_seen", is_seen, persistent=False)

    def as_seen(self, x: Tensor) -> Tensor:
        """`x` has its inputs, or the first of them."""
        return x * self._is_seen[: x.shape[-1]] if self.unseen_inputs else x

    def forward(self, x: Tensor, terms: list[tuple[Tensor, Tensor]] | None = None) -> Tensor:
        """Apply the layers as functions: for a few rows, module calls cost more than the maths.

        `terms` stands in for each layer's weight and bias.
        """
        x = self.as_seen(x)
        if self.norms or not self.is_plain:
            outputs: Tensor = super().forward(x)
            return outputs
        *hidden, last = terms or self.terms
        for weight, bias in hidden:
            x = self._activate(linear(x, weight, bias))
        return linear(x, *last)

    def last_hidden(self, x: Tensor) -> Tensor:
        for weight, bias in self.terms[:-1]:
            x = self._activate(linear(x, weight, bias))
        return x

    def project_weights(self) -> None:
        """Scale each hidden unit's weights to length one (Lyle et al., 2024, arXiv:2407.01800).

        Before a normalisation, weights would otherwise grow, and each step would turn them less.
        """
        for weight, _ in self.terms[:-1]:
            normalize(weight.data, out=weight.data)
