"""Generating completions, from exactly the distribution whose probabilities training uses.

`generate` of Transformers is not used. It keeps the top 50 tokens by default, takes over the
model's own settings, and computes a prompt again for each completion.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from rollyard.core.errors import InputError, RunError
from rollyard.nn.language.model import LanguageModel
from rollyard.nn.language.packing import Ids, as_padded
from rollyard.nn.language.prefix_cache import PrefixCache
from rollyard.nn.language.tokenizer import Tokenizer

# The cache of a pass holds up to this many times the tokens of a micro-batch with gradients.
CACHED_PER_MICRO_BATCH = 16
KEPT_PER_MICRO_BATCH = 32  # and one that is kept between turns is emptied past this many


class Request(NamedTuple):
    """`noise` has a uniform number for each token that may be drawn.

    So a completion depends neither on the rest of its batch nor on which process samples it.
    """

    prompt: Ids
    noise: np.ndarray


class Sampling(NamedTuple):
    temperature: float = 1.0
    is_greedy: bool = False
    stop_strings: Sequence[str] = ()  # a completion is finished once it holds one of these
    draws_by_race: bool = False  # for batches whose make-up may differ from run to run


class Completion(NamedTuple):
    ids: Ids  # with the end token, if it has reached one
    log_probs: np.ndarray
    is_finished: bool


def text_of(tokenizer: Tokenizer, prompt: Ids, completion: Completion, sampling: Sampling) -> str:
    """A stop string stays in it, and what its last token has after that does not."""
    text = tokenizer.text_of(completion.ids, prompt)
    ends = [text.index(stop) + len(stop) for stop in sampling.stop_strings if stop in text]
    return text[: min(ends, default=None)]


def sample(
    model: LanguageModel, requests: Sequence[Request], sampling: Sampling
) -> list[Completion]:
    completions = sample_turn(model, requests, sampling)
    keep_up_with_shards(model)
    return completions


@torch.no_grad()
def sample_turn(
    model: LanguageModel,
    requests: Sequence[Request],
    sampling: Sampling,
    cache: PrefixCache | None = None,
) -> list[Completion]:
    """After the last turn, a shard of a model has to `keep_up_with_shards`."""
    prompts = [request.prompt for request in requests]
    order = sorted(range(len(requests)), key=lambda index: (-len(prompts[index]), prompts[index]))
    most_new = max((len(request.noise) for request in requests), default=0)
    most_cached = CACHED_PER_MICRO_BATCH * model.micro_batch_tokens
    completions: dict[int, Completion] = {}
    while order:
        longest = len(prompts[order[0]]) + most_new
        count = max(most_cached // longest, 1)
        if len(prompts[order[0]]) >= (threshold := model.tokenizer.rescaled_above):
            count = sum(len(prompts[index]) >= threshold for index in order[:count])
        chosen, order = sorted(order[:count], key=prompts.__getitem__), order[count:]
        together = [requests[index] for index in chosen]
        if cache is not None and longest <= min(cache.longest, threshold):
            if len(cache) > KEPT_PER_MICRO_BATCH * model.micro_batch_tokens:
                cache.clear()
            with cache.attending():
                sampled = _sample_together(model, together, sampling, cache)
        else:
            sampled = _sample_together(model, together, sampling, None)
        completions |= dict(zip(chosen, sampled, strict=True))
    return [completions[index] for index in range(len(requests))]


@torch.no_grad()
def keep_up_with_shards(model: LanguageModel) -> None:
    while model.most_among_shards(0):
        model.forward(model.filler())


def _sample_together(
    model: LanguageModel, requests: list[Request], sampling: Sampling, cache: PrefixCache | None
) -> list[Completion]:
    """Requests that agree so far share one line of the batch, and a finished one leaves it."""
    ends, finished = model.tokenizer.ends, set[int]()
    # A token has at least one byte, so a stop string that has just appeared lies within so many.
    tail = max((len(stop.encode()) + 1 for stop in sampling.stop_strings), default=0)
    prompts = {
        prompt: line for line, prompt in enumerate(dict.fromkeys(r.prompt for r in requests))
    }
    line_of = {index: prompts[request.prompt] for index, request in enumerate(requests)}
    ids: list[list[int]] = [[] for _ in requests]
    log_probs: list[list[float]] = [[] for _ in requests]
    decoder = _Decoder(model, [*prompts]) if cache is None else _TreeDecoder(cache, [*prompts])
    while True:
        active = list(line_of)
        noise = [requests[index].noise[len(ids[index])] for index in active]
        drawn = _draw(decoder.logits, list(line_of.values()), noise, sampling)
        branches: dict[tuple[int, int], int] = {}  # (the line so far, the token) gives the new line
        for index, token, log_prob in zip(active, *drawn, strict=True):
            ids[index].append(token)
            log_probs[index].append(log_prob)
            line = line_of.pop(index)
            end = model.tokenizer.text_of(ids[index][-tail:], with_frame=True) if tail else ""
            if token in ends or any(stop in end for stop in sampling.stop_strings):
                finished.add(index)
            elif len(ids[index]) < len(requests[index].noise):
                line_of[index] = branches.setdefault((line, token), len(branches))
        if not branches:
            break
        decoder.advance([line for line, _ in branches], [token for _, token in branches])
    return [
        Completion(tuple(own), np.array(values, np.float32), index in finished)
        for index, (own, values) in enumerate(zip(ids, log_probs, strict=True))
    ]


def _draw(
    logits: torch.Tensor, lines: list[int], noise: list[float], sampling: Sampling
) -> tuple[list[int], list[float]]:
    """A token for each request, with its log-probability. This is faster than `multinomial`."""
    probabilities = (logits.float() / sampling.temperature).softmax(-1)
    at = torch.tensor(lines, device=logits.device)
    if sampling.is_greedy:
        tokens = probabilities.argmax(-1)[at]
    elif sampling.draws_by_race:
        tokens = _winners(probabilities, at, noise)
    else:
        cumulative = probabilities.cumsum(-1)[at]
        # Below the total also after rounding, so that it falls on a token that can be drawn.
        levels = cumulative.new_tensor(noise)[:, None].clamp(max=1 - 1e-7) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, levels, right=True)[:, 0]
    log_probs = probabilities[at, tokens.clamp(max=logits.shape[-1] - 1)].log()
    if log_probs.isnan().any():
        raise RunError("The model's probabilities are not numbers. If it is training, lower lr.")
    return tokens.tolist(), log_probs.tolist()


def _winners(probabilities: torch.Tensor, lines: torch.Tensor, noise: list[float]) -> torch.Tensor:
    """Of tokens that wait exponential times at their probabilities' rates, the first is a sample.

    Rounding changes the winner only in a near tie, whereas it shifts a cumulative sum past many
    rare tokens. Blocks of tokens race first, and then the winner's own, which needs few numbers.
    """
    side = math.isqrt(probabilities.shape[1] - 1) + 1
    padded = torch.nn.functional.pad(probabilities, (0, side**2 - probabilities.shape[1]))
    blocks = padded.unflatten(1, (side, side))
    rngs = (np.random.default_rng(int(number * 2**53)) for number in noise)
    times = blocks.new_tensor(np.array([rng.standard_exponential((2, side)) for rng in rngs]))
    block = (blocks.sum(2)[lines] / times[:, 0]).argmax(1)
    return block * side + (blocks[lines, block] / times[:, 1]).argmax(1)


class _TreeDecoder:
    """As `_Decoder`, over a cache that outlasts it."""

    def __init__(self, cache: PrefixCache, prompts: list[Ids]) -> None:
        self._cache = cache
        self._paths, self.logits = cache.read([np.zeros(0)] * len(prompts), prompts)

    def advance(self, lines: list[int], tokens: list[int]) -> None:
        paths = [self._paths[line] for line in lines]
        self._paths, self.logits = self._cache.read(paths, [(token,) for token in tokens])


class _Decoder:
    """The logits of the next token for each line, with the cache that leads up to them."""

    def __init__(self, model: LanguageModel, prompts: list[Ids]) -> None:
        self._model, self._cache = model, None
        layout = as_padded(prompts, model.tokenizer.pad, on_the_left=not model.is_encoder_decoder)
        ids, self._mask = model.tensor(layout.ids), model.tensor(layout.attends).long()
        if model.is_encoder_decoder:
            with model.precision():
                encoded = model.module.get_encoder()(input_ids=ids, attention_mask=self._mask)
            self._encoded = encoded.last_hidden_state
            ids = ids.new_full((len(ids), 1), model.decoder_start)
        self._read(ids)

    def advance(self, lines: list[int], tokens: list[int]) -> None:
        """Each new line is one of the lines so far, followed by a token."""
        model = self._model
        if self._cache is None:
            raise InputError(
                f"model: a {type(model.module).__name__} keeps no cache of attention, which "
                "Rollyard samples with. Choose a transformer."
            )
        if lines != list(range(len(self.logits))):
            self._cache.reorder_cache(kept := model.tensor(lines))
            self._mask = self._mask[kept]
            if model.is_encoder_decoder:
                self._encoded = self._encoded[kept]
        if not model.is_encoder_decoder:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._read(model.tensor(tokens)[:, None])

    def _read(self, ids: torch.Tensor) -> None:
        inputs: dict[str, Any]
        if self._model.is_encoder_decoder:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(self._encoded)}
        else:
            # Without positions, padding on the left would shift those of the real tokens.
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"input_ids": ids, "position_ids": positions, "logits_to_keep": 1}
        self._model.most_among_shards(1)
        output = self._model.call(
            **inputs, attention_mask=self._mask, cache=self._cache, use_cache=True
        )
        self.logits, self._cache = output.logits[:, -1], output.get("cache")
