"""Where learning runs: on a GPU, and on several learners that share each update."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from rollyard.core.errors import InputError, ProcessLostError


def require_gpu(is_asked: bool) -> None:
    """Raise if a requested GPU is unavailable. RLlib would silently fall back to the CPU."""
    if is_asked and not torch.cuda.is_available():
        raise InputError(
            f"A GPU is asked for, but torch {torch.__version__} cannot use one here. "
            "Install a CUDA build of torch, or ask for no GPU."
        )


class Learners:
    """The learners that share an update. Each holds the rollout of some of the envs.

    They talk over torch's default process group, Gloo on CPUs and NCCL on GPUs, which a single
    learner does not need. Every learner must make the same calls in the same order.
    """

    def __init__(self, size: int = 1) -> None:
        self.size = size

    def gather(self, value: Any) -> list[Any]:
        """Each learner's value, in the same order for all."""
        values = [value] * self.size
        if self.size > 1:
            with _partner_may_be_lost():
                torch.distributed.all_gather_object(values, value)
        return values

    def joined(self, *arrays: np.ndarray, axis: int = 0) -> list[np.ndarray]:
        """Concatenate each of `arrays` across all the learners."""
        if self.size == 1:
            return list(arrays)
        return [np.concatenate(parts, axis) for parts in zip(*self.gather(arrays), strict=True)]

    def average(self, tensor: Tensor, weight: int) -> Tensor:
        """The weighted mean, since the learners' parts of a minibatch may differ in size."""
        total = torch.cat([tensor * weight, tensor.new_full((1,), weight)])
        with _partner_may_be_lost():
            torch.distributed.all_reduce(total)
        return total[:-1] / total[-1].clamp(min=1)


ONE_LEARNER = Learners()


@contextlib.contextmanager
def _partner_may_be_lost() -> Iterator[None]:
    """A learner hears of another's death as a broken connection."""
    try:
        yield
    except RuntimeError as error:
        raise ProcessLostError(f"A learner lost its connection to the others: {error}") from error
