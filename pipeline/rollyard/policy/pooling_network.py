"""An exported network that pools sets, in numpy. Equals `nn/sets.py`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space

from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.inputs import OBSERVATION_CLIP, Inputs, Packed
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.policy.numpy_networks import MlpNetwork, mlp_named


@dataclass
class PoolingNetwork:
    """Its arguments, its description and its tensors' names are those of a `TorchNetwork`."""

    spaces: tuple[Space[Any], Space[Any]]
    tensors: dict[str, np.ndarray]
    settings: dict[str, Any]
    normalized: bool
    head: str = "distribution"
    memory_width: int = field(default=0, init=False)
    files: dict[str, bytes] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        tensors, self.frames = self.tensors, self.settings["frames"]
        encoder = ObservationEncoder(self.spaces[0])
        self._tables = encoder.tables
        self._decoder = ActionDecoder(self.spaces[1])
        self._clip = OBSERVATION_CLIP if self.normalized else None
        self._each: list[MlpNetwork] = []
        for index, own in enumerate(encoder.item_columns):
            scale = tensors["item_mean"][own], tensors["item_std"][own]
            self._each.append(self._mlp(f"sets.{index}.each.", *scale, self._clip, {}))
        zeros = np.zeros(tensors["actor.0.weight"].shape[1], np.float32)
        heads = {
            name: tensors[name] for name in tensors.keys() & {"log_std", "log_std_weight", "atoms"}
        }
        self._actor = self._mlp("actor.", zeros, zeros + 1, None, heads)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "pooling",
            "settings": self.settings,
            "normalized": self.normalized,
            "head": self.head,
        }

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        tensors, decoder = self.tensors, self._decoder
        features = (inputs.features - tensors["observation_mean"]) / tensors["observation_std"]
        features = features.clip(-self._clip, self._clip) if self._clip else features
        sets = [table.packed(inputs.items[:, index]) for index, table in enumerate(self._tables)]
        vectors = [
            mlp.outputs(each.values[:, :-1])[0] for mlp, each in zip(self._each, sets, strict=True)
        ]
        outputs, log_std = self._actor.outputs(np.hstack([features, *map(_pooled, vectors, sets)]))
        if decoder.pick is None:
            return outputs, log_std
        (weight,), picked = tensors["pointer.weight"], sets[decoder.picked_set]
        before, after, queries = np.split(
            outputs, [decoder.pick_options.start, -len(weight)], axis=1
        )
        owners, places = picked.owners, picked.values[:, -1].astype(np.int64)
        hidden = np.maximum(vectors[decoder.picked_set] + queries[owners], 0)
        scores = np.zeros((len(outputs), decoder.fitting(inputs.masks).room), np.float32)
        scores[owners, places] = hidden @ weight + tensors["pointer.bias"]
        return np.hstack([before, scores, after]), log_std

    def _mlp(
        self,
        prefix: str,
        mean: np.ndarray,
        std: np.ndarray,
        clip: float | None,
        more: dict[str, np.ndarray],
    ) -> MlpNetwork:
        own = {name: array for name, array in self.tensors.items() if name.startswith(prefix)}
        own |= {"observation_mean": mean, "observation_std": std, "log_std": mean[:0]} | more
        return mlp_named(prefix, own, self.settings["activation"], clip)


def _pooled(vectors: np.ndarray, packed: Packed) -> np.ndarray:
    counts, width = packed.counts, vectors.shape[1]
    summaries, has_items = np.zeros((len(counts), 2 * width + 1), np.float32), counts > 0
    if len(vectors):
        starts = packed.starts[:-1][has_items]
        summaries[has_items, :width] = np.add.reduceat(vectors, starts) / counts[has_items, None]
        summaries[has_items, width:-1] = np.maximum.reduceat(vectors, starts)
    summaries[:, -1] = np.log1p(counts)
    return summaries
