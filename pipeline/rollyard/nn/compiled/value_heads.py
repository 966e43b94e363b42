"""The values and the gradients of the heads in nn/value_heads.py, which these must equal."""

import math
from typing import Any, NamedTuple

import numpy as np

from rollyard.kernels import kernel, kernel_inlined
from rollyard.nn.compiled.mlp import exp


class Head(NamedTuple):
    """With one atom it is the scalar head, and otherwise the categorical one."""

    atoms: np.ndarray
    gradient: np.ndarray  # [atoms]: of the latest loss, for that value's outputs
    targets: np.ndarray  # scratch, [atoms]

    @classmethod
    def over(cls, atoms: np.ndarray) -> "Head":
        return cls(atoms, np.zeros_like(atoms), np.zeros_like(atoms))


@kernel_inlined
def squared_error(value: float, target: float) -> tuple[float, float]:
    """The scalar head's loss, and its gradient for the value."""
    error = value - target
    return error * error, 2 * error


@kernel
def mean_of(head: Head, logits: np.ndarray) -> np.float32:
    """The categorical value of the first `logits`. It leaves their softmax in `gradient`."""
    atoms, probabilities = head.atoms, head.gradient
    largest, total, mean = logits[0], np.float32(0), np.float32(0)
    for i in range(len(atoms)):
        largest = max(largest, logits[i])
    for i in range(len(atoms)):
        probabilities[i] = exp(logits[i] - largest)
        total += probabilities[i]
    for i in range(len(atoms)):
        probabilities[i] /= total
        mean += probabilities[i] * atoms[i]
    return mean


@kernel_inlined
def td_loss(
    head: Head, outputs: np.ndarray, reward: float, discount: float, next_outputs: np.ndarray
) -> tuple[float, float, Any]:
    """The loss, the error and the value of the first outputs. It fills `head.gradient`."""
    if len(head.atoms) == 1:
        loss, gradient = squared_error(outputs[0], reward + discount * next_outputs[0])
        head.gradient[0] = gradient
        return loss, abs(gradient) / 2, outputs[0]
    _project(head, next_outputs, reward, discount)
    value, likeliest, loss = mean_of(head, outputs), 0, 0.0
    for atom in range(len(head.atoms)):
        likeliest = atom if outputs[atom] > outputs[likeliest] else likeliest
    log_total = outputs[likeliest] - math.log(head.gradient[likeliest])
    for atom in range(len(head.atoms)):
        loss -= head.targets[atom] * (outputs[atom] - log_total)
        head.gradient[atom] -= head.targets[atom]
    return loss, loss, value


@kernel_inlined
def _project(head: Head, logits: np.ndarray, reward: float, discount: float) -> None:
    """Fill `head.targets` with the next state's distribution, moved by the step."""
    atoms, probabilities, targets = head
    mean_of(head, logits)
    targets[:] = 0
    last = len(atoms) - 1
    for atom in range(len(atoms)):
        place = (reward + discount * atoms[atom] - atoms[0]) * (last / (atoms[last] - atoms[0]))
        place = min(place, last) if place > 0 else 0.0
        below = min(int(place), last - 1)
        targets[below] += probabilities[atom] * (below + 1 - place)
        targets[below + 1] += probabilities[atom] * (place - below)
