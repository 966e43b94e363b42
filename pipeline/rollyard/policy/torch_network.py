"""An exported network that needs torch, and exporting any network that is being trained."""

import contextlib
import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rollyard.config.schema import PolicySettings
from rollyard.core.errors import InputError
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.scaling import LOG_STD_RANGE
from rollyard.nn.building import build_as, build_network
from rollyard.nn.custom import example_inputs
from rollyard.nn.encoder import EncoderNetwork
from rollyard.nn.network import CRITIC, InputTensors, Network
from rollyard.nn.sources import SourceImports
from rollyard.nn.torso import DenseLayers
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.player import ExportedNetwork
from rollyard.policy.policy import SingleAgentPolicy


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

    head = "distribution"  # of one that release 0.1.0 pickled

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

    def describe(self) -> dict[str, Any]:
        settings = self._settings.model_dump(exclude={"huge_bound"})  # which the policy stores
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


def export_actor(
    network: Network, env_steps: int, masked: bool, algorithm: str = "ppo"
) -> SingleAgentPolicy:
    """A frozen copy of the actor and its normaliser."""
    spaces = network.encoder.space, network.decoder.space

    def policy_of(exported: ExportedNetwork) -> SingleAgentPolicy:
        huge_bound = network.decoder.huge_bound
        return SingleAgentPolicy(
            *spaces, exported, masked, algorithm, env_steps, huge_bound=huge_bound
        )

    if network.is_plain_mlp:
        return policy_of(_in_numpy(network))
    tensors = network.exported_arrays()
    custom, files = network.sources or (None, {})
    settings = network.settings.model_dump() | {"custom": custom}
    try:
        exported = TorchNetwork(
            spaces, tensors, files, settings, network.normalized, network.seed, network.head
        )
    except InputError as error:
        raise InputError(
            f"{error}\nA saved policy builds this network from a copy of its source, with no data "
            "files beside it. Let it skip a file that is missing: its tensors are saved anyway."
        ) from None
    if custom is not None:
        _require_same(network, exported)
    return policy_of(exported)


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


def _in_numpy(network: Network) -> MlpNetwork:
    tensors, settings = {}, network.settings
    for name, array in network.exported_arrays().items():
        if name.startswith("actor."):
            _, layer, part = name.split(".")
            tensors[f"layers.{int(layer) // 2}.{part}"] = array
        elif not name.startswith("pixel_"):
            tensors[name] = array
    outputs = len(tensors[f"layers.{len(settings.hidden)}.bias"])
    sizes = [network.num_features, *settings.hidden, outputs]
    clip = network.observation_clip if network.normalized else None
    return MlpNetwork(tensors, sizes, settings.activation, clip, settings.frames, network.head)
