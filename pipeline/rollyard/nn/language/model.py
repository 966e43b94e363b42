"""The probabilities and the scores that a Transformers model gives to sequences of tokens."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollyard.nn.devices import has_bfloat16
from rollyard.nn.language import packing
from rollyard.nn.language.loading import CPU, Purpose, load_module
from rollyard.nn.language.packing import Ids, Tokens
from rollyard.nn.language.tokenizer import Tokenizer

MICRO_BATCH_TOKENS = 1024
_WORTH_A_MASK = 0.75  # a tree's share of the tokens that its rows have apart
_PROBE = [Tokens((5, 6, 7), (8, 9, 10)), Tokens((5, 6, 7), (9, 5, 6)), Tokens((7,), (6, 8))]


class MicroBatch(NamedTuple):
    """One forward pass. Each target of a row is predicted from one of the kept places."""

    units: list[int]  # the indices of those whose rows it holds, in order
    inputs: dict[str, Any]
    kept: Tensor  # [lines, width], whether logits are needed there
    sources: Tensor  # [rows, tokens], indices among the kept places
    targets: Tensor  # [rows, tokens]
    mask: Tensor  # [rows, tokens], whether the row has that many targets
    is_filler: bool = False  # it only keeps a sharded learner in step with the others


class Outputs(NamedTuple):
    log_probs: Tensor  # [rows, tokens], zero after a row's last target
    hidden: Tensor | None  # [rows, tokens, features], from which each token was predicted


@dataclass
class LanguageModel:
    """A module, and how it is called.

    Attributes:
        most_among_shards: the largest of the numbers that the holders of the model's shards give.
            Each forward pass gathers the shards, so all must make equally many.
    """

    module: Any
    tokenizer: Tokenizer
    device: torch.device
    is_mixed_precision: bool = False
    micro_batch_tokens: int = MICRO_BATCH_TOKENS
    most_among_shards: Callable[[int], int] = int

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.module.config.is_encoder_decoder)

    @property
    def decoder_start(self) -> int:
        config = self.module.generation_config
        start = config.decoder_start_token_id
        return int(config.bos_token_id if start is None else start)

    @functools.cached_property
    def longest_in_a_tree(self) -> int:
        """Zero if the model does not go by the mask and the positions that it is given."""
        if self.is_encoder_decoder or not self.module.is_backend_compatible():
            return 0
        config, rows = self.module.config.get_text_config(), [[row] for row in _PROBE]
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
            return 0
        with torch.no_grad():
            plain = self.forward(self._padded(rows, [0, 1, 2], is_lean=False)).log_probs
            try:
                packed = self.forward(self._trees(rows, [[0, 1, 2]])).log_probs
            except (RuntimeError, ValueError, TypeError, IndexError):
                return 0
        if not torch.allclose(plain, packed, atol=0.5 if self.is_mixed_precision else 1e-3):
            return 0
        # A mask of ours takes the place of any window, so that must not matter.
        windows = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
        return min(filter(None, windows), default=2**62)

    def batches(self, units: Sequence[Sequence[Tokens]]) -> Iterator[MicroBatch]:
        """Micro-batches that hold each unit, with the rows of a unit in the same one."""
        inputs = [[row.inputs for row in unit] for unit in units]
        # The longest row of a pass decides how a model such as Phi-3 encodes all its positions.
        kinds: dict[tuple[bool, bool], list[int]] = {}
        for index, unit in enumerate(inputs):
            is_rescaled = max(map(len, unit)) > self.tokenizer.rescaled_above
            kinds.setdefault((self._suits_a_tree(unit), is_rescaled), []).append(index)
        makers: list[Callable[[], MicroBatch]] = []
        for (is_tree, _), indices in sorted(kinds.items()):
            own = [inputs[index] for index in indices]
            if is_tree:
                for plan in packing.plan_trees(own, self.micro_batch_tokens):
                    lines = [[indices[at] for at in line] for line in plan]
                    makers.append(functools.partial(self._trees, units, lines))
                continue
            lengths, is_lean = [max(map(len, unit)) for unit in own], self.longest_in_a_tree > 0
            for group in packing.by_length(lengths, self.micro_batch_tokens, list(map(len, own))):
                chosen = [indices[at] for at in group]
                makers.append(functools.partial(self._padded, units, chosen, is_lean))
        count = self.most_among_shards(len(makers))
        yield from (make() for make in makers)
        for _ in range(count - len(makers)):
            yield self.filler()

    def filler(self) -> MicroBatch:
        return self._padded([_PROBE[:1]], [0], is_lean=False)._replace(units=[], is_filler=True)

    def call(self, **inputs: Any) -> Any:
        with self.precision():
            return self.module(**inputs)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_mixed_precision)

    def forward(
        self, batch: MicroBatch, temperature: float = 1.0, with_hidden: bool = False
    ) -> Outputs:
        """The probabilities are those of sampling at that temperature."""
        output = self.call(**batch.inputs, use_cache=False, output_hidden_states=with_hidden)
        logits = output.logits if "logits_to_keep" in batch.inputs else output.logits[batch.kept]
        logits = logits.flatten(0, -2).float()
        if temperature != 1:
            logits = logits / temperature
        hidden = None
        if with_hidden:
            states = output["decoder_hidden_states" if self.is_encoder_decoder else "hidden_states"]
            hidden = states[-1][batch.kept][batch.sources].float()
        return Outputs(log_probs_at(logits, batch.sources, batch.targets) * batch.mask, hidden)

    def forward_scores(self, batch: MicroBatch) -> Tensor:
        """[rows, labels]. The model picks the token that it reads, as it will for anyone."""
        logits: Tensor = self.call(**batch.inputs).logits
        return logits.float()

    @torch.no_grad()
    def logit_scale(self) -> float:
        """The factor by which a model such as Cohere's or Granite multiplies its output layer's."""
        outputs: list[Tensor] = []
        layer = self.module.get_output_embeddings()
        with layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
            logits = self.call(**self.filler().inputs, use_cache=False).logits.float()
        return float((logits / outputs[-1][..., : logits.shape[-1]].float()).nanmedian())

    def log_probs(self, rows: Sequence[Tokens], temperature: float = 1.0) -> list[np.ndarray]:
        """Those of each row's targets, token by token."""
        padded = self._for_each(rows, lambda batch: self.forward(batch, temperature).log_probs)
        return [each[: len(row.targets)] for row, each in zip(rows, padded, strict=True)]

    def scores(self, rows: Sequence[Tokens]) -> list[np.ndarray]:
        """A classifier's logits for each row."""
        return self._for_each(rows, self.forward_scores)

    def tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    @torch.no_grad()
    def _for_each(
        self, rows: Sequence[Tokens], compute: Callable[[MicroBatch], Tensor]
    ) -> list[np.ndarray]:
        by_row: dict[int, np.ndarray] = {}
        for batch in self.batches([[row] for row in rows]):
            values = compute(batch).numpy(force=True)
            by_row |= dict(zip(batch.units, values, strict=not batch.is_filler))
        return [by_row[index] for index in range(len(rows))]

    def _suits_a_tree(self, unit: Sequence[Ids]) -> bool:
        """A tree's mask has the square of its width, which a long unit must repay by sharing."""
        if max(map(len, unit)) > self.longest_in_a_tree:
            return False
        total, nodes = sum(map(len, unit)), packing.nodes_in(unit)
        return nodes <= self.micro_batch_tokens or nodes <= _WORTH_A_MASK * total

    def _trees(self, units: Sequence[Sequence[Tokens]], lines: list[list[int]]) -> MicroBatch:
        by_line = [[row for index in line for row in units[index]] for line in lines]
        layout = packing.as_trees([[row.inputs for row in line] for line in by_line])
        # Added to the attention scores, which is a form that every implementation takes.
        dtype = torch.bfloat16 if self.is_mixed_precision else torch.float32
        mask = torch.where(self.tensor(layout.attends), 0.0, torch.finfo(dtype).min).to(dtype)
        inputs = {
            "input_ids": self.tensor(layout.ids),
            "position_ids": self.tensor(layout.positions),
            "attention_mask": mask[:, None],
        }
        rows = [row for line in by_line for row in line]
        batch = self._batch([index for line in lines for index in line], rows, inputs, layout)
        return batch._replace(inputs=inputs | {"logits_to_keep": batch.kept})

    def _padded(
        self, units: Sequence[Sequence[Tokens]], chosen: list[int], is_lean: bool
    ) -> MicroBatch:
        """`is_lean` is for a causal model that can leave out the logits that are not needed.

        Such a model gets no mask either, since no token attends to the padding after it.
        """
        rows = [row for index in chosen for row in units[index]]
        read = [row.prompt if self.is_encoder_decoder else row.inputs for row in rows]
        layout = packing.as_padded(read, self.tokenizer.pad)
        inputs = {
            "input_ids": self.tensor(layout.ids),
            "attention_mask": self.tensor(layout.attends).long(),
        }
        if self.is_encoder_decoder and rows[0].completion:
            decoded = [(self.decoder_start, *row.completion[:-1]) for row in rows]
            layout = packing.as_padded(decoded, self.tokenizer.pad)
            inputs["decoder_input_ids"] = self.tensor(layout.ids)
        batch = self._batch(chosen, rows, inputs, layout)
        lean = {"input_ids": inputs["input_ids"], "logits_to_keep": batch.kept}
        return batch._replace(inputs=lean) if is_lean else batch

    def _batch(
        self, units: list[int], rows: list[Tokens], inputs: dict[str, Any], layout: packing.Layout
    ) -> MicroBatch:
        shape = len(rows), max(len(row.targets) for row in rows)
        places, targets = np.zeros((2, *shape), np.int64)
        mask = np.zeros(shape, bool)
        for index, (row, own) in enumerate(zip(rows, layout.places, strict=True)):
            own = own[len(own) - len(row.completion) :]
            own = own if row.loss_mask is None else own[np.array(row.loss_mask)]
            count = len(own)
            places[index, :count], targets[index, :count] = own, row.targets
            mask[index, :count] = True
        kept = np.zeros(layout.ids.size, bool)
        kept[places[mask]] = True
        sources = (kept.cumsum() - 1)[places] * mask
        tensors: Any = map(self.tensor, (kept.reshape(layout.ids.shape), sources, targets, mask))
        return MicroBatch(units, inputs, *tensors)


