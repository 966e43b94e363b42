"""PPO's network as an exported policy."""

import numpy as np
from torch import Tensor, nn

from rollyard.policy.mlp import MlpNetwork
from rollyard.policy.policy import Policy
from rollyard.policy.torch_network import CRITIC, TorchNetwork
from rollyard.ppo.networks.actor_critic import ActorCritic
from rollyard.ppo.networks.base import Network


def export_actor(network: Network, env_steps: int, masked: bool) -> Policy:
    """A frozen copy of the actor and its normaliser."""
    spaces = network.encoder.space, network.decoder.space
    if network.is_plain_mlp:
        assert isinstance(network, ActorCritic)
        return Policy(*spaces, _in_numpy(network), masked, "ppo", env_steps)
    tensors = {
        name: _copy(tensor)
        for name, tensor in network.state_dict().items()
        if not name.startswith(CRITIC)
    }
    custom, files = network.sources or (None, {})
    settings = network.settings.model_dump() | {"custom": custom}
    exported = TorchNetwork(spaces, tensors, files, settings, network.normalized)
    return Policy(*spaces, exported, masked, "ppo", env_steps)


def _in_numpy(network: ActorCritic) -> MlpNetwork:
    tensors = {
        name: _copy(getattr(network, name))
        for name in ("observation_mean", "observation_std", "log_std")
    }
    for index, layer in enumerate(part for part in network.actor if isinstance(part, nn.Linear)):
        tensors[f"layers.{index}.weight"] = _copy(layer.weight)
        tensors[f"layers.{index}.bias"] = _copy(layer.bias)
    settings = network.settings
    sizes = [network.num_features, *settings.hidden, network.decoder.num_outputs]
    clip = network.observation_clip if network.normalized else None
    return MlpNetwork(tensors, sizes, settings.activation, clip, settings.frames)


def _copy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()
