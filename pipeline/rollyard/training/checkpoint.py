"""Writing the loop's state into a checkpoint, and reading it back.

The state is one pickle of plain data. Each large array in it has a file of its own, which is mapped
into memory on reading, so a replay buffer is never held twice.
"""

import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

STATE_FILE = "algorithm_state.pkl"  # the name that RLlib looks for
_LARGE_BYTES = 2**20


class _Writer(pickle.Pickler):
    def __init__(self, stream: IO[bytes], folder: Path) -> None:
        super().__init__(stream, protocol=5)
        self._folder, self._arrays = folder, 0

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not np.ndarray or value.nbytes < _LARGE_BYTES or value.dtype.hasobject:
            return None
        self._arrays += 1
        np.save(_array_file(self._folder, self._arrays), value)
        return self._arrays


class _Reader(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], folder: Path) -> None:
        super().__init__(stream)
        self._folder = folder

    def persistent_load(self, number: int) -> np.ndarray:
        return np.asarray(np.load(_array_file(self._folder, number), mmap_mode="c"))


def write_state(folder: Path, state: dict[str, Any]) -> None:
    with (folder / STATE_FILE).open("wb") as stream:
        _Writer(stream, folder).dump(state)


def read_state(folder: Path) -> dict[str, Any]:
    with (folder / STATE_FILE).open("rb") as stream:
        state: dict[str, Any] = _Reader(stream, folder).load()
    return state


def _array_file(folder: Path, number: int) -> Path:
    return folder / f"array_{number:d}.npy"
