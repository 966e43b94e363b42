"""The format of one agent's saved policy: a description in JSON, and weights that belong to it."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from gymnasium import Space

from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.states import states_of
from rollyard.policy.loading import DESCRIPTION_FILE
from rollyard.policy.numpy_networks import MlpNetwork, TableNetwork, WorldModelNetwork
from rollyard.policy.player import ExportedNetwork
from rollyard.policy.pooling_network import PoolingNetwork
from rollyard.policy.searching_networks import SEARCHING_NETWORKS
from rollyard.policy.stored_code import SOURCE_DIR
from rollyard.storage import migrations

# Version 2 added `sampled`, 3 a torch network's `head` and the transformer, 4 DreamerV3's image
# and the networks that search, and 5 `huge_bound`, an MLP's `unclipped` and sets. A policy is
# written as the lowest version that has all it needs.
FORMAT_VERSION = 5
WEIGHTS_FILE = "weights.safetensors"
_PAIR_KEY = "pair"
_READ_ATTEMPTS = 5


def lowest_version(network: dict[str, Any], sampled: bool, has_huge_bound: bool) -> int:
    if has_huge_bound or "unclipped" in network or "set_encoder" in network.get("settings", ()):
        return 5
    if "image" in network or network["kind"] in SEARCHING_NETWORKS:
        return 4
    if network["kind"] == "torch" and ("head" in network or "memory_steps" in network["settings"]):
        return 3
    return 2 if sampled else 1


def read_description(folder: Path, newest_format: int) -> dict[str, Any]:
    description: dict[str, Any] = json.loads((folder / DESCRIPTION_FILE).read_bytes())
    migrations.require_known_version(description["format_version"], newest_format, folder)
    return description


def as_pair(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> dict[str, bytes]:
    """Both files carry one mark, so that a reader can tell whether they belong together."""
    mark = {_PAIR_KEY: str(zlib.crc32(json.dumps(description).encode()))}
    return {
        WEIGHTS_FILE: safetensors.numpy.save(tensors, mark),
        DESCRIPTION_FILE: (json.dumps(description | mark, indent=2) + "\n").encode(),
    }


def read_pair(folder: Path) -> tuple[dict[str, Any], bytes]:
    """A running run may put a better policy there between the reading of one file and the next."""
    for _ in range(_READ_ATTEMPTS):
        description = read_description(folder, FORMAT_VERSION)
        weights = (folder / WEIGHTS_FILE).read_bytes()
        header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        marks = {header.get("__metadata__", {}).get(_PAIR_KEY), description.get(_PAIR_KEY)}
        if len(marks - {None}) < 2:
            return description, weights
    raise ValueError(f"{DESCRIPTION_FILE} and {WEIGHTS_FILE} are of two different policies")


def read_network(
    folder: Path, description: dict[str, Any], weights: bytes, both: tuple[Space[Any], Space[Any]]
) -> ExportedNetwork:
    tensors = safetensors.numpy.load(weights)
    fields = dict(description["network"])
    if (kind := fields.pop("kind")) == "mlp":
        return MlpNetwork(tensors, **fields)
    if kind == "pooling":
        return PoolingNetwork(both, tensors, **fields)
    if kind == "table":
        return TableNetwork(tensors, states_of(ObservationEncoder(both[0])))
    if kind == "world_model":
        return WorldModelNetwork(tensors, **fields)
    if kind in SEARCHING_NETWORKS:
        return SEARCHING_NETWORKS[kind](tensors, **fields)
    if kind != "torch":
        raise ValueError(f"unknown kind of network {kind!r}")
    from rollyard.policy.torch_network import TorchNetwork  # an MLP loads without torch

    files = read_source_files(folder, description["source_files"])
    return TorchNetwork(both, tensors, files, **fields)


def read_source_files(folder: Path, names: list[str]) -> dict[str, bytes]:
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise ValueError(f"a source file lies outside {SOURCE_DIR}/")
    return {name: (folder / SOURCE_DIR / name).read_bytes() for name in names}
