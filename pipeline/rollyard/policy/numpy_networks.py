"""The exported networks that act in numpy, so that loading them needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollyard.environment.spaces.fields import ImageLayout
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.pictures import square_pictures
from rollyard.environment.spaces.scaling import LOG_STD_RANGE
from rollyard.environment.spaces.states import States

_LAYER_NORM_EPSILON, _CONVOLUTIONS = 1e-3, 4
_UNIFORM_SHARE, _LEAST_STD = 0.01, 0.1


@dataclass
class MlpNetwork:
    """`tensors`: observation_mean, observation_std, log_std, layers.I.weight, layers.I.bias.

    With log_std_weight, the deviations depend on the last hidden layer. With atoms, each action
    has a logit for each of those values, and its score is their mean. `unclipped` lists the
    features that `observation_clip` leaves alone.
    """

    tensors: dict[str, np.ndarray]
    sizes: list[int]
    activation: str
    observation_clip: float | None
    frames: int = 1
    head: str = "distribution"
    unclipped: Sequence[int] = ()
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
        } | ({"unclipped": list(self.unclipped)} if self.unclipped else {})

    def clips(self) -> np.ndarray:
        """How far from zero each normalised feature may lie."""
        clips = np.full(self.sizes[0], self.observation_clip or np.inf, np.float32)
        clips[list(self.unclipped)] = np.inf
        return clips

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        return self.outputs(inputs.features)

    def outputs(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tensors = self.tensors
        x = (features - tensors["observation_mean"]) / tensors["observation_std"]
        if (clip := self.clips() if self.unclipped else self.observation_clip) is not None:
            x = np.minimum(np.maximum(x, -clip), clip)
        for index in range(len(self.sizes) - 1):
            if index > 0:
                x = np.tanh(x) if self.activation == "tanh" else np.maximum(x, 0)
            hidden = x
            x = x @ tensors[f"layers.{index}.weight"].T + tensors[f"layers.{index}.bias"]
        if (atoms := tensors.get("atoms")) is not None:
            x = x.reshape(len(x), -1, len(atoms))
            probabilities = np.exp(x - x.max(axis=2, keepdims=True))
            x = probabilities @ atoms / probabilities.sum(axis=2)
        if (weight := tensors.get("log_std_weight")) is not None:
            return x, (hidden @ weight.T + tensors["log_std"]).clip(*LOG_STD_RANGE)
        return x, tensors["log_std"]


def mlp_named(
    prefix: str, arrays: dict[str, np.ndarray], activation: str, clip: float | None, **more: Any
) -> MlpNetwork:
    """From tensors whose layers have torch's names, in which the activations are counted too."""
    tensors = {name: array for name, array in arrays.items() if not name.startswith(prefix)}
    sizes = [len(tensors["observation_mean"])]
    for index in range((len(arrays) - len(tensors)) // 2):
        layer = f"{prefix}{2 * index}"
        tensors |= {
            f"layers.{index}.{part}": arrays[f"{layer}.{part}"] for part in ("weight", "bias")
        }
        sizes.append(len(arrays[f"{layer}.bias"]))
    return MlpNetwork(tensors, sizes, activation, clip, **more)


@dataclass
class TableNetwork:
    """`tensors` has "values", [states, actions]."""

    tensors: dict[str, np.ndarray]
    states: States
    head: str = field(default="values", init=False)
    frames: int = field(default=1, init=False)
    memory_width: int = field(default=0, init=False)
    files: dict[str, bytes] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if len(self.tensors["values"]) != self.states.size:
            raise ValueError(f"the table does not fit {self.states.size} states")

    def describe(self) -> dict[str, Any]:
        return {"kind": "table"}

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        return self.tensors["values"][self.states.numbers(inputs.features)], np.zeros(0)


@dataclass
class WorldModelNetwork:
    """The part of DreamerV3 (Hafner et al., 2023, arXiv:2301.04104) that acts.

    It follows RLlib's layers, and a contract test holds the two together. Where training samples
    the latent state, this takes the most likely one, so that a policy repeats itself.

    `tensors` has observation_mean, observation_std, first_h, first_z and PART.LAYER.NAME.
    The memory holds a flag that the episode is under way, h, z and the last decision.
    """

    tensors: dict[str, np.ndarray]
    num_options: int  # 0 for continuous actions
    num_decisions: int
    image: list[int] | None = None  # its `ImageLayout`, if that is what the policy observes
    head: str = field(default="recalled", init=False)
    frames: int = field(default=1, init=False)
    memory_width: int = field(default=0, init=False)
    files: dict[str, bytes] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        sizes = [1, self.tensors["first_h"].size, self.tensors["first_z"].size]
        self._edges = np.cumsum(sizes)
        self.memory_width = sum(sizes) + self.num_decisions

    def describe(self) -> dict[str, Any]:
        sizes = {"num_options": self.num_options, "num_decisions": self.num_decisions}
        return {"kind": "world_model", **sizes} | ({"image": self.image} if self.image else {})

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        tensors, rows = self.tensors, len(inputs.features)
        under_way, h, z, action = np.split(inputs.memory, self._edges, axis=1)
        if self.num_options:
            action = (action == np.arange(self.num_options)).astype(np.float32)
        h = np.where(under_way, h, tensors["first_h"])
        z = np.where(under_way, z, tensors["first_z"].ravel())

        gates = self._run("gru", h, self._run("before_gru", z, action * under_way), is_gated=True)
        reset, candidate, update = np.split(gates, 3, axis=1)
        update = _sigmoid(update - 1)
        h = update * np.tanh(_sigmoid(reset) * candidate) + (1 - update) * h

        scores = self._run("latent", self._run("posterior", self._encoded(inputs), h))
        groups, classes = tensors["first_z"].shape
        picked = scores.reshape(rows, groups, classes).argmax(axis=2)
        z = np.eye(classes, dtype=np.float32)[picked].reshape(rows, -1)
        inputs.memory[:, : self._edges[-1]] = np.hstack([np.ones((rows, 1)), h, z])

        outputs = self._run("actor", h, z)
        if not self.num_options:
            std = _LEAST_STD + (1 - _LEAST_STD) * _sigmoid(self._run("spread", h, z) + 2)
            return np.tanh(outputs), np.log(std)
        probabilities = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        probabilities *= (1 - _UNIFORM_SHARE) / probabilities.sum(axis=1, keepdims=True)
        return np.log(probabilities + _UNIFORM_SHARE / self.num_options), np.zeros(0)

    def _encoded(self, inputs: Inputs) -> np.ndarray:
        if self.image is None:
            x = (inputs.features - self.tensors["observation_mean"]) / self.tensors[
                "observation_std"
            ]
            return self._run("encoder", np.sign(x) * np.log1p(np.abs(x)))
        x = square_pictures(inputs.pixels, ImageLayout(*self.image))
        for index in range(_CONVOLUTIONS):  # each is 4 x 4 with a stride of 2
            padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
            patches = sliding_window_view(padded, (4, 4), axis=(1, 2))[:, ::2, ::2]
            x = self._layer(f"encoder.{index}", patches.reshape(*patches.shape[:3], -1))
        return x.reshape(len(x), -1)

    def _run(self, part: str, *inputs: np.ndarray, is_gated: bool = False) -> np.ndarray:
        x, index = np.hstack(inputs), 0
        while f"{part}.{index}.weight" in self.tensors:
            x, index = self._layer(f"{part}.{index}", x, is_gated), index + 1
        return x

    def _layer(self, name: str, x: np.ndarray, is_gated: bool = False) -> np.ndarray:
        """A layer has either a bias, or a layer norm and then SiLU unless it feeds gates."""
        weight = self.tensors[f"{name}.weight"]
        x = x @ weight.reshape(len(weight), -1).T
        if (gain := self.tensors.get(f"{name}.gain")) is not None:
            x = x - x.mean(axis=-1, keepdims=True)
            x *= gain / np.sqrt(x.var(axis=-1, keepdims=True) + _LAYER_NORM_EPSILON)
        x += self.tensors[f"{name}.bias"]
        return x if gain is None or is_gated else x * _sigmoid(x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result
