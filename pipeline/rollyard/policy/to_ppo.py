"""An exported policy as the start of another run: `init_from`."""

from typing import Any

import numpy as np

from rollyard.environment.observations import OBSERVATION_CLIP
from rollyard.errors import InputError
from rollyard.experiment.algorithms import names_in
from rollyard.experiment.schema import PolicySettings
from rollyard.policy.mlp import MlpNetwork
from rollyard.policy.policy import Policy

# The clone of a teacher that never varies has next to no noise, and PPO could not leave it.
_LEAST_CLONED_LOG_STD = -2.0


def settings_to_fit(policy: Policy, asked: PolicySettings) -> PolicySettings:
    """`asked`, with the shape of the policy's network."""
    network = policy._network
    if network.head != "distribution":
        raise InputError(
            f"init_from: a policy of {policy.algorithm} acts in a way that this network cannot. "
            "Play it with `rollyard record`, clone that with algorithm=bc, and start there."
        )
    if isinstance(network, MlpNetwork):
        shape: dict[str, Any] = {"hidden": network.sizes[1:-1], "activation": network.activation}
        return PolicySettings(**shape, frames=network.frames, log_std_init=asked.log_std_init)
    saved = network.describe()["settings"]
    if saved["custom"] and not asked.custom:
        raise InputError("init_from: that policy has a custom network. Name it as policy.custom.")
    return PolicySettings(**saved | {"custom": asked.custom if saved["custom"] else None})


def is_normalized(policy: Policy) -> bool:
    """Whether it keeps running statistics and clips what they give, as PPO's normaliser does.

    Without that, a network still applies the fixed statistics that it is given.
    """
    network = policy._network
    if not isinstance(network, MlpNetwork):
        return bool(network.describe()["normalized"])
    if network.observation_clip not in (None, OBSERVATION_CLIP):
        raise InputError(
            f"init_from: that policy clips its observations at {network.observation_clip:g}, which "
            "this network cannot. Play it with `rollyard record`, clone that with algorithm=bc, "
            "and start there."
        )
    return network.observation_clip is not None


def starting_tensors(policy: Policy, settings: PolicySettings) -> dict[str, np.ndarray]:
    """All but the critic's, under the names that a network of `settings` gives them."""
    from rollyard.policy.torch_network import TorchNetwork

    network, spaces = policy._network, (policy.observation_space, policy.action_space)
    if settings_to_fit(policy, settings) != settings:
        raise InputError("init_from: that policy fixes the network's shape. Search no policy keys.")
    if isinstance(network, MlpNetwork):
        network = TorchNetwork.like(spaces, network)
    tensors = dict(network.tensors)
    if policy.algorithm not in names_in("own"):
        tensors["log_std"] = np.maximum(tensors["log_std"], _LEAST_CLONED_LOG_STD)
    return tensors
