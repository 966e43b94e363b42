"""Telling a shared policy which of its agents it plays.

In training, a short code of the agent follows each frame's features. The code never changes, so
its weights only shift the biases of the layers that read it. An exported policy has those biases
in place of the code, and so takes the env's own observation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.nn.encoder import EncoderNetwork
from rollyard.nn.network import Network

Arrays = dict[str, np.ndarray]

# The layers that can read the embedding: the name of each one's weight, and of its bias.
_READERS = {
    "actor.0.weight": "actor.0.bias",
    "memory.rnn.weight_ih_l0": "memory.rnn.bias_ih_l0",
    "memory.project.weight": "memory.project.bias",
}
_STATISTICS = {"observation_mean": 0, "observation_std": 1}  # and their values for a code
_CUSTOM, _WRAPPED = "custom.", "custom.module."


class Identities(NamedTuple):
    """The codes of one policy's agents."""

    codes: np.ndarray  # [agents, width], and no wider than zero if the policy is told nothing
    frames: int

    @property
    def width(self) -> int:
        return int(self.codes.shape[1])

    def added_to(self, inputs: Inputs, agents: np.ndarray) -> Inputs:
        """`agents` are places among the policy's, for the last axis of the rows."""
        if not self.width:
            return inputs
        *rows, stacked = inputs.features.shape
        own = stacked // self.frames
        features = np.empty((*rows, self.frames, own + self.width), np.float32)
        features[..., :own] = inputs.features.reshape(*rows, self.frames, own)
        features[..., own:] = self.codes[agents, None]
        return Inputs(features.reshape(*rows, self.frames * (own + self.width)), *inputs[1:])

    def reading(self, kind: Callable[..., Network]) -> Callable[..., Network]:
        """A `kind` of network, as `build_as` takes it, whose inputs have the codes."""

        def wider(encoder: Any, decoder: Any, settings: Any, normalized: bool, custom: Any) -> Any:
            both = ObservationEncoder(spaces.Tuple([encoder.space, spaces.MultiBinary(self.width)]))
            wrapped = None if custom is None else _BesideTheCode(custom)
            return kind(both, decoder, settings, normalized, wrapped)

        return wider if self.width else kind

    def start_alike(self, network: Network) -> None:
        """Zero the code's weights, so that what one rival discovers serves the others at first."""
        _, in_embedding = self._columns(network)
        for name, tensor in network.state_dict().items():
            if name in _READERS:
                tensor[:, in_embedding] = 0

    def fold(self, network: Network, plain: Network) -> Arrays:
        """Give `plain`, which takes no code, the weights of `network` as it plays the first agent.

        Returns the [agents, outputs] biases of each layer that reads the code.
        """
        in_features, in_embedding = self._columns(network)
        shapes = {name: tensor.shape for name, tensor in plain.state_dict().items()}
        arrays = {_renamed(name, _WRAPPED, _CUSTOM): a for name, a in network.arrays().items()}
        codes = np.tile(self.codes, self.frames)

        def biases_in(tensors: Arrays) -> Arrays:
            return {
                bias: tensors[bias] + codes @ tensors[weight][:, in_embedding].T
                for weight, bias in _READERS.items()
                if weight in tensors
            }

        arrays |= {name: each[0] for name, each in biases_in(arrays).items()}
        for name in [name for name, array in arrays.items() if array.shape != shapes[name]]:
            columns = in_features if name in _STATISTICS else in_embedding
            arrays[name] = np.delete(arrays[name], columns, axis=-1)
        plain.load_arrays(arrays)
        return biases_in(network.exported_arrays())

    def unfolded(self, network: Network, agent_tensors: Sequence[Arrays]) -> Arrays:
        """The inverse of `fold`: tensors with which `network` plays each agent as those do.

        It is exact if they were trained with these codes or with none, and otherwise the closest
        fit. An agent that has another policy than the first one takes the first one's.
        """
        first, arrays = agent_tensors[0], dict(agent_tensors[0])
        in_features, in_embedding = self._columns(network) if self.width else ([], [])
        design = np.hstack([np.tile(self.codes, self.frames), np.ones((len(self.codes), 1))])
        for weight, bias in [pair for pair in _READERS.items() if pair[0] in first]:
            shifts = [
                (each[bias] - first[bias]) * np.array_equal(each[weight], first[weight])
                for each in agent_tensors
            ]
            fit = np.linalg.lstsq(design, np.stack(shifts))[0].astype(np.float32)
            arrays[weight] = _with_columns(first[weight], in_embedding, fit[:-1].T)
            arrays[bias] = first[bias] + fit[-1]
        if not self.width:
            return arrays
        for name, value in _STATISTICS.items():
            arrays[name] = _with_columns(first[name], in_features, value)
        return {_renamed(name, _CUSTOM, _WRAPPED): array for name, array in arrays.items()}

    def _columns(self, network: Network) -> tuple[list[int], list[int]]:
        """The code's columns: among the stacked features, and in the embedding."""
        assert isinstance(network, EncoderNetwork)
        by_frame = np.arange(network.num_features).reshape(self.frames, -1)
        in_features = by_frame[:, -self.width :].ravel().tolist()
        if network.custom is None:
            return in_features, in_features
        end = network.width - (0 if network.memory is None else network.memory.size)
        return in_features, list(range(end - len(in_features), end))


class _BesideTheCode(nn.Module):
    """A user's module sees the env's own observation, and the code follows its output."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, both: tuple[Any, Tensor]) -> Tensor:
        observation, code = both
        return torch.cat([self.module(observation), code.flatten(1)], dim=1)


def _renamed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _with_columns(array: np.ndarray, columns: list[int], values: Any) -> np.ndarray:
    wider = np.empty((*array.shape[:-1], array.shape[-1] + len(columns)), array.dtype)
    wider[..., columns] = values
    wider[..., np.delete(np.arange(wider.shape[-1]), columns)] = array
    return wider
