"""A whole policy as one torch module, from raw fields to the env's actions, for ONNX."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.environment.spaces.actions import ActionDecoder, ActionField
from rollyard.environment.spaces.fields import MASK_KEY, Field
from rollyard.environment.spaces.marks import Pick
from rollyard.environment.spaces.masks import mask_parts, observes_mask
from rollyard.environment.spaces.structure import FieldPath
from rollyard.nn.distribution import MASKED_LOGIT
from rollyard.nn.network import InputTensors, Network, torch_dtype
from rollyard.nn.sets import Candidates, Padded
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.torch_network import varying_log_std
from rollyard.policy.typical_inputs import has_flags


class PolicyGraph(nn.Module):
    """Equals `Policy.act`, for a batch.

    The state is one float32 row: a flag that the episode is under way, the older frames of the
    features and of the pixels, and the memory. All zeros start an episode.
    """

    def __init__(self, network: Network, policy: SingleAgentPolicy) -> None:
        super().__init__()
        masked, exported = policy.masked, policy._network
        self._is_squashed, self.is_sampled = exported.head == "squashed", policy.sampled
        weight = exported.tensors.get("log_std_weight")
        self._log_std_weight = None if weight is None else torch.tensor(weight)
        self.network, encoder = network, network.encoder
        # Only that one knows the policy's scale.
        self.decoder: ActionDecoder = policy._decoder.with_room(network.decoder.room)
        older = network.settings.frames - 1
        widths = [older * encoder.num_features, older * encoder.num_pixels, network.memory_width]
        self._state_parts = [1, *widths]
        self.state_width = sum(self._state_parts) if any(widths) else 0
        self.mask_is_observed = masked and observes_mask(encoder.space) and not self.decoder.pick
        space: Any = encoder.space
        example = space[MASK_KEY].sample() if self.mask_is_observed else None
        self._mask_parts = [
            (path, options) for path, _, options in mask_parts(network.decoder, example)
        ]
        self.takes_mask = masked and not self.mask_is_observed
        paths = [field.path for field in encoder.fields]
        # Of each input, the table whose items lie along its second axis.
        self.item_axes: list[int | None] = [None] * len(paths)
        for each in encoder.sets:
            for index, table in enumerate(each.tables, each.own.start):
                own = [table.path + path for path in table.paths]
                own += [(*each.path, "edge_links")] * table.is_edges
                own += [(*table.path, "present")] * has_flags(each)
                paths += own
                self.item_axes += [index] * len(own)
        self._observed = len(paths)
        self.input_names = _names("observation", paths)
        if self.takes_mask:
            self.input_names.append("action_mask")
        if self.state_width:
            self.input_names.append("state")
        self.output_names = _names("action", [field.path for field in network.decoder.fields])
        self.output_names.append("scores")
        if self.state_width:
            self.output_names.append("next_state")
        if self.is_sampled:
            self.output_names.append("sampled_scores")

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        network, encoder = self.network, self.network.encoder
        fields = {field.path: tensor for field, tensor in zip(encoder.fields, given, strict=False)}
        nothing = torch.zeros(given[0].shape[0], 0)
        features, pixels = (
            _joined([_encoded(field, fields[field.path]) for field in group], nothing)
            for group in (encoder.others, encoder.images)
        )
        memory, kept = nothing, []
        if self.state_width:
            under_way, *older, memory = given[-1].split(self._state_parts, dim=1)
            features, pixels = (
                _stacked(past, now, under_way, network.settings.frames)
                for past, now in zip(older, (features, pixels), strict=True)
            )
            kept = [torch.ones_like(under_way)]
            kept += [features[:, encoder.num_features :], pixels[:, encoder.num_pixels :]]
        tables = self._tables(list(given[len(fields) : self._observed]))
        embedding, memory = network.embed(InputTensors(features, pixels, nothing, memory, tables))
        if isinstance(embedding, Candidates):
            embedding = embedding._replace(room=embedding.vectors.shape[1])
        scores, log_std = network.outputs(embedding)
        deciding = self._with_noise(scores, log_std, embedding) if self.is_sampled else scores
        outputs = [
            self._action(field, deciding, self._mask(field, fields, given), embedding)
            for field in network.decoder.fields
        ]
        outputs.append(self._without_the_spare(scores))
        if kept:
            outputs.append(_joined([*kept, memory], nothing))
        if self.is_sampled:
            outputs.append(self._without_the_spare(deciding))
        return tuple(outputs)

    def _without_the_spare(self, scores: Tensor) -> Tensor:
        if self.decoder.pick is None:
            return scores
        spare = scores.shape[1] - (self.decoder.num_outputs - self.decoder.pick_options.stop) - 1
        return torch.cat([scores[:, :spare], scores[:, spare + 1 :]], dim=1)

    def _tables(self, given: list[Tensor]) -> list[Padded]:
        """Each gets a spare item that is absent, since ONNX cannot pool over an empty axis."""
        tables = []
        for each in self.network.encoder.sets:
            for table in each.tables:
                columns = [_with_one_more(given.pop(0)) for _ in table.fields]
                links = _with_one_more(given.pop(0)) if table.is_edges else None
                flags = (
                    _with_one_more(given.pop(0)) if has_flags(each) else (columns[0] != 0).any(2)
                )
                present = flags[..., None]
                parts = [
                    _encoded(field, column.flatten(0, 1)).reshape(*present.shape[:2], -1)
                    for field, column in zip(table.fields, columns, strict=True)
                ]
                features = torch.cat(parts, dim=2) if parts else present.float()[..., :0]
                places = torch.arange(present.shape[1])[None, :, None]
                indices = (places if links is None else links) * present
                tables.append(Padded(features.where(present, 0.0), indices, present))
        return tables

    def _columns(self, own: slice, width: int) -> slice:
        """Where those of `width` columns lie, however many items there are to pick from."""
        if (pick := self.decoder.pick_options).stop == 0 or own.stop <= pick.start:
            return own
        return slice(own.start if own == pick else own.start - width, own.stop - width or None)

    def _with_noise(self, scores: Tensor, log_std: Tensor, embedding: Tensor) -> Tensor:
        """Add Gumbel noise to the logits and normal noise to the means, as `Player.decide` does."""
        options, parts = scores.shape[1] - self.decoder.num_continuous, []
        if self.decoder.num_options:
            uniform = torch.rand_like(logits := scores[:, :options]).clamp(1e-20, 1 - 1e-7)
            parts.append(logits - (-uniform.log()).log())
        if self.network.decoder.num_continuous:
            if self._log_std_weight is not None:  # the deviations depend on the last hidden layer
                log_std = varying_log_std(self.network, embedding, self._log_std_weight, log_std)
            means = scores[:, options:]
            parts.append(means + log_std.exp() * torch.randn_like(means))
        return torch.cat(parts, dim=1)

    def _mask(
        self, field: ActionField, fields: dict[FieldPath, Tensor], given: tuple[Tensor, ...]
    ) -> Tensor | None:
        """[rows, this field's options]."""
        if not field.is_choice or not (self.takes_mask or self.mask_is_observed):
            return None
        own = self.network.decoder.options_of(field.columns)
        if self.takes_mask:
            return given[self._observed][:, self._columns(own, self.decoder.num_options)]
        for inner, options in self._mask_parts:
            if options.start <= own.start < options.stop:
                prefix = (MASK_KEY, *inner)
                parts = [
                    _flat(part) for path, part in fields.items() if path[: len(prefix)] == prefix
                ]
                flags = torch.cat(parts, dim=1)
                return flags[:, own.start - options.start : own.stop - options.start] != 0
        return None

    def _action(
        self, field: ActionField, scores: Tensor, mask: Tensor | None, embedding: Any
    ) -> Tensor:
        decoder, dtype = self.decoder, np.dtype(field.space.dtype)
        offset, scale, low, high, whole = (part[field.columns] for part in decoder.scaling)
        if field.is_choice:
            options = self._columns(decoder.options_of(field.columns), decoder.num_outputs)
            logits, sizes = scores[:, options], decoder.choices[field.columns].tolist()
            if is_pick := isinstance(field.space, Pick):
                # An allowed index with no item is still better than a forbidden one.
                logits = logits.where(embedding.items.present[..., 0], MASKED_LOGIT)
                mask = mask if mask is None else _with_one_more(mask[:, : logits.shape[1] - 1])
            if mask is not None:
                logits = logits.where(mask, torch.finfo(torch.float32).min)
            parts = [logits] if is_pick else logits.split(sizes, dim=1)
            values = torch.stack([part.argmax(dim=1) for part in parts], dim=1)
            values = values + torch.tensor(offset.astype(np.int64))
        else:
            first = decoder.num_options + field.columns.start - len(decoder.choices)
            exact = torch.float32 if dtype == np.float32 else torch.float64
            means = scores[
                :, self._columns(slice(first, first + len(offset)), decoder.num_outputs)
            ].to(exact)
            means = means.tanh() if self._is_squashed else means
            offsets, scales, lows, highs = (
                torch.tensor(part, dtype=exact) for part in (offset, scale, low, high)
            )
            values = torch.minimum(torch.maximum(offsets + scales * means, lows), highs)
            values = values.round() if whole.any() else values
        return values.to(torch_dtype(dtype)).reshape(-1, *field.space.shape or ())


def _names(root: str, paths: list[FieldPath]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = re.sub(r"[^\w.]", "_", ".".join(map(str, (root, *path))))
        while name in names:
            name += "_"
        names.append(name)
    return names


def _with_one_more(items: Tensor) -> Tensor:
    return torch.cat([items, items.new_zeros(items.shape[0], 1, *items.shape[2:])], dim=1)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.float().flatten(1) if tensor.ndim > 1 else tensor.float()[:, None]


def _encoded(field: Field, tensor: Tensor) -> Tensor:
    if not field.one_hot:
        return _flat(tensor)
    counts = field.counts
    elements = torch.tensor(np.repeat(np.arange(len(counts)), counts))
    values = np.concatenate(
        [np.arange(low, low + n) for low, n in zip(field.low, counts, strict=True)]
    )
    rows = tensor.long().reshape(-1, len(counts))
    return (rows.index_select(1, elements) == torch.tensor(values)).float()


def _joined(parts: list[Tensor], nothing: Tensor) -> Tensor:
    parts = [part for part in parts if part.shape[1]]
    return torch.cat(parts, dim=1) if parts else nothing


def _stacked(past: Tensor, now: Tensor, under_way: Tensor, frames: int) -> Tensor:
    if past.shape[1] == 0:
        return now
    return torch.cat([past.where(under_way > 0, now.repeat(1, frames - 1)), now], dim=1)
