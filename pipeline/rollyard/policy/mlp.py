"""An exported MLP in numpy: it loads in a fraction of the time that importing torch takes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.environment.inputs import Inputs

LOG_STD_RANGE = -20, 20


@dataclass
class MlpNetwork:
    """`tensors`: observation_mean, observation_std, log_std, layers.I.weight, layers.I.bias.

    With log_std_weight, the deviations depend on the last hidden layer. With atoms, each action
    has a logit for each of those values, and its score is their mean.
    """

    tensors: dict[str, np.ndarray]
    sizes: list[int]
    activation: str
    observation_clip: float | None
    frames: int = 1
    head: str = "distribution"
    memory_width: int = field(default=0, init=False)
    files: dict[str, bytes] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        expected: dict[str, tuple[int, ...]] = {
            "observation_mean": (self.sizes[0],),
            "observation_std": (self.sizes[0],),
            "log_std": self.tensors["log_std"].shape,
        }
        for index, width in enumerate(self.sizes[1:]):
            expected[f"layers.{index}.weight"] = (width, self.sizes[index])
            expected[f"layers.{index}.bias"] = (width,)
        if "log_std_weight" in self.tensors:
            expected["log_std_weight"] = (*expected["log_std"], self.sizes[-2])
        if "atoms" in self.tensors:
            expected["atoms"] = (self.tensors["atoms"].size,)
        if {name: tensor.shape for name, tensor in self.tensors.items()} != expected:
            raise ValueError(f"the weights do not fit an MLP of sizes {self.sizes}")
        if self.activation not in ("tanh", "relu"):
            raise ValueError(f"unknown activation {self.activation!r}")

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "mlp",
            "sizes": self.sizes,
            "frames": self.frames,
            "activation": self.activation,
            "observation_clip": self.observation_clip,
            "head": self.head,
        }

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        tensors = self.tensors
        x = (inputs.features - tensors["observation_mean"]) / tensors["observation_std"]
        if self.observation_clip is not None:
            x = np.minimum(np.maximum(x, -self.observation_clip), self.observation_clip)
        for index in range(len(self.sizes) - 1):
            if index > 0:
                x = np.tanh(x) if self.activation == "tanh" else np.maximum(x, 0)
            hidden = x
            x = x @ tensors[f"layers.{index}.weight"].T + tensors[f"layers.{index}.bias"]
        if (atoms := tensors.get("atoms")) is not None:
            x = x.reshape(len(x), -1, len(atoms))
            chances = np.exp(x - x.max(axis=2, keepdims=True))
            x = chances @ atoms / chances.sum(axis=2)
        if (weight := tensors.get("log_std_weight")) is not None:
            return x, (hidden @ weight.T + tensors["log_std"]).clip(*LOG_STD_RANGE)
        return x, tensors["log_std"]
