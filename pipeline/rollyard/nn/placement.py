"""Which engine and which device suit a network. It imports no torch, so that a check is quick."""

from itertools import pairwise
from typing import TYPE_CHECKING

from rollyard.core.errors import InputError

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.observations import ObservationEncoder
    from rollyard.nn.network import Network

# A wider layer does not fit in a core's cache, and torch's BLAS is then the faster.
_WIDEST_COMPILED = 512
COMPILED_ENGINE_LIMIT = (
    "the compiled engine trains plain MLPs on a CPU: no images, memory, graphs, attention, custom "
    "network, custom value head or second learner, and sets only on-policy. Set the engine to auto."
)
# These two follow from a core's 65 GFLOPS and the cost of calling a GPU from Python, as
# `make gpu-check` measures them: some 3 ms for a minibatch's step, and 0.2 ms to act once.
_FLOPS_IN_A_GPU_STEP, _WEIGHTS_TO_ACT_ON_A_GPU = 2 * 10**8, 500_000


def choose_engine(asked: str, network: "Network", learners: int = 1) -> str:
    can_compile = network.has_compiled_engine and network.weights.is_cpu and learners == 1
    if asked == "compiled" and not can_compile:
        raise InputError(f"params.engine: {COMPILED_ENGINE_LIMIT}")
    if asked != "auto":
        return asked
    is_small = max(network.settings.hidden, default=0) <= _WIDEST_COMPILED
    return "compiled" if can_compile and is_small else "torch"


def is_faster_on_a_cpu(
    policy: "PolicySettings", encoder: "ObservationEncoder", minibatch_size: int
) -> bool:
    """Whether the compiled engine would finish a minibatch before a GPU had been handed it."""
    if policy.needs_torch or encoder.images or encoder.sets:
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
