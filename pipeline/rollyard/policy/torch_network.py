"""An exported network that needs torch."""

import contextlib
import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rollyard.config.schema import PolicySettings
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.scaling import LOG_STD_RANGE
from rollyard.nn.building import build_as, build_network
from rollyard.nn.encoder import EncoderNetwork
from rollyard.nn.network import CRITIC, InputTensors, Network
from rollyard.nn.sources import SourceImports
from rollyard.nn.torso import DenseLayers
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.pooling_network import PoolingNetwork

# The policy and its spaces hold what these settings say.
ABOUT_THE_ENV = {"huge_bound", "critic_only", "picks", "sets"}


class _Distributional(EncoderNetwork):
    """Each action has a logit for each of the values `atoms`, and its score is their mean."""

    atoms: Tensor
    log_std: Tensor

    def __init__(self, *parts: Any, atoms: int) -> None:
        super().__init__(*parts)
        sizes = [self.width, *self.settings.hidden, self.decoder.num_options * atoms]
        self.actor = DenseLayers(sizes, self.settings.activation)
        self.register_buffer("atoms", torch.zeros(atoms))
        self.register_buffer("log_std", torch.zeros(0))
        self.flatten()

    def outputs(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.actor(embedding).unflatten(1, (self.decoder.num_options, -1))
        return (logits.softmax(dim=2) * self.atoms).sum(dim=2), self.log_std


class TorchNetwork:
    """Always built anew from its description and source, so it is the same once it is saved.

    Like an `MlpNetwork`, it may have the tensors log_std_weight or atoms.
    """

    head = "distribution"

    def __init__(
        self,
        spaces: tuple[Space[Any], Space[Any]],
        tensors: dict[str, np.ndarray],
        files: dict[str, bytes],
        settings: dict[str, Any],
        normalized: bool,
        seed: int = 0,
        head: str = "distribution",
    ) -> None:
        self.tensors, self.files, self.head = tensors, files, head
        self._settings = policy = PolicySettings(**settings)
        imports = SourceImports(files) if files else None
        with imports or contextlib.nullcontext():
            if "atoms" in tensors:
                kind = functools.partial(_Distributional, atoms=len(tensors["atoms"]))
                self.module: Network = build_as(kind, *spaces, policy, seed, normalized)
            else:
                self.module = build_network(*spaces, policy, seed, normalized)
        self._imports = imports  # its folder lasts as long, for tracebacks and late imports
        self.frames, self.memory_width = policy.frames, self.module.memory_width
        try:
            state = {name: torch.tensor(array) for name, array in tensors.items()}
            state.pop("log_std_weight", None)
            missing, unexpected = self.module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise ValueError(error) from None
        if misfits := [name for name in missing if not name.startswith(CRITIC)] + unexpected:
            raise ValueError(f"the weights do not fit the network: {', '.join(misfits)}")

    @classmethod
    def like(cls, spaces: tuple[Space[Any], Space[Any]], mlp: MlpNetwork) -> "TorchNetwork":
        """A torch network with the same outputs as `mlp`."""
        tensors = {name: np.zeros(0, np.float32) for name in ("pixel_mean", "pixel_std")}
        for name, array in mlp.tensors.items():
            if name.startswith("layers."):
                _, layer, part = name.split(".")
                name = f"actor.{2 * int(layer)}.{part}"  # activations lie between the layers
            tensors[name] = array
        settings = {"hidden": mlp.sizes[1:-1], "activation": mlp.activation, "frames": mlp.frames}
        network = cls(spaces, tensors, {}, settings, mlp.observation_clip is not None, 0, mlp.head)
        network.module.observation_clip = mlp.observation_clip or math.inf
        return network

    @classmethod
    def pooling_as(cls, network: PoolingNetwork) -> "TorchNetwork":
        settings, normalized = network.settings, network.normalized
        return cls(network.spaces, network.tensors, {}, settings, normalized, head=network.head)

    def describe(self) -> dict[str, Any]:
        unused = set() if self.module.encoder.sets else {"set_encoder", "set_layers"}
        settings = self._settings.model_dump(exclude=ABOUT_THE_ENV | unused)
        if settings["memory"] != "transformer":
            settings.pop("memory_steps", None)
        description = {
            "kind": "torch",
            "settings": settings,
            "normalized": self.module.normalized,
            "seed": self.module.seed,
        }
        return description if self.head == "distribution" else description | {"head": self.head}

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Wrap each call of the module in this, since it may import one of its files only then."""
        imports = self._imports
        return imports if imports and imports.has_late_imports else contextlib.nullcontext()

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        with self.running():
            embedding, memory = self.module.embed(InputTensors.of(inputs))
        outputs, log_std = self.module.outputs(embedding)
        if (weight := self.tensors.get("log_std_weight")) is not None:
            log_std = varying_log_std(self.module, embedding, torch.tensor(weight), log_std)
        inputs.memory[:] = memory.numpy()
        return outputs.numpy(force=True), log_std.numpy(force=True)


def varying_log_std(network: Network, embedding: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The log standard deviations of a policy that computes them from its last hidden layer."""
    assert isinstance(network, EncoderNetwork)
    return (network.actor.last_hidden(embedding) @ weight.T + bias).clamp(*LOG_STD_RANGE)
