"""How a language model came about, and which conversations it has met on the way."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from rollyard.core.errors import InputError

# It has no suffix of weights, since servers load every such file in a model's folder.
SEEN_FILE = "seen.keys"


@dataclass(frozen=True)
class Origin:
    """The names of its fields are part of the format."""

    model: str  # the starting model, as the experiment names it
    revision: str | None
    fingerprint: str
    tuning: dict[str, Any]  # the fields of a `Tuning`
    split: dict[str, Any]  # the fields of a `Split`, which says what it was not trained on
    chat_template: str | None = None  # the text of the one that replaced the starting model's

    def require_start(self, fingerprint: str, name: str) -> None:
        """`fingerprint` is that of the model of that name."""
        if fingerprint != self.fingerprint:
            raise InputError(
                f"model: the weights of {name} are not those that this run started from, so what "
                "it has learned does not fit them. Put the earlier model back, or train anew."
            )


def _no_keys() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Seen:
    """The keys of the conversations that a model and all before it in its chain have met.

    A key is a digest, so no text can be read from it.
    """

    trained_on: np.ndarray = field(default_factory=_no_keys)
    chosen_by: np.ndarray = field(default_factory=_no_keys)  # a checkpoint was

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(*(np.union1d(keys, vars(other)[name]) for name, keys in vars(self).items()))

    @classmethod
    def load(cls, folder: Path | None) -> "Seen":
        if folder is None or not (folder / SEEN_FILE).is_file():
            return cls()
        return cls(**safetensors.numpy.load((folder / SEEN_FILE).read_bytes()))

    def save(self, folder: Path) -> None:
        (folder / SEEN_FILE).write_bytes(safetensors.numpy.save(vars(self)))


def has_any(sorted_keys: np.ndarray, keys: list[int]) -> bool:
    if not len(sorted_keys):
        return False
    wanted = np.array(keys, np.uint64)
    return bool((sorted_keys.take(sorted_keys.searchsorted(wanted), mode="clip") == wanted).any())
