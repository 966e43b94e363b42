"""The first part of every built-in network: from the inputs to one vector for each step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.nn.custom import embedding_width, structured
from rollyard.nn.memory import Recurrent, Transformer
from rollyard.nn.network import InputTensors, Network
from rollyard.nn.sets import (
    Candidates,
    Embedding,
    Padded,
    Pointer,
    SetEncoder,
    context_of,
    item_width,
    pooled,
    with_context,
)
from rollyard.nn.torso import DenseLayers
from rollyard.nn.vision import Vision

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.actions import ActionDecoder
    from rollyard.environment.spaces.observations import ObservationEncoder


class EncoderNetwork(Network):
    """The encoder: the normaliser, then any CNNs and sets or a custom module, then any memory.

    A subclass adds a torso and a head for each output, on the `width` numbers of the embedding.
    """

    actor: DenseLayers
    pointer: Pointer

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
            if sets := [SetEncoder(field, settings) for field in encoder.sets]:
                self.sets = nn.ModuleList(sets)
                width += sum(each.width for each in sets)
            if decoder.pick is not None:
                self.pointer = Pointer(item_width(settings))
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
    def has_only_mlps(self) -> bool:
        torsos = (each for each in self.modules() if isinstance(each, DenseLayers))
        return super().has_only_mlps and all(torso.is_plain for torso in torsos)

    def num_actor_outputs(self, outputs: int) -> int:
        """In place of a score for each item, the actor gives the `pointer` a query, as its last."""
        return (
            outputs - self.decoder.room + item_width(self.settings)
            if self.decoder.pick
            else outputs
        )

    def embed(self, inputs: InputTensors, starts: np.ndarray | None = None) -> tuple[Any, Tensor]:
        """The first is an `Embedding`."""
        candidates, state = None, inputs.memory
        if self.custom is not None:
            context = self.custom(structured(self, inputs))
        else:
            context = self.normalize(inputs.features)
            if images := self.images(inputs.pixels):
                seen = [cnn(image) for cnn, image in zip(self.vision, images, strict=True)]
                context = torch.cat([context, *seen], dim=1)
            if self.encoder.sets:
                candidates = self._with_sets(context, inputs)
                context = context_of(candidates)
        if self.memory is not None:
            recalled, state = self.memory(self.actor.as_seen(context), inputs.memory, starts)
            # A skip connection, so that what an MLP could learn is learned as fast.
            context = torch.cat([context, recalled], dim=1)
        return context if candidates is None else with_context(candidates, context), state

    def actor_outputs(
        self, embedding: Embedding, terms: list[tuple[Tensor, Tensor]] | None = None
    ) -> Tensor:
        """With the scores of any items in their place among the options."""
        outputs: Tensor = self.actor(context_of(embedding), terms)
        if not isinstance(embedding, Candidates):
            return outputs
        edges = [self.decoder.pick_options.start, outputs.shape[1] - self.pointer.in_features]
        before, after, query = outputs.tensor_split(edges, dim=1)
        return torch.cat([before, self.pointer.scores(embedding, query), after], dim=1)

    def _with_sets(self, context: Tensor, inputs: InputTensors) -> Embedding:
        tables, decoder = self._normalized_tables(inputs.items), self.decoder
        own = [tables[field.own] for field in self.encoder.sets]
        vectors = [module(*each) for module, each in zip(self.sets, own, strict=True)]
        summaries = [
            pooled(each, items[0].present) for each, items in zip(vectors, own, strict=True)
        ]
        context = torch.cat([context, *summaries], dim=1)
        if decoder.pick is None:
            return context
        room = decoder.room + inputs.masks.shape[1] - decoder.num_options
        return Candidates(context, vectors[decoder.picked_set], own[decoder.picked_set][0], room)

    def _normalized_tables(self, items: Any) -> list[Padded]:
        tables, clip = [], self.observation_clip
        for index, (table, own) in enumerate(
            zip(self.encoder.tables, self.item_columns, strict=True)
        ):
            is_padded = isinstance(items, list)
            padded = (
                items[index]
                if is_padded
                else Padded.of(table, items[:, index], self.weights.device)
            )
            features = (padded.features - self.item_mean[own]) / self.item_std[own]
            tables.append(padded._replace(features=features.clamp(-clip, clip)))
        return tables
