"""The built-in network: an actor and a critic, on a shared trunk where one is needed."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.custom import embedding_width, structured
from rollyard.nn.network import InputTensors, Network
from rollyard.nn.trunks import Memory, Vision

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.actions import ActionDecoder
    from rollyard.environment.spaces.observations import ObservationEncoder


class ActorCritic(Network):
    """inputs -> [CNNs, or a custom module] -> [memory] -> two separate MLPs.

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
        super().__init__(encoder, decoder, settings, normalized)
        self.log_std = nn.Parameter(torch.full((decoder.num_continuous,), settings.log_std_init))
        self.custom = custom
        if custom is None:
            cnns = [Vision(field, settings) for field in encoder.images]
            self.vision = nn.ModuleList(cnns)
            width = self.num_features + sum(cnn.width for cnn in cnns)
        else:
            width = embedding_width(self, custom)
        self.memory = None if settings.memory == "none" else Memory(width, settings)
        if self.memory is not None:
            self.memory_width = self.memory.state_width
            width += settings.memory_size
        # The actor's small last layer starts the policy out close to uniform.
        sizes = [width, *settings.hidden]
        self.actor = DenseLayers([*sizes, decoder.num_outputs], settings.activation, 0.01, rng)
        self.critic = DenseLayers([*sizes, 1], settings.activation, 1.0, rng)
        self.flatten()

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

    def outputs(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(embedding), self.log_std

    def value(self, embedding: Tensor) -> Tensor:
        values: Tensor = self.critic(embedding).squeeze(-1)
        return values

    def action_std(self, inputs: Inputs) -> float:
        return float(np.exp(self.log_std.numpy(force=True)).mean())

    def shift_values(self, shift: float) -> None:
        self.weights[-1] += shift


class DenseLayers(nn.Sequential):
    def __init__(
        self, sizes: list[int], activation: str, last_gain: float, rng: np.random.Generator
    ) -> None:
        torch_rng = torch.Generator().manual_seed(int(rng.integers(2**63)))
        linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        layers: list[nn.Module] = []
        for layer in linears:
            gain = last_gain if layer is linears[-1] else math.sqrt(2)
            nn.init.orthogonal_(layer.weight, gain, torch_rng)
            nn.init.zeros_(layer.bias)
            layers += [layer, nn.Tanh() if activation == "tanh" else nn.ReLU()]
        super().__init__(*layers[:-1])
        self.linears, self._activate = linears, torch.tanh_ if activation == "tanh" else torch.relu_
        self._terms = [(layer.weight, layer.bias) for layer in linears]

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layers as functions: for a few rows, module calls cost more than the maths."""
        *hidden, last = self._terms
        for weight, bias in hidden:
            x = self._activate(linear(x, weight, bias))
        return linear(x, *last)
