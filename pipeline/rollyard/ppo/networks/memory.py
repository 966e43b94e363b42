"""An LSTM or a GRU, over single steps or over sequences of uneven length."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollyard.experiment.schema import PolicySettings


class Memory(nn.Module):
    """Its state is one row: the output, and after it an LSTM's cell."""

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
        # The second gate of both kinds keeps the old state. Its units start out holding on for
        # different spans, up to some tens of steps (Tallec and Ollivier, 2018, arXiv:1804.11188).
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
        """The sequences are laid side by side, padded at their ends, for one call of `rnn`."""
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
        initial = state[None, first_rows]
        parts = tuple(part.contiguous() for part in initial.split(self.size, dim=2))
        outputs: Tensor = self.rnn(padded, parts if self.is_lstm else parts[0])[0]
        return outputs.flatten(0, 1).index_select(0, places)
