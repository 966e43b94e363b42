"""Spaces that say what `policy.sets` and `policy.picks` say of the env's own.

All that is built from spaces, from an encoder to a saved policy, then needs no further setting.
"""

from typing import Any

from gymnasium import Space, spaces


class Marked(Space[Any]):
    """It has the members of the env's `inner` space, but is no array of features."""

    def __init__(self, inner: Space[Any]) -> None:
        super().__init__()
        self.inner = inner

    def seed(self, seed: int | None = None) -> Any:
        return self.inner.seed(seed)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return self.inner.sample()

    def contains(self, x: Any) -> bool:
        return self.inner.contains(x)

    def __eq__(self, other: object) -> bool:
        return self.inner == getattr(other, "inner", other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner})"


class PaddedRows(Marked):
    """A 2-D Box of items. The field `present` beside it flags them, or else padding is zeros."""

    def __init__(self, inner: Space[Any], present: str | None) -> None:
        super().__init__(inner)
        self.present = present


class Flags(Marked):
    """A field that says which items are there or may be picked. Its size follows the set's."""


class Pick(spaces.Discrete):
    """The index of an item. `set_index` counts the sets of the observation, in their order."""

    def __init__(self, n: int, set_index: int, dtype: Any = "int64") -> None:
        super().__init__(n, dtype=dtype)
        self.set_index = set_index

    def __repr__(self) -> str:
        return f"Pick({self.n})"


SetSpace = spaces.Sequence | spaces.Graph | PaddedRows
