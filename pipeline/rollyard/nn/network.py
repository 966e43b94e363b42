"""What every network has: one flat vector of weights, and the normaliser of its inputs."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.environment.spaces.inputs import OBSERVATION_CLIP, Inputs
from rollyard.nn.distribution import ActionDistribution
from rollyard.nn.value_heads import SCALAR, ValueHead

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.actions import ActionDecoder
    from rollyard.environment.spaces.observations import ObservationEncoder
    from rollyard.nn.sources import Sources


CRITIC = "critic."
_READ_FEATURES = (
    *("observation_mean", "observation_std", "actor.0.weight"),
    *("memory.rnn.weight_ih_l0", "memory.project.weight"),
)


class InputTensors(NamedTuple):
    """`Inputs` in torch, one row per step."""

    features: Tensor
    pixels: Tensor
    masks: Tensor
    memory: Tensor
    # Sets stay on the host, as in `Inputs`, and are padded a minibatch at a time. ONNX gives a
    # `Padded` for each table.
    items: Any

    @classmethod
    def of(cls, inputs: Inputs, device: torch.device | str = "cpu") -> InputTensors:
        features, pixels, masks, memory = (as_tensor(part, device) for part in inputs[:4])
        items = inputs.items if inputs.items.shape[-1] else features[:, :0]
        return cls(features, pixels, masks, memory, items)

    def at(self, rows: Tensor) -> InputTensors:
        features, pixels, masks, memory = (part.index_select(0, rows) for part in self[:4])
        has_sets = isinstance(self.items, np.ndarray)
        items = self.items[rows.numpy(force=True)] if has_sets else features[:, :0]
        return InputTensors(features, pixels, masks, memory, items)

    def part(self, rows: slice) -> InputTensors:
        return InputTensors._make([each[rows] for each in self])


def as_tensor(array: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    if isinstance(array, Tensor):  # of a rollout that has stayed on the device
        return array
    # Arrays from Ray's object store are read-only, which torch does not take.
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


@functools.cache
def torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def flattened(parameters: list[nn.Parameter]) -> Tensor:
    """One flat tensor, of which the parameters become views."""
    weights = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    nn.utils.vector_to_parameters(weights, parameters)
    return weights


class Image(NamedTuple):
    """An image field that is still in bytes, which are quicker to rearrange than floats."""

    pixels: Tensor  # [rows, frames, *the field's shape]
    mean: Tensor
    std: Tensor

    def standardized(self) -> Tensor:
        return self.pixels.to(torch.float32, copy=True).sub_(self.mean).div_(self.std)


class Snapshot(NamedTuple):
    """All that acting depends on, as it travels from the learner to the env runners."""

    weights: np.ndarray
    constants: list[np.ndarray]  # the normaliser, and whatever else is not trained


class Network(nn.Module, abc.ABC):
    """Every trained parameter is a view into the one flat tensor `weights`."""

    observation_mean: Tensor
    observation_std: Tensor
    pixel_mean: Tensor
    pixel_std: Tensor
    item_mean: Tensor
    item_std: Tensor
    head = "distribution"  # as in `ExportedNetwork`
    value_head: ValueHead = SCALAR  # of its critics
    memory_width = 0
    privileged: Sequence[int] = ()  # the features that only a critic sees
    seed = 0  # the seed that the network was built with
    sources: Sources | None = None  # of a custom network

    def __init__(
        self,
        encoder: ObservationEncoder,
        decoder: ActionDecoder,
        settings: PolicySettings,
        normalized: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.settings = encoder, decoder, settings
        self.num_features = settings.frames * encoder.num_features
        is_seen = np.tile(encoder.seen_by_policy(settings.critic_only), settings.frames)
        self.privileged = np.flatnonzero(~is_seen).tolist()
        self.register_buffer("observation_mean", torch.zeros(self.num_features))
        self.register_buffer("observation_std", torch.ones(self.num_features))
        # One number for each image.
        self.register_buffer("pixel_mean", torch.zeros(len(encoder.images)))
        self.register_buffer("pixel_std", torch.full((len(encoder.images),), 255.0))
        self.item_columns = encoder.item_columns
        if encoder.tables:
            self.register_buffer("item_mean", torch.zeros(self.item_columns[-1].stop))
            self.register_buffer("item_std", torch.ones(self.item_columns[-1].stop))
        # Without a normaliser nothing is known about the scale, so nothing is clipped.
        self.normalized = normalized
        self.observation_clip = OBSERVATION_CLIP if normalized else math.inf
        self._choices = decoder.choices.tolist()

    @abc.abstractmethod
    def embed(self, inputs: InputTensors, starts: np.ndarray | None = None) -> tuple[Any, Tensor]:
        """What the actor and the critic both read, and the memory for the next step.

        With `starts`, rows are steps in order, and only those that start a sequence use the
        memory they came with. That allows backpropagation through time.
        """

    @abc.abstractmethod
    def outputs(self, embedding: Any) -> tuple[Tensor, Tensor]:
        """[rows, each choice's logits, then means], and the log standard deviations."""

    @property
    def is_plain_mlp(self) -> bool:
        return self.has_only_mlps and not self.encoder.sets

    @property
    def has_only_mlps(self) -> bool:
        """It may also pool sets. Its policy then needs no torch."""
        has_graph = any(table.is_edges for table in self.encoder.tables)
        needs_torch = self.settings.needs_torch or self.encoder.images or has_graph
        return self.value_head.has_compiled_twin and not needs_torch

    @property
    def has_compiled_engine(self) -> bool:
        return self.is_plain_mlp

    def distribution(self, embedding: Any, masks: Tensor) -> ActionDistribution:
        return ActionDistribution(*self.outputs(embedding), self._choices, masks)

    def normalize(self, features: Tensor) -> Tensor:
        features = (features - self.observation_mean).div_(self.observation_std)
        return features.clamp_(-self.observation_clip, self.observation_clip)

    def images(self, pixels: Tensor) -> list[Image]:
        if not self.encoder.images:
            return []
        frames = pixels.unflatten(1, (self.settings.frames, -1))
        return [
            Image(frames[:, :, field.columns].unflatten(2, field.shape), mean, std)
            for field, mean, std in zip(
                self.encoder.images, self.pixel_mean, self.pixel_std, strict=True
            )
        ]

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def flatten(self) -> None:
        self.weights = flattened(self.trained_parameters())
        frozen = (parameter.data for parameter in self.parameters() if not parameter.requires_grad)
        self._constants = [*self.buffers(), *frozen]
        recurrent = (module for module in self.modules() if isinstance(module, nn.RNNBase))
        self._recurrent = [(each, each.data) for rnn in recurrent for each in rnn.parameters()]
        self.eval()

    def move_to(self, device: torch.device) -> Self:
        self.to(device).flatten()
        return self

    def rejoin_recurrent_weights(self) -> None:
        """Call this before the weights change.

        On a GPU, an RNN's `flatten_parameters` copies them into a block of cuDNN's, where they
        would miss every step that the optimiser takes on `weights`.
        """
        for parameter, place in self._recurrent:
            parameter.data = place

    def arrays(self) -> dict[str, np.ndarray]:
        """A copy of all its tensors, by name."""
        return {name: each.numpy(force=True).copy() for name, each in self.state_dict().items()}

    def exported_arrays(self) -> dict[str, np.ndarray]:
        """The tensors that acting needs."""
        return {name: each for name, each in self.arrays().items() if not name.startswith(CRITIC)}

    def load_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Tensors that `arrays` does not name keep their values."""
        self.rejoin_recurrent_weights()
        self.load_state_dict({name: torch.tensor(each) for name, each in arrays.items()}, False)

    def without_privileged(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Exported arrays, for a network that observes only what the policy sees."""
        return arrays | {
            name: np.ascontiguousarray(np.delete(arrays[name], self.privileged, axis=-1))
            for name in self._readers_of_features(arrays)
        }

    def with_privileged(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inverse of `without_privileged`."""
        places = np.array(self.privileged, int) - np.arange(len(self.privileged))
        return arrays | {
            name: np.insert(arrays[name], places, name == "observation_std", axis=-1)
            for name in self._readers_of_features(arrays)
        }

    def _readers_of_features(self, arrays: dict[str, np.ndarray]) -> list[str]:
        """The arrays whose last axis starts with the features, if any of those are privileged."""
        names = [*_READ_FEATURES, *([] if self.settings.hidden else ["log_std_weight"])]
        return [name for name in names if name in arrays and self.privileged]

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, since it would add noise to PPO's probability ratio."""
        super().train(False)
        for module in self.modules():
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.train()  # cuDNN backpropagates through an RNN only in training mode
        return self

    def copy_constants(self, other: Network) -> None:
        for mine, theirs in zip(self._constants, other._constants, strict=True):
            mine.copy_(theirs)

    def snapshot(self) -> Snapshot:
        weights, *constants = (
            tensor.numpy(force=True).copy() for tensor in (self.weights, *self._constants)
        )
        return Snapshot(weights, constants)

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """The network must be on the CPU, as those that are sent weights are."""
        self.rejoin_recurrent_weights()
        self.weights.numpy()[:], constants = snapshot
        for tensor, array in zip(self._constants, constants, strict=True):
            tensor.numpy()[...] = array
