"""PPO's network as an exported policy."""

import math

import numpy as np
from torch import Tensor, nn

from rollyard.policy.mlp import MlpNetwork
from rollyard.policy.policy import Policy
from rollyard.ppo.network import ActorCritic


def export_actor(network: ActorCritic, env_steps: int) -> Policy:
    """A frozen copy of the actor and its normaliser."""
    tensors = {
        "observation_mean": _copy(network.observation_mean),
        "observation_std": _copy(network.observation_std),
    }
    for index, layer in enumerate(part for part in network.actor if isinstance(part, nn.Linear)):
        tensors[f"layers.{index}.weight"] = _copy(layer.weight)
        tensors[f"layers.{index}.bias"] = _copy(layer.bias)
    clip = network.observation_clip if math.isfinite(network.observation_clip) else None
    return Policy(
        network.encoder.space,
        network.decoder.space,
        MlpNetwork(tensors, network.actor_sizes, network.settings.activation, clip),
        _copy(network.log_std),
        "ppo",
        env_steps,
    )


def _copy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()
