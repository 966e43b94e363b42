"""Convolutions that compute each distinct patch of a batch only once. Equals `Vision.convolve`.

Equal patches give equal outputs, and in a game's or a grid's frames most patches are background.
So a layer's output is kept as a table of distinct rows, and a grid of indices into it. The next
layer's patches are equal where their indices are. Gradients flow back through the same tables.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollyard.kernels import kernel
from rollyard.nn.network import Image
from rollyard.nn.vision import Vision

# Where more of the first layer's patches than this are distinct, an ordinary convolution is faster.
_MOST_DISTINCT = 0.25


def convolve_distinct_patches(vision: Vision, image: Image) -> Tensor | None:
    """[rows, channels, height, width], or None for images that are too varied to gain from it."""
    first, *others = vision.convolutions
    _, height, width, after = vision.layout
    size, stride = first.kernel_size[0], first.stride[0]
    # The first layer's patches overlap, so the pixels are compared in the cells that tile them.
    cell = math.gcd(size, stride)
    pixels = image.pixels.contiguous().numpy().reshape(len(image.pixels), -1, height, width * after)
    word = math.gcd(cell * after, width * after, 4)  # this many bytes are compared at once
    words, shape = pixels.view(f"u{word}"), (cell, cell * after // word)
    indices, cells = _distinct(words, shape, shape, _MOST_DISTINCT)
    if indices is None:
        return None
    table = image._replace(pixels=torch.from_numpy(cells.view(np.uint8))).standardized()

    # [outputs, planes, after, cells down, cell, cells across, cell], in the order of a patch.
    weight = first.weight.view(len(first.weight), -1, after, size // cell, cell, size // cell, cell)
    layers = [(weight.permute(0, 3, 5, 1, 4, 6, 2), first.bias, stride // cell, _MOST_DISTINCT)]
    layers += [(each.weight.permute(0, 2, 3, 1), each.bias, each.stride[0], 1) for each in others]
    for weight, bias, stride, most in layers:
        side = weight.shape[1]
        indices, patches = _distinct(indices[:, None], (side, side), (stride, stride), most)
        if indices is None:
            return None
        table = linear(_rows_of(table, patches).flatten(1), weight.flatten(1), bias).relu_()
    return _rows_of(table, indices).permute(0, 3, 1, 2)


def use_distinct_patches(network: nn.Module) -> None:
    """For a network that trains on a CPU. An exported one does without, and so without numba."""
    for module in network.modules():
        if isinstance(module, Vision) and module.convolutions:
            module.shortcut = convolve_distinct_patches


def _distinct(
    grid: np.ndarray, size: tuple[int, int], stride: tuple[int, int], most: float
) -> tuple[np.ndarray | None, np.ndarray]:
    """Each patch's index, and the distinct patches. There are no indices past the share `most`."""
    rows, planes, *sides = grid.shape
    down, across = ((side - size[i]) // stride[i] + 1 for i, side in enumerate(sides))
    indices = np.empty((rows, down, across), np.uint32)
    patches = np.empty((int(most * indices.size) + 1, planes * math.prod(size)), grid.dtype)
    slots = np.zeros(1 << (2 * len(patches)).bit_length(), np.uint32)
    corners = np.indices((planes, *size)).reshape(3, -1)
    offsets = np.asarray(np.ravel_multi_index(tuple(corners), grid.shape[1:]), np.uint32)
    steps = stride[0] * sides[1], stride[1]
    count = _find_distinct(grid.reshape(rows, -1), offsets, *steps, slots, patches, indices)
    return (None if count == len(patches) else indices), patches[:count]


@kernel
def _find_distinct(
    grid: np.ndarray,
    offsets: np.ndarray,
    step_down: int,
    step_across: int,
    slots: np.ndarray,
    patches: np.ndarray,
    indices: np.ndarray,
) -> int:
    """Fill `patches` and `indices`, and return how many are distinct. Gives up if `patches` fills.

    `slots` is a hash table with linear probing. Each holds the index of a patch plus one, or zero.
    """
    count, length, last_slot = 0, len(offsets), len(slots) - 1
    rows, down, across = indices.shape
    for row in range(rows):
        for y in range(down):
            for x in range(across):
                corner, digest = np.uint32(y * step_down + x * step_across), np.int64(0)
                for i in range(length):
                    patches[count, i] = value = grid[row, corner + offsets[i]]
                    digest = (digest + np.int64(value)) * 0x2545F4914F6CDD1D
                slot = (digest >> 32) & last_slot
                while slots[slot] != 0:
                    known, difference = slots[slot] - 1, np.int64(0)
                    for i in range(length):
                        difference |= np.int64(patches[known, i] ^ patches[count, i])
                    if difference == 0:
                        break
                    slot = (slot + 1) & last_slot
                if slots[slot] == 0:
                    count += 1
                    slots[slot] = count
                    if count == len(patches):
                        return count
                indices[row, y, x] = slots[slot] - 1
    return count


def _rows_of(table: Tensor, indices: np.ndarray) -> Tensor:
    rows: Tensor = _Gather.apply(table, indices.reshape(-1))
    return rows.unflatten(0, indices.shape)


class _Gather(torch.autograd.Function):
    """`table[indices]`. For rows this short, torch's own backward pass is several times slower."""

    @staticmethod
    def forward(context: Any, table: Tensor, indices: np.ndarray) -> Tensor:
        context.indices, context.rows = indices, len(table)
        return table.index_select(0, torch.from_numpy(indices.view(np.int32)))

    @staticmethod
    def backward(context: Any, by_rows: Tensor) -> tuple[Tensor, None]:
        by_table = torch.zeros(context.rows, by_rows.shape[1])
        _add_rows(by_table.numpy(), context.indices, by_rows.float().contiguous().numpy())
        return by_table, None


@kernel
def _add_rows(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> None:
    for row in range(len(indices)):
        target, source = table[indices[row]], rows[row]
        for i in range(len(source)):
            target[i] += source[i]
