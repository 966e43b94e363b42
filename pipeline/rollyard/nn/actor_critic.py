"""The built-in network: an actor and a critic, on a shared trunk where one is needed."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.custom import RLModuleNetwork, embedding_width, structured
from rollyard.nn.memory import Recurrent, Transformer
from rollyard.nn.network import InputTensors, Network
from rollyard.nn.vision import Vision

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.actions import ActionDecoder
    from rollyard.environment.spaces.observations import ObservationEncoder


class TrunkNetwork(Network):
    """inputs -> [CNNs, or a custom module] -> [memory]. A subclass adds MLPs on `width` numbers."""

    actor: DenseLayers

    def __init__(
        self,
        encoder: ObservationEncoder,
        decoder: ActionDecoder,
        settings: PolicySettings,
        normalized: bool,
        custom: nn.Module | None,
    ) -> None:
        super().__init__(encoder, decoder, settings, normalized)
        self.custom = custom
        if custom is None:
            cnns = [Vision(field, settings) for field in encoder.images]
            self.vision = nn.ModuleList(cnns)
            width = self.num_features + sum(cnn.width for cnn in cnns)
        else:
            width = embedding_width(self, custom)
        self.memory: Recurrent | Transformer | None = None
        if settings.memory != "none":
            kind = Transformer if settings.memory == "transformer" else Recurrent
            self.memory = kind(width, settings)
            self.memory_width = self.memory.state_width
            width += settings.memory_size
        self.width = width

    def embed(
        self, inputs: InputTensors, starts: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.custom is not None:
            embedding = self.custom(structured(self, inputs))
        else:
            embedding = self.normalize(inputs.features)
            if images := self.images(inputs.pixels):
                seen = [cnn(image) for cnn, image in zip(self.vision, images, strict=True)]
                embedding = torch.cat([embedding, *seen], dim=1)
        if self.memory is None:
            return embedding, inputs.memory
        recalled, state = self.memory(embedding, inputs.memory, starts)
        # A skip connection around the memory, so that what an MLP could learn is learned as fast.
        return torch.cat([embedding, recalled], dim=1), state


class ActorCritic(TrunkNetwork):
    """Two separate MLPs on the trunk.

    `weights` starts with log_std and ends with the critic's output bias. The compiled engine
    works on that same memory.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        decoder: ActionDecoder,
        settings: PolicySettings,
        normalized: bool,
        custom: nn.Module | None,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(encoder, decoder, settings, normalized, custom)
        self.log_std = nn.Parameter(torch.full((decoder.num_continuous,), settings.log_std_init))
        sizes, activation = [self.width, *settings.hidden], settings.activation
        # The actor's small last layer starts the policy out close to uniform.
        self.actor = DenseLayers([*sizes, decoder.num_outputs], activation).orthogonal(0.01, rng)
        self.critic = DenseLayers([*sizes, 1], activation).orthogonal(1.0, rng)
        self.flatten()

    def outputs(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(embedding), self.log_std

    def value(self, embedding: Tensor) -> Tensor:
        values: Tensor = self.critic(embedding).squeeze(-1)
        return values

    def action_std(self, inputs: Inputs) -> float:
        """The mean standard deviation of the continuous actions."""
        return float(np.exp(self.log_std.numpy(force=True)).mean())

    def shift_values(self, shift: float) -> None:
        self.weights[-1] += shift


AnyActorCritic = ActorCritic | RLModuleNetwork


class DenseLayers(nn.Sequential):
    """An MLP. Its weights start as torch's layers do, unless `orthogonal` replaces them."""

    def __init__(self, sizes: list[int], activation: str) -> None:
        linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        layers: list[nn.Module] = []
        for layer in linears:
            layers += [layer, nn.Tanh() if activation == "tanh" else nn.ReLU()]
        super().__init__(*layers[:-1])
        self.activation = activation
        self.linears, self._activate = linears, torch.tanh_ if activation == "tanh" else torch.relu_
        self.terms: list[tuple[Tensor, Tensor]] = [(each.weight, each.bias) for each in linears]

    def orthogonal(self, last_gain: float, rng: np.random.Generator) -> Self:
        torch_rng = torch.Generator().manual_seed(int(rng.integers(2**63)))
        for layer in self.linears:
            gain = last_gain if layer is self.linears[-1] else math.sqrt(2)
            nn.init.orthogonal_(layer.weight, gain, torch_rng)
            nn.init.zeros_(layer.bias)
        return self

    def forward(self, x: Tensor, terms: list[tuple[Tensor, Tensor]] | None = None) -> Tensor:
        """Apply the layers as functions: for a few rows, module calls cost more than the maths.

        `terms` stands in for each layer's weight and bias.
        """
        *hidden, last = terms or self.terms
        for weight, bias in hidden:
            x = self._activate(linear(x, weight, bias))
        return linear(x, *last)

    def last_hidden(self, x: Tensor) -> Tensor:
        for weight, bias in self.terms[:-1]:
            x = self._activate(linear(x, weight, bias))
        return x
