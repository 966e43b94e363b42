"""The agents that share a policy differ only in some biases of its network."""

import copy
from dataclasses import replace

import numpy as np

from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.player import ExportedNetwork
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.pooling_network import PoolingNetwork

# By the name of a tensor: an [agents, width] table, with a row for each of the policy's agents.
Biases = dict[str, np.ndarray]


def in_role(policy: SingleAgentPolicy, biases: Biases, row: int) -> SingleAgentPolicy:
    """The policy with that row of the biases."""
    network: ExportedNetwork = policy._network
    tensors = network.tensors | _row_of(biases, row, network)
    if isinstance(network, MlpNetwork | PoolingNetwork):
        network = replace(network, tensors=tensors)
    else:
        from rollyard.policy.torch_network import TorchNetwork  # an MLP loads without torch

        fields = {key: value for key, value in network.describe().items() if key != "kind"}
        both = policy.observation_space, policy.action_space
        network = TorchNetwork(both, tensors, network.files, **fields)
    changed = copy.copy(policy)
    changed._network = network
    return changed._copy(policy.sampled)


def belong_together(policy: SingleAgentPolicy, biases: Biases) -> bool:
    """A team's policy has the first row of its biases."""
    network = policy._network
    first = _row_of(biases, 0, network).items()
    return all(np.allclose(network.tensors[name], bias, 1e-5, 1e-6) for name, bias in first)


def _row_of(biases: Biases, row: int, network: ExportedNetwork) -> dict[str, np.ndarray]:
    if isinstance(network, MlpNetwork):  # which has its own names for the layers
        return {"layers.0.bias": biases["actor.0.bias"][row].copy()}
    return {name: table[row].copy() for name, table in biases.items()}
