"""The learners that share an update. Each holds the rollout of some of the envs."""

from typing import Any

import numpy as np
import torch.distributed
from torch import Tensor


class Team:
    """Over torch's default process group: Gloo on CPUs, NCCL on GPUs. A team of one needs none.

    Every learner must make the same calls in the same order.
    """

    def __init__(self, size: int = 1) -> None:
        self.size = size

    def gather(self, value: Any) -> list[Any]:
        """Each learner's, in the same order for all."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def joined(self, *arrays: np.ndarray, axis: int = 0) -> list[np.ndarray]:
        """Each of `arrays` as it would be with one learner."""
        if self.size == 1:
            return list(arrays)
        return [np.concatenate(parts, axis) for parts in zip(*self.gather(arrays), strict=True)]

    def average(self, tensor: Tensor, weight: int) -> Tensor:
        """Weighted, since the learners' parts of a minibatch may differ in size."""
        total = torch.cat([tensor * weight, tensor.new_full((1,), weight)])
        torch.distributed.all_reduce(total)
        return total[:-1] / total[-1].clamp(min=1)


ALONE = Team()
