"""The values and the gradients of the heads in nn/value_heads.py, which these must equal."""

from typing import NamedTuple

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
def value_of(head: Head, outputs: np.ndarray) -> np.float32:
    """The value of the first `outputs`."""
    value: np.float32 = outputs[0] if len(head.atoms) == 1 else mean_of(head, outputs)
    return value


@kernel_inlined
def differentiate_value(head: Head, outputs: np.ndarray) -> None:
    """Overwrite `outputs` with the gradient of their value."""
    if len(head.atoms) == 1:
        outputs[0] = 1
        return
    value = mean_of(head, outputs)
    for atom in range(len(head.atoms)):
        outputs[atom] = head.gradient[atom] * (head.atoms[atom] - value)


@kernel
def fill_targets(
    head: Head, targets: np.ndarray, reward: float, discount: float, next_outputs: np.ndarray
) -> None:
    """The return of a step, or the next state's distribution of returns as the step moves it."""
    atoms, probabilities, last = head.atoms, head.gradient, len(head.atoms) - 1
    if last == 0:
        targets[0] = reward + discount * next_outputs[0]
        return
    mean_of(head, next_outputs)
    targets[:] = 0
    for atom in range(len(atoms)):
        place = (reward + discount * atoms[atom] - atoms[0]) * (last / (atoms[last] - atoms[0]))
        place = min(place, last) if place > 0 else 0.0
        below = min(int(place), last - 1)
        targets[below] += probabilities[atom] * (below + 1 - place)
        targets[below + 1] += probabilities[atom] * (place - below)


@kernel
def loss_of(head: Head, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, float, float]:
    """The loss, the error and the value of the first outputs. It fills `head.gradient`."""
    if len(head.atoms) == 1:
        loss, gradient = squared_error(np.float64(outputs[0]), targets[0])
        head.gradient[0] = gradient
        return loss, abs(gradient) / 2, np.float64(outputs[0])
    value, likeliest, weighted = mean_of(head, outputs), 0, np.float32(0)
    for atom in range(len(head.atoms)):
        likeliest = atom if outputs[atom] > outputs[likeliest] else likeliest
    log_total = outputs[likeliest] - np.log(head.gradient[likeliest])
    for atom in range(len(head.atoms)):
        weighted += targets[atom] * (log_total - outputs[atom])
        head.gradient[atom] -= targets[atom]
    return np.float64(weighted), np.float64(weighted), np.float64(value)
