"""A convolutional network for one image field."""

import math

import torch
from torch import Tensor, nn

from rollyard.environment.images import ImageLayout
from rollyard.environment.observations import Field
from rollyard.errors import InputError
from rollyard.experiment.schema import PolicySettings
from rollyard.ppo.networks.base import Image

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

    def forward(self, image: Image) -> Tensor:
        """[rows, width]. Frames become channels."""
        _, height, width, after = self.layout
        planes = image.pixels.flatten(1).unflatten(1, (-1, height, width, after))
        # Channels last in memory, which is the order that convolutions are fastest in.
        pixels = image._replace(pixels=torch.cat(planes.unbind(1), dim=3)).standardized()
        seen: Tensor = self.layers(pixels.permute(0, 3, 1, 2))
        return seen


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
