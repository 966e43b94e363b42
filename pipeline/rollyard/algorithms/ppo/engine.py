"""The inputs and outputs that the two engines share, and which device suits a network."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rollyard.environment.spaces.inputs import Inputs

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.observations import ObservationEncoder

# Keeps exp() finite when the policy has moved very far from the one that acted.
MAX_LOG_RATIO = 20.0
# These two are estimates, from a core's 50 GFLOPS and the cost of calling a GPU from Python: some
# 2 ms for a minibatch's step, and 0.2 ms to act once.
_FLOPS_IN_A_GPU_STEP, _WEIGHTS_TO_ACT_ON_A_GPU = 10**8, 500_000


class Batch(NamedTuple):
    """One row per transition; numbers are contiguous float32."""

    inputs: Any  # from `Engine.hold`
    sequence_starts: np.ndarray  # [rows]: false where memory carries on from the env's last step
    decisions: np.ndarray  # [rows, actions]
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


def is_faster_on_a_cpu(
    policy: "PolicySettings", encoder: "ObservationEncoder", minibatch_size: int
) -> bool:
    """Whether the compiled engine would finish a minibatch before a GPU had been handed it."""
    if policy.needs_torch or encoder.images:
        return False
    # Two MLPs, three products for each weight in the two passes, and two FLOPs in a product.
    return 12 * _weights_of_mlp(policy, encoder) * minibatch_size < _FLOPS_IN_A_GPU_STEP


def should_act_on_gpu(policy: "PolicySettings", encoder: "ObservationEncoder") -> bool:
    """A small network answers sooner on the CPU than its inputs could reach a GPU."""
    is_large = _weights_of_mlp(policy, encoder) >= _WEIGHTS_TO_ACT_ON_A_GPU
    return bool(encoder.images or policy.custom or is_large)


def _weights_of_mlp(policy: "PolicySettings", encoder: "ObservationEncoder") -> int:
    sizes = [policy.frames * encoder.num_features, *policy.hidden, 1]
    return sum(inputs * outputs for inputs, outputs in pairwise(sizes))
