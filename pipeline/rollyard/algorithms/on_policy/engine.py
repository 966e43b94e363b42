"""The inputs and outputs that the two engines share."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rollyard.environment.spaces.inputs import Inputs

# Keeps exp() finite when the policy has moved very far from the one that acted.
MAX_LOG_RATIO = 20.0


class Batch(NamedTuple):
    """One row per transition; numbers are contiguous float32."""

    inputs: Any  # from `Engine.hold`
    sequence_starts: np.ndarray  # [rows]: false where memory carries on from the env's last step
    raw_actions: np.ndarray  # [rows, actions]
    log_probs: np.ndarray  # [rows], under the policy that acted
    advantages: np.ndarray  # [rows]
    value_targets: np.ndarray  # [rows]


class Coefficients(NamedTuple):
    """The hyperparameters of one update, with schedules applied. Infinity disables a limit."""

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


class Engine(Protocol):
    def hold(self, inputs: Inputs) -> Any:
        """The inputs in this engine's own form and on its device, so that they move only once."""

    def values(self, inputs: Any) -> np.ndarray:
        """The critic on each row of held inputs."""

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        """Minibatch i of epoch e is the rows `order[e, bounds[i]:bounds[i + 1]]`."""
