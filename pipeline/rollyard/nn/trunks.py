"""What the actor and the critic may share: a CNN for each image, and an LSTM or a GRU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollyard.core.errors import InputError
from rollyard.nn.network import Image

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.observations import Field, ImageLayout

# Saved policies are rebuilt by the rules in this file, so they are part of that format.
_LARGE_SIDE = 64
_FOR_LARGE = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]  # Mnih et al. (2015)
_FOR_SMALL = [[16, 4, 2], [32, 3, 2]]
_HALVING, _MOST_CELLS = [64, 3, 2], 12 * 12


class Vision(nn.Module):
    def __init__(self, field: Field, settings: PolicySettings) -> None:
        super().__init__()
        assert field.image is not None
        self.layout = layout = field.image
        is_large = min(layout.height, layout.width) >= _LARGE_SIDE
        self.width = 512 if is_large else 128
        convolutions = settings.convolutions
        if convolutions is None:
            convolutions = list(_FOR_LARGE if is_large else _FOR_SMALL)
            while math.prod(sides := _sides(layout, convolutions)) > _MOST_CELLS and min(sides) > 2:
                convolutions.append(_HALVING)
        if min(sides := _sides(layout, convolutions)) < 1:
            raise InputError(
                f"policy.convolutions: these leave nothing of {field.name}, which is "
                f"{layout.height} x {layout.width}. Use smaller kernels or strides."
            )
        channels = settings.frames * layout.before * layout.after
        layers: list[nn.Module] = []
        for outputs, kernel, stride in convolutions:
            layers += [_orthogonal(nn.Conv2d(channels, outputs, kernel, stride)), nn.ReLU(True)]
            channels = outputs
        dense = _orthogonal(nn.Linear(channels * math.prod(sides), self.width))
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())
        self.convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
        self.in_bfloat16 = False  # for its products; the weights stay float32
        # A faster `convolve` that training may put here. It gives None where it would not help.
        self.shortcut: Callable[[Vision, Image], Tensor | None] | None = None

    def forward(self, image: Image) -> Tensor:
        """[rows, width]."""
        if not self.in_bfloat16:
            return self._features(image)
        with torch.autocast(image.pixels.device.type, torch.bfloat16):
            return self._features(image).float()

    def _features(self, image: Image) -> Tensor:
        planes = self.shortcut(self, image) if self.shortcut else None
        if planes is None:
            planes = self.convolve(image)
        seen: Tensor = self.layers[-2](planes.flatten(1))
        return seen.relu()

    def convolve(self, image: Image) -> Tensor:
        """[rows, channels, height, width]. Frames become channels."""
        _, height, width, after = self.layout
        planes = image.pixels.flatten(1).unflatten(1, (-1, height, width, after))
        # Channels last in memory, which is the order that convolutions are fastest in.
        pixels = image._replace(pixels=torch.cat(planes.unbind(1), dim=3)).standardized()
        outputs = pixels.permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            outputs = convolution(outputs).relu_()
        return outputs


def _sides(layout: ImageLayout, convolutions: list[list[int]]) -> list[int]:
    sides = [layout.height, layout.width]
    for _, kernel, stride in convolutions:
        sides = [(side - kernel) // stride + 1 for side in sides]
    return sides


def _orthogonal(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Memory(nn.Module):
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
