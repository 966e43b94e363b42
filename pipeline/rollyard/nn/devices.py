"""Where learning runs: on a GPU, and on several learners that share each update."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from rollyard.core.errors import InputError, ProcessLostError


def training_device(is_gpu_asked: bool) -> torch.device:
    """Raises if a requested GPU cannot be used, where RLlib would fall back to the CPU."""
    if not is_gpu_asked:
        return torch.device("cpu")
    if not (torch.version.cuda or torch.version.hip):
        raise InputError(
            f"A GPU is asked for, but torch {torch.__version__} is built for CPUs only. "
            "Install a CUDA build of torch, or ask for no GPU."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise InputError(
            f"A GPU is asked for, but torch {torch.__version__} cannot use one here: {error}\n"
            f"It needs a driver for CUDA {torch.version.cuda}, and `nvidia-smi` shows the newest "
            "that this driver has. Update the driver, or install a CUDA build of torch for that."
        ) from None
    # By default cuDNN may pick algorithms whose sums differ from run to run.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return torch.device("cuda", 0)


def facts_of(device: torch.device) -> dict[str, str]:
    facts = {"device": str(device)}
    if device.type == "cuda":  # to every trial, its own card is cuda:0
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        facts["gpu"] = f"{torch.cuda.get_device_name(device)}, card {card}"
    return facts


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for bfloat16. Without them, that is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def release_gpu() -> None:
    """Hand cached memory back to the trials that share the card.

    After a fault on the device, every later call of this process fails, so it counts as lost.
    """
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError as error:
            raise ProcessLostError(f"This process can no longer use its GPU: {error}") from error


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

    def total(self, sums: np.ndarray) -> np.ndarray:
        """Add up each learner's `sums`. Only such summaries travel, never a batch's rows."""
        return sums if self.size == 1 else np.sum(self.gather(sums), axis=0)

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
