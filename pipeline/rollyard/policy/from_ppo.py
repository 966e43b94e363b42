"""PPO's network as an exported policy."""

import numpy as np
import torch
from torch import Tensor

from rollyard.errors import InputError
from rollyard.policy.mlp import MlpNetwork
from rollyard.policy.policy import Policy
from rollyard.policy.torch_network import CRITIC, TorchNetwork
from rollyard.ppo.networks.actor_critic import ActorCritic
from rollyard.ppo.networks.base import Network
from rollyard.ppo.networks.custom import example_inputs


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
    try:
        exported = TorchNetwork(spaces, tensors, files, settings, network.normalized, network.seed)
    except InputError as error:
        raise InputError(
            f"{error}\nA saved policy builds this network from a copy of its source, with no data "
            "files beside it. Let it skip a file that is missing: its tensors are saved anyway."
        ) from None
    if custom is not None:
        _require_same(network, exported)
    return Policy(*spaces, exported, masked, "ppo", env_steps)


@torch.no_grad()
def _require_same(network: Network, exported: TorchNetwork) -> None:
    inputs, rng = example_inputs(network, 8), torch.Generator().manual_seed(0)
    noise = torch.randn(inputs.features.shape, generator=rng)
    inputs.features.copy_(network.observation_mean + network.observation_std * noise)
    inputs.pixels.random_(generator=rng)
    with exported.running():
        copied, _ = exported.module.outputs(exported.module.embed(inputs)[0])
    if not torch.allclose(network.outputs(network.embed(inputs)[0])[0], copied, 1e-4, 1e-6):
        raise InputError(
            "policy.custom: a saved copy of this network gives other outputs. It must draw nothing "
            "at random in `forward`, and keep what it draws at the start in a tensor."
        )


def _in_numpy(network: ActorCritic) -> MlpNetwork:
    tensors = {
        name: _copy(getattr(network, name))
        for name in ("observation_mean", "observation_std", "log_std")
    }
    for index, layer in enumerate(network.actor.linears):
        tensors[f"layers.{index}.weight"] = _copy(layer.weight)
        tensors[f"layers.{index}.bias"] = _copy(layer.bias)
    settings = network.settings
    sizes = [network.num_features, *settings.hidden, network.decoder.num_outputs]
    clip = network.observation_clip if network.normalized else None
    return MlpNetwork(tensors, sizes, settings.activation, clip, settings.frames)


def _copy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()
