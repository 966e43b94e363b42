"""An exported network that needs torch: one with a CNN, memory or a custom module."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rollyard.environment.inputs import Inputs
from rollyard.experiment.schema import PolicySettings
from rollyard.policy.mlp import MlpNetwork
from rollyard.ppo.networks.base import InputTensors
from rollyard.ppo.networks.building import build_network
from rollyard.ppo.networks.sources import SourceImports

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
        """With the scores and means of `mlp`, which has no atoms."""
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
        """Around each call of the module, in case it imports one of its files only then."""
        imports = self._imports
        return imports if imports and imports.has_late_imports else contextlib.nullcontext()

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        with self.running():
            embedding, memory = self.module.embed(InputTensors.of(inputs))
        outputs, log_std = self.module.outputs(embedding)
        inputs.memory[:] = memory.numpy()
        return outputs.numpy(force=True), log_std.numpy(force=True)
