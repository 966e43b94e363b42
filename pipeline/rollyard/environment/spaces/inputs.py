"""What a policy is shown at a step, and how it keeps the steps before."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# A running normaliser clips each feature at this many standard deviations.
OBSERVATION_CLIP = 10.0
_ALL = slice(None)


class Inputs(NamedTuple):
    """Arrays that share their leading axes. A part that is not in use is zero wide."""

    features: np.ndarray  # float32, not yet normalised
    pixels: np.ndarray  # uint8
    masks: np.ndarray  # bool: whether each option of each choice is allowed
    memory: np.ndarray  # float32: a recurrent network's state before this step
    # An object array with a `Table`'s rows for each set. Those are never changed, so copies share
    # them. Any entry that is no array is an empty set. The default is for a pickle without it.
    items: np.ndarray = np.zeros((1, 0), np.float32)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Inputs":
        return Inputs._make(map(function, self))

    def at(self, index: Any) -> "Inputs":
        return Inputs._make([part[index] for part in self])

    def put(self, index: Any, other: "Inputs") -> None:
        self.features[index], self.pixels[index], self.masks[index], self.memory[index] = other[:4]
        if self.items.size:
            self.items[index] = other[4]

    def without_items(self) -> "Inputs":
        """For a kernel, since numba takes no objects."""
        if not self.items.shape[-1]:
            return self
        return self._replace(items=np.zeros((*self.items.shape[:-1], 0), np.float32))

    def as_bytes(self) -> list[bytes]:
        """Equal for equal inputs."""
        tables = [each.tobytes() if type(each) is np.ndarray else b"" for each in self.items.flat]
        return [*(part.tobytes() for part in self[:4]), *tables]


class Packed(NamedTuple):
    """The tables of many rows, one after another."""

    values: np.ndarray  # [items, columns]
    starts: np.ndarray  # [rows + 1]

    @property
    def counts(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]

    @property
    def owners(self) -> np.ndarray:
        """The row of each item."""
        return np.arange(len(self.starts) - 1).repeat(self.counts)

    @property
    def ranks(self) -> np.ndarray:
        """Each item's position in its own table."""
        return np.asarray(np.arange(len(self.values)) - self.starts[:-1].repeat(self.counts))


class History:
    """The last `frames` of `latest`, oldest first, and the memory of each env.

    Training and the exported policy both go through this class, so they see the same. Sets are not
    stacked.
    """

    def __init__(self, latest: Inputs, frames: int, memory_width: int) -> None:
        self._latest, self._frames = latest, frames
        # With one frame there is nothing to copy: these are the arrays that the envs write to.
        features, pixels = (np.tile(part, frames) if frames > 1 else part for part in latest[:2])
        memory = np.zeros((len(features), memory_width), np.float32)
        self.inputs = Inputs(features, pixels, latest.masks, memory, latest.items)
        self.keeps_anything = frames > 1 or memory_width > 0

    def advance(self, starts: np.ndarray, rows: np.ndarray | slice = _ALL) -> None:
        """Take in the latest step of `rows`. Where it `starts` an episode it fills the stack."""
        if self._frames > 1:
            for stack, frame in zip(self.inputs[:2], self._latest[:2], strict=True):
                stack[rows] = _pushed(stack[rows], frame[rows])
                stack[starts] = np.tile(frame[starts], self._frames)
        if self.inputs.memory.size:
            self.inputs.memory[starts] = 0

    def ending_with(self, final: Inputs, envs: np.ndarray) -> Inputs:
        """What `envs` would be shown if their episodes went on to their `final` observations."""
        now, last = self.inputs.at(envs), final.at(envs)
        return Inputs(
            _pushed(now.features, last.features),
            _pushed(now.pixels, last.pixels),
            last.masks,
            now.memory,
            last.items,
        )


def _pushed(stack: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return np.concatenate([stack[:, frame.shape[1] :], frame], axis=1)
