"""The CNN that reads an image."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rollyard.core.errors import InputError
from rollyard.nn.network import Image

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.fields import Field, ImageLayout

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
