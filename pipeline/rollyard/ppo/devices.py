"""Refusing a GPU that torch cannot use. RLlib would carry on with the CPU, and say nothing."""

import torch

from rollyard.errors import InputError


def require_gpu(is_asked: bool) -> None:
    if is_asked and not torch.cuda.is_available():
        raise InputError(
            f"A GPU is asked for, but torch {torch.__version__} cannot use one here. "
            "Install a CUDA build of torch, or ask for no GPU."
        )
