"""An exported policy as the start of another run: `init_from`."""

from collections.abc import Container
from typing import Any

import numpy as np

from rollyard.config.schema import PolicySettings
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.environment.spaces.inputs import OBSERVATION_CLIP
from rollyard.policy.numpy_networks import MlpNetwork, TableNetwork
from rollyard.policy.policy import SingleAgentPolicy, require_single_agent
from rollyard.policy.searching_networks import SearchingNetwork

_CLONE_IT = "Play it with `rollyard record`, clone that with algorithm=bc, and start there."


def settings_to_start_from(
    policy: Policy, asked: PolicySettings, heads: Container[str]
) -> dict[str, Any]:
    """The settings that the policy fixes, as dotted keys. Its head must be one of `heads`."""
    policy = require_single_agent(policy, "init_from")
    network = policy._network
    if network.head not in heads or isinstance(network, TableNetwork | SearchingNetwork):
        raise InputError(
            f"init_from: a policy of {policy.algorithm} acts in a way that this network cannot. "
            f"{_CLONE_IT}"
        )
    settings = {f"policy.{key}": value for key, value in _settings_to_fit(policy, asked)}
    return settings | {"params.normalize_observations": _is_normalized(policy)}


def _settings_to_fit(policy: SingleAgentPolicy, asked: PolicySettings) -> PolicySettings:
    """`asked`, with the shape of the policy's network and the scale of its actions."""
    network, decoder = policy._network, policy._decoder
    is_same = decoder.is_same_under(asked.huge_bound)
    kept: dict[str, Any] = {
        "log_std_init": asked.log_std_init,
        "critic_only": asked.critic_only,
        "picks": asked.picks,
        "sets": asked.sets,
        "huge_bound": asked.huge_bound if is_same else decoder.huge_bound,
    }
    if isinstance(network, MlpNetwork):
        shape: dict[str, Any] = {"hidden": network.sizes[1:-1], "activation": network.activation}
        return PolicySettings(**shape, frames=network.frames, **kept)
    saved = network.describe()["settings"]
    if saved["custom"] and not asked.custom:
        raise InputError("init_from: that policy has a custom network. Name it as policy.custom.")
    kept["custom"] = asked.custom if saved["custom"] else None
    return PolicySettings(**saved | kept)


def _is_normalized(policy: SingleAgentPolicy) -> bool:
    """Whether the policy normalises by running statistics and clips the result, as training does.

    Without that, a network still applies the fixed statistics that it is given.
    """
    network = policy._network
    if not isinstance(network, MlpNetwork):
        return bool(network.describe()["normalized"])
    clip = network.observation_clip
    if network.unclipped or clip not in (None, OBSERVATION_CLIP):
        some = "only some of its observations"
        what = some if network.unclipped else f"its observations at {clip:g}"
        raise InputError(
            f"init_from: that policy clips {what}, which this network cannot. {_CLONE_IT}"
        )
    return clip is not None


def starting_tensors(policy: SingleAgentPolicy, settings: PolicySettings) -> dict[str, np.ndarray]:
    """All tensors but the critic's, under their names in a network built from `settings`."""
    from rollyard.policy.torch_network import TorchNetwork

    network, spaces = policy._network, (policy.observation_space, policy.action_space)
    if _settings_to_fit(policy, settings) != settings:
        raise InputError("init_from: that policy fixes the network's shape. Search no policy keys.")
    if isinstance(network, MlpNetwork):
        network = TorchNetwork.like(spaces, network)
    return dict(network.tensors)
