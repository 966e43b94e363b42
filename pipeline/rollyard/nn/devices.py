"""Where learning runs: on a GPU, and on several learners that share each update."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from rollyard.core.errors import InputError, ProcessLostError

# For more numbers than this, bandwidth counts for more than rounds, and a ring uses less of it.
_MOST_FOR_DOUBLING = 2**16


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
    # Torch advises `flatten_parameters`, which would move the weights out of the vector Adam steps.
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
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

    def __init__(self, size: int = 1, device: torch.device | str = "cpu") -> None:
        self.size, self._device = size, device

    def total(self, sums: np.ndarray) -> np.ndarray:
        """Add up each learner's `sums`. Only such summaries travel, never a batch's rows."""
        if self.size == 1:
            return sums
        tensor = torch.tensor(sums, dtype=torch.float64, device=self._device)
        return self._add_up(tensor).numpy(force=True)

    def average(self, tensor: Tensor, weight: int) -> Tensor:
        """The weighted mean, since the learners' parts of a minibatch may differ in size."""
        total = self._add_up(torch.cat([tensor * weight, tensor.new_full((1,), weight)]))
        return total[:-1] / total[-1].clamp(min=1)

    def _add_up(self, tensor: Tensor) -> Tensor:
        """In place. Every learner gets the very same bits."""
        with _partner_may_be_lost():
            if tensor.is_cpu and tensor.numel() <= _MOST_FOR_DOUBLING:
                _add_by_doubling(tensor, torch.distributed.get_rank(), self.size)
            else:
                torch.distributed.all_reduce(tensor)
        return tensor


def _add_by_doubling(tensor: Tensor, rank: int, size: int) -> None:
    """Recursive doubling: log2(size) rounds, where Gloo's ring takes two for each learner.

    In each round a learner adds the sum so far of the one whose rank differs in that bit. Learners
    beyond the largest power of two hand their part to a partner, and get the result from it.
    """
    paired, received = 1 << (size.bit_length() - 1), torch.empty_like(tensor)
    if rank >= paired:
        torch.distributed.send(tensor, rank - paired)
        torch.distributed.recv(tensor, rank - paired)
        return
    if has_extra := rank + paired < size:
        torch.distributed.recv(received, rank + paired)
        tensor += received
    for bit in range(paired.bit_length() - 1):
        sending = torch.distributed.isend(tensor, partner := rank ^ (1 << bit))
        torch.distributed.recv(received, partner)
        assert sending is not None
        sending.wait()
        tensor += received
    if has_extra:
        torch.distributed.send(tensor, rank + paired)


ONE_LEARNER = Learners()


@contextlib.contextmanager
def _partner_may_be_lost() -> Iterator[None]:
    """A learner hears of another's death as a broken connection."""
    try:
        yield
    except RuntimeError as error:
        raise ProcessLostError(f"A learner lost its connection to the others: {error}") from error
