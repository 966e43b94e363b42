"""What the two engines have in common: their inputs, their outputs and their optimiser's state."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from rollyard.environment.inputs import Inputs

ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-5
# Keeps exp() finite when the policy has moved very far from the one that acted.
MAX_LOG_RATIO = 20.0


class Batch(NamedTuple):
    """One row per transition; numbers are contiguous float32."""

    inputs: Inputs
    sequence_starts: np.ndarray  # [rows]: false where memory carries on from the env's last step
    decisions: np.ndarray  # [rows, actions]
    log_probs: np.ndarray  # [rows], under the policy that acted
    advantages: np.ndarray  # [rows]
    value_targets: np.ndarray  # [rows]


class Coefficients(NamedTuple):
    """The numbers of one update, schedules applied. Infinity switches a limit off."""

    lr: float
    clip: float
    entropy_coef: float
    value_coef: float
    max_grad_norm: float
    target_kl: float


class Diagnostics(NamedTuple):
    """Means over the minibatches of an update, and how many epochs it ran."""

    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float
    grad_norm: float
    epochs: float


@dataclass
class AdamState:
    """Flat, like `Network.weights`. `gradient` is that of the last minibatch, unclipped."""

    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    steps: int = 0

    @classmethod
    def fresh(cls, weights: Tensor) -> "AdamState":
        gradient, first_moment, second_moment = weights.new_zeros(3, len(weights))
        return cls(gradient, first_moment, second_moment)


class Engine(Protocol):
    def values(self, inputs: Inputs) -> np.ndarray:
        """The critic on each row."""

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        """Minibatch i of epoch e is the rows `order[e, bounds[i]:bounds[i + 1]]`."""
