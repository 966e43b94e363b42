"""What carries an episode's past to the present step: an LSTM, a GRU or a transformer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings

# Saved policies are rebuilt with these, so they are part of that format.
_LAYERS, _HEADS = 2, 4


class Recurrent(nn.Module):
    """An LSTM or a GRU. Its state is one row: the output, and after it an LSTM's cell."""

    def __init__(self, inputs: int, settings: PolicySettings) -> None:
        super().__init__()
        self.size, self.is_lstm = settings.memory_size, settings.memory == "lstm"
        self.state_width = 2 * self.size if self.is_lstm else self.size
        self.rnn = (nn.LSTM if self.is_lstm else nn.GRU)(inputs, self.size)
        input_weight, state_weight, input_bias, state_bias = self.rnn.parameters()
        nn.init.normal_(input_weight, std=inputs**-0.5)
        nn.init.orthogonal_(state_weight)
        nn.init.zeros_(input_bias)
        nn.init.zeros_(state_bias)
        # The second gate (LSTM forget, GRU update) keeps the old state. Its biases start at
        # time scales of up to some tens of steps (Tallec and Ollivier, 2018, arXiv:1804.11188).
        with torch.no_grad():
            keep = torch.linspace(1, 32, self.size).log()
            state_bias[self.size : 2 * self.size] = keep

    def forward(
        self, embedding: Tensor, state: Tensor, starts: np.ndarray | None
    ) -> tuple[Tensor, Tensor]:
        """The output of each row and, for single steps, the next state."""
        if starts is not None:
            return self._sequences(embedding, state, starts), state
        state = self._step(embedding, state)
        return state[:, : self.size], state

    def _step(self, embedding: Tensor, state: Tensor) -> Tensor:
        """Equals one step of `rnn`. Written out, it is quicker to call and exports to ONNX."""
        input_weight, state_weight, input_bias, state_bias = self.rnn.parameters()
        new = linear(embedding, input_weight, input_bias)
        old = linear(state[:, : self.size], state_weight, state_bias)
        if self.is_lstm:
            write, keep, content, show = (new + old).chunk(4, dim=1)
            cell = keep.sigmoid() * state[:, self.size :] + write.sigmoid() * content.tanh()
            return torch.cat([show.sigmoid() * cell.tanh(), cell], dim=1)
        gates = 2 * self.size
        consult, keep = (new[:, :gates] + old[:, :gates]).sigmoid().chunk(2, dim=1)
        content = (new[:, gates:] + consult * old[:, gates:]).tanh()
        return keep * state + (1 - keep) * content

    def _sequences(self, embedding: Tensor, state: Tensor, starts: np.ndarray) -> Tensor:
        padded, initial, places = _side_by_side(embedding, state, starts)
        parts = tuple(part.contiguous() for part in initial[None].split(self.size, dim=2))
        outputs: Tensor = self.rnn(padded, parts if self.is_lstm else parts[0])[0]
        return outputs.flatten(0, 1).index_select(0, places)


class Transformer(nn.Module):
    """Each layer attends to its own inputs at this step and at the `window` steps before it.

    As in Transformer-XL (Dai et al., 2019, arXiv:1901.02860), those of the steps before a sequence
    are kept as they were, and pass no gradient. The state is one row: how many steps it holds,
    and then each layer's inputs, oldest first.
    """

    def __init__(self, inputs: int, settings: PolicySettings) -> None:
        super().__init__()
        self.size, self.window = settings.memory_size, settings.memory_steps
        self.state_width = 1 + _LAYERS * self.window * self.size
        self.project, self.norm = nn.Linear(inputs, self.size), nn.LayerNorm(self.size)
        self.blocks = nn.ModuleList(_Block(self.size, self.window) for _ in range(_LAYERS))

    def forward(
        self, embedding: Tensor, state: Tensor, starts: np.ndarray | None
    ) -> tuple[Tensor, Tensor]:
        """The output of each row and, for single steps, the next state."""
        if starts is None:
            outputs, state = self._attend(embedding[:, None], state)
            return outputs[:, 0], state
        padded, initial, places = _side_by_side(embedding, state, starts)
        outputs, _ = self._attend(padded.transpose(0, 1), initial)
        return outputs.transpose(0, 1).flatten(0, 1).index_select(0, places), state

    def _attend(self, sequences: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """[sequences, steps, inputs] to [sequences, steps, size], and the state after them."""
        window, steps = self.window, sequences.shape[1]
        held, past = state[:, :1], state[:, 1:].unflatten(1, (_LAYERS, window, self.size))
        keys = torch.arange(window + steps, device=state.device)
        distances = keys[window:, None] - keys  # [steps, keys]
        is_visible = (distances >= 0) & (distances <= window) & (keys >= window - held)[:, None]
        x, kept = self.project(sequences), [(held + steps).clamp(max=window)]
        for block, earlier in zip(self.blocks, past.unbind(1), strict=True):
            tokens = torch.cat([earlier, x], dim=1)
            kept.append(tokens[:, steps:].flatten(1))
            x = block(tokens, distances.clamp(0, window), is_visible)
        return self.norm(x), torch.cat(kept, dim=1)


class _Block(nn.Module):
    """Attention and then an MLP, each after a layer norm and beside a skip connection."""

    def __init__(self, size: int, window: int) -> None:
        super().__init__()
        self.heads, self.window = math.gcd(size, _HEADS), window
        self.norm, self.query = nn.LayerNorm(size), nn.Linear(size, size)
        self.key_value, self.mix = nn.Linear(size, 2 * size, bias=False), nn.Linear(size, size)
        # It tells the steps apart: each head learns a bias for each distance back in time.
        self.distance_bias = nn.Parameter(torch.zeros(self.heads, window + 1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size)
        )

    def forward(self, tokens: Tensor, distances: Tensor, is_visible: Tensor) -> Tensor:
        """The outputs for the `tokens` after the first `window`."""
        normed = self.norm(tokens)
        queries, keys, values = (  # [sequences, heads, tokens, size / heads]
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normed[:, self.window :]), *self.key_value(normed).chunk(2, 2))
        )
        scores = queries @ keys.transpose(2, 3) / math.sqrt(keys.shape[3])
        scores = (scores + self.distance_bias[:, distances]).where(is_visible[:, None], -math.inf)
        attended = (scores.softmax(dim=3) @ values).transpose(1, 2).flatten(2)
        x: Tensor = tokens[:, self.window :] + self.mix(attended)
        return x.add(self.mlp(x))


def _side_by_side(
    embedding: Tensor, state: Tensor, starts: np.ndarray
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows as [steps, sequences, width], padded at the ends of the sequences.

    Also returns each sequence's first state, and each row's place among the padded ones.
    """
    firsts, sequence = np.flatnonzero(starts), starts.cumsum() - 1
    time = np.arange(len(starts)) - firsts[sequence]
    steps, count = int(time.max()) + 1, len(firsts)
    # A blocking copy would wait for all that a GPU has yet to do.
    places, first_rows = (
        torch.from_numpy(rows).to(state.device, non_blocking=True)
        for rows in (time * count + sequence, firsts)
    )
    padded = embedding.new_zeros(steps * count, embedding.shape[1])
    padded = padded.index_copy(0, places, embedding).unflatten(0, (steps, count))
    return padded, state[first_rows], places
