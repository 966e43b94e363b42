"""Tensors among several learners: each has a copy, or with FSDP a shard."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.distributed
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rollyard.nn.devices import Learners
from rollyard.nn.language.model import LanguageModel
from rollyard.nn.language.packing import by_length
from rollyard.nn.language.tuning import stacks_of

_MOST_SENT_AT_ONCE = 2**24  # numbers, of which sending makes a few copies


def sharded(model: LanguageModel, device: torch.device, learners: Learners) -> LanguageModel:
    """Each learner keeps a part of every block, and gathers one block at a time to compute."""
    mesh = init_device_mesh(device.type, (learners.size,))
    for part in [*(block for stack in stacks_of(model.module) for block in stack), model.module]:
        fully_shard(part, mesh=mesh, reshard_after_forward=True)

    def most(own: int) -> int:
        numbers = np.zeros(learners.size)
        numbers[torch.distributed.get_rank()] = own
        return int(learners.total(numbers).max())

    model = replace(model, device=device, most_among_shards=most)
    model.longest_in_a_tree  # noqa: B018  (its forward passes come now, on every learner at once)
    return model


def gathered(tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Whole copies in the host's memory for the first learner, and None for the others."""
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    copies = {}
    for name, tensor in tensors.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if is_first:
            copies[name] = whole.detach().to("cpu", copy=True).contiguous()
    return copies if is_first else None


@torch.no_grad()
def fill(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Each takes its value, or its own shard of that."""
    for name, tensor in tensors.items():
        value = values[name]
        if isinstance(tensor, DTensor) and not isinstance(value, DTensor):
            value = distribute_tensor(
                value, tensor.device_mesh, tensor.placements, src_data_rank=None
            )
        tensor.copy_(value)


def average_and_clip(gradients: list[Tensor], learners: Learners, max_norm: float) -> float:
    """In place. FSDP has already averaged the sharded ones. Returns the norm before clipping."""
    copies = [each for each in gradients if not isinstance(each, DTensor)]
    shards = [each.to_local() for each in gradients if isinstance(each, DTensor)]
    if learners.size > 1:
        sizes = [each.numel() for each in copies]
        for indices in by_length(sizes, _MOST_SENT_AT_ONCE):
            mean = learners.average(torch.cat([copies[at].flatten() for at in indices]), weight=1)
            for at, part in zip(indices, mean.split([sizes[at] for at in indices]), strict=True):
                copies[at].copy_(part.view_as(copies[at]))
    squared = float(torch.nn.utils.get_total_norm(copies)) ** 2
    if shards:
        own = float(torch.nn.utils.get_total_norm(shards)) ** 2
        squared += learners.total(np.array([own]))[0]
    if (norm := math.sqrt(squared)) > max_norm:
        for gradient in (*copies, *shards):
            gradient.mul_(max_norm / norm)
    return norm
