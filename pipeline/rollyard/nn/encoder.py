"""The first part of every built-in network: from the inputs to one vector for each step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.nn.custom import embedding_width, structured
from rollyard.nn.memory import Recurrent, Transformer
from rollyard.nn.network import InputTensors, Network
from rollyard.nn.torso import DenseLayers
from rollyard.nn.vision import Vision

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.actions import ActionDecoder
    from rollyard.environment.spaces.observations import ObservationEncoder


class EncoderNetwork(Network):
    """The encoder: the normaliser, then any CNNs or a custom module, then any memory.

    A subclass adds a torso and a head for each output, on the `width` numbers of the embedding.
    """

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

    @property
    def is_plain_mlp(self) -> bool:
        torsos = (each for each in self.modules() if isinstance(each, DenseLayers))
        return super().is_plain_mlp and all(torso.is_plain for torso in torsos)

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
        recalled, state = self.memory(self.actor.as_seen(embedding), inputs.memory, starts)
        # A skip connection around the memory, so that what an MLP could learn is learned as fast.
        return torch.cat([embedding, recalled], dim=1), state