class ScoringModel(LanguageModel):
    """A classifier or a reward model, which reads each row whole and on its own."""

    longest_in_a_tree = 0


def uses_bfloat16(asked: bool | None, device: torch.device) -> bool:
    """By default it does on a GPU that has instructions for it."""
    return device.type == "cuda" and has_bfloat16(device) if asked is None else asked


def open_model(
    tokenizer: Tokenizer,
    purpose: Purpose,
    device: torch.device = CPU,
    is_mixed_precision: bool = False,
    micro_batch_tokens: int = MICRO_BATCH_TOKENS,
) -> LanguageModel:
    """The frozen model that the tokenizer belongs to."""
    dtype = torch.bfloat16 if is_mixed_precision else torch.float32
    module = load_module(tokenizer.source, purpose, device, dtype)
    if purpose != "generator":  # it finds a row's last token by this
        module.config.get_text_config().pad_token_id = tokenizer.pad
    kind = LanguageModel if purpose == "generator" else ScoringModel
    return kind(module, tokenizer, device, is_mixed_precision, micro_batch_tokens)


class _LogProbsAt(torch.autograd.Function):
    """`logits.log_softmax(-1)[sources, targets]`, whose gradient needs no further large tensor."""

    @staticmethod
    def forward(context: Any, logits: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        context.saved = logits.log_softmax(-1), sources, targets
        picked: Tensor = context.saved[0][sources, targets]
        return picked

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (all_log_probs, sources, targets), context.saved = context.saved, None
        totals = gradient.new_zeros(len(all_log_probs)).index_put_((sources,), gradient, True)
        logit_gradients = all_log_probs.exp_().mul_(-totals[:, None])
        return logit_gradients.index_put_((sources, targets), gradient, True), None, None


log_probs_at: Callable[[Tensor, Tensor, Tensor], Tensor] = _LogProbsAt.apply
