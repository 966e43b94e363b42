"""An exported policy as the start of another run: `init_from`."""

from typing import Any

import numpy as np

from rollyard.algorithms.ppo.spec import SPECS
from rollyard.config.schema import PolicySettings
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy
from rollyard.environment.spaces.inputs import OBSERVATION_CLIP
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.policy import SingleAgentPolicy, require_single_agent

# A clone of a deterministic expert has almost no action noise, so PPO could not explore from it.
_LEAST_CLONED_LOG_STD = -2.0


def settings_to_start_from(policy: Policy, asked: PolicySettings) -> dict[str, Any]:
    policy = require_single_agent(policy, "init_from")
    settings = {f"policy.{key}": value for key, value in settings_to_fit(policy, asked)}
    return settings | {"params.normalize_observations": is_normalized(policy)}


def settings_to_fit(policy: SingleAgentPolicy, asked: PolicySettings) -> PolicySettings:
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


def is_normalized(policy: SingleAgentPolicy) -> bool:
    """Whether the policy normalises by running statistics and clips the result, as PPO does.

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


def starting_tensors(policy: SingleAgentPolicy, settings: PolicySettings) -> dict[str, np.ndarray]:
    """All tensors but the critic's, under their names in a network built from `settings`."""
    from rollyard.policy.torch_network import TorchNetwork

    network, spaces = policy._network, (policy.observation_space, policy.action_space)
    if settings_to_fit(policy, settings) != settings:
        raise InputError("init_from: that policy fixes the network's shape. Search no policy keys.")
    if isinstance(network, MlpNetwork):
        network = TorchNetwork.like(spaces, network)
    tensors = dict(network.tensors)
    if policy.algorithm not in [spec.name for spec in SPECS]:
        tensors["log_std"] = np.maximum(tensors["log_std"], _LEAST_CLONED_LOG_STD)
    return tensors
