"""An exported network that needs torch, and exporting any network that is being trained."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rollyard.config.schema import PolicySettings
from rollyard.core.errors import InputError
from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.actor_critic import ActorCritic
from rollyard.nn.building import build_network
from rollyard.nn.custom import example_inputs
from rollyard.nn.network import InputTensors, Network
from rollyard.nn.sources import SourceImports
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.policy import SingleAgentPolicy

CRITIC = "critic."


class TorchNetwork:
    """Always built anew from its description and source, so it is the same once it is saved."""

    head = "distribution"

    def __init__(
        self,
        spaces: tuple[Space[Any], Space[Any]],
        tensors: dict[str, np.ndarray],
        files: dict[str, bytes],
        settings: dict[str, Any],
        normalized: bool,
        seed: int = 0,
    ) -> None:
        self.tensors, self.files = tensors, files
        self._settings = policy = PolicySettings(**settings)
        imports = SourceImports(files) if files else None
        with imports or contextlib.nullcontext():
            self.module = build_network(*spaces, policy, seed, normalized)
        self._imports = imports  # its folder lasts as long, for tracebacks and late imports
        self.frames, self.memory_width = policy.frames, self.module.memory_width
        try:
            state = {name: torch.tensor(array) for name, array in tensors.items()}
            missing, unexpected = self.module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise ValueError(error) from None
        if misfits := [name for name in missing if not name.startswith(CRITIC)] + unexpected:
            raise ValueError(f"the weights do not fit the network: {', '.join(misfits)}")

    @classmethod
    def like(cls, spaces: tuple[Space[Any], Space[Any]], mlp: MlpNetwork) -> "TorchNetwork":
        """A torch network with the same scores and means as `mlp`, which must have no atoms."""
        tensors = {name: np.zeros(0, np.float32) for name in ("pixel_mean", "pixel_std")}
        for name, array in mlp.tensors.items():
            if name.startswith("layers."):
                _, layer, part = name.split(".")
                name = f"actor.{2 * int(layer)}.{part}"  # activations lie between the layers
            tensors[name] = array
        tensors.pop("log_std_weight", None)
        settings = {"hidden": mlp.sizes[1:-1], "activation": mlp.activation, "frames": mlp.frames}
        network = cls(spaces, tensors, {}, settings, mlp.observation_clip is not None)
        network.module.observation_clip = mlp.observation_clip or math.inf
        return network

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "torch",
            "settings": self._settings.model_dump(),
            "normalized": self.module.normalized,
            "seed": self.module.seed,
        }

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Wrap each call of the module in this, since it may import one of its files only then."""
        imports = self._imports
        return imports if imports and imports.has_late_imports else contextlib.nullcontext()

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        with self.running():
            embedding, memory = self.module.embed(InputTensors.of(inputs))
        outputs, log_std = self.module.outputs(embedding)
        inputs.memory[:] = memory.numpy()
        return outputs.numpy(force=True), log_std.numpy(force=True)


def export_actor(
    network: Network, env_steps: int, masked: bool, algorithm: str = "ppo"
) -> SingleAgentPolicy:
    """A frozen copy of the actor and its normaliser."""
    spaces = network.encoder.space, network.decoder.space
    if network.is_plain_mlp:
        assert isinstance(network, ActorCritic)
        return SingleAgentPolicy(*spaces, _in_numpy(network), masked, algorithm, env_steps)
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
    return SingleAgentPolicy(*spaces, exported, masked, algorithm, env_steps)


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
