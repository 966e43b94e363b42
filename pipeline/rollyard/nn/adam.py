"""Adam (Kingma and Ba, 2015) with gradient clipping, on a flat vector of weights."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from rollyard.core.errors import RunError
from rollyard.kernels import kernel, specialize

ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-5
# A dead unit's moments would decay into subnormal numbers, on which a CPU is many times slower.
_NEGLIGIBLE = np.float32(1e-30)


@dataclass
class AdamState:
    """Flat tensors, like `Network.weights`. `gradient` is the last minibatch's, unclipped."""

    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    steps: int = 0

    @classmethod
    def fresh(cls, weights: Tensor) -> "AdamState":
        gradient, first_moment, second_moment = weights.new_zeros(3, len(weights))
        return cls(gradient, first_moment, second_moment)

    def get_state(self) -> dict[str, Any]:
        return {
            "first_moment": self.first_moment.numpy(force=True).copy(),
            "second_moment": self.second_moment.numpy(force=True).copy(),
            "adam_steps": self.steps,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.first_moment.copy_(torch.tensor(state["first_moment"]))
        self.second_moment.copy_(torch.tensor(state["second_moment"]))
        self.steps = state["adam_steps"]

    def differentiate(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """Fill `gradient`. The weights are those of `parameters`, in that order."""
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.gradient)


def adam_step(weights: Tensor, adam: AdamState, lr: float, max_grad_norm: float) -> Tensor:
    """One fused step of Adam on the clipped gradient; returns the norm before clipping.

    It works on the flat tensors that the compiled version shares. An `Optimizer` would keep its
    own, and add seconds of imports to every start.
    """
    norm: Tensor = torch.linalg.vector_norm(adam.gradient)
    gradient = adam.gradient * (max_grad_norm / (norm + 1e-6)).clamp(max=1)
    torch_adam(
        params=[weights],
        grads=[gradient],
        exp_avgs=[adam.first_moment],
        exp_avg_sqs=[adam.second_moment],
        max_exp_avg_sqs=[],
        state_steps=[norm.new_full((), adam.steps)],
        fused=True,
        lr=lr,
        beta1=ADAM_BETA1,
        beta2=ADAM_BETA2,
        eps=ADAM_EPSILON,
        weight_decay=0.0,
        amsgrad=False,
        maximize=False,
    )
    adam.steps += 1
    return norm


@kernel
def compiled_adam_step(
    weights: np.ndarray,
    gradient: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    lr: float,
    max_grad_norm: float,
    steps: int,
) -> float:
    """Equals `adam_step`. `first` and `second` are the moments, and `steps` counts this one."""
    squares = np.float32(0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
    norm = math.sqrt(squares)
    shrink = np.float32(min(max_grad_norm / (norm + 1e-6), 1.0))
    step_size = np.float32(lr / (1 - ADAM_BETA1 ** float(steps)))
    unbias = np.float32(1 / (1 - ADAM_BETA2 ** float(steps)))
    for i in range(len(gradient)):
        clipped = gradient[i] * shrink
        mean = first[i] + np.float32(1 - ADAM_BETA1) * (clipped - first[i])
        square = second[i] + np.float32(1 - ADAM_BETA2) * (clipped * clipped - second[i])
        first[i] = mean = np.float32(0) if abs(mean) < _NEGLIGIBLE else mean
        second[i] = square = np.float32(0) if square < _NEGLIGIBLE else square
        weights[i] -= step_size * mean / (np.sqrt(square * unbias) + np.float32(ADAM_EPSILON))
    return norm


class CompiledAdam:
    """`compiled_adam_step`, bound to one network."""

    def __init__(self, weights: Tensor, adam: AdamState) -> None:
        tensors = weights, adam.gradient, adam.first_moment, adam.second_moment
        self._adam, self._arrays = adam, [tensor.numpy() for tensor in tensors]
        self._step = specialize(compiled_adam_step, *self._arrays, 1.0, 1.0, 1)

    def step(self, lr: float, limit: float) -> float:
        self._adam.steps += 1
        norm: float = self._step(*self._arrays, lr, limit, self._adam.steps)
        return norm


def require_finite(diagnostics: Iterable[float], env_steps: int) -> None:
    if not all(map(math.isfinite, diagnostics)):
        raise RunError(
            f"Training diverged after {env_steps:,} steps: the loss is not finite. Lower "
            "params.lr, and keep normalisation and params.max_grad_norm on."
        )
