"""The structure of a Gymnasium space: its leaves, and a description of it in JSON."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollyard.errors import InputError

FieldPath = tuple[str | int, ...]
Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def field_name(root: str, path: FieldPath) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def children(space: Space[Any]) -> list[tuple[str | int, Space[Any]]] | None:
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def leaves(space: Space[Any], root: str, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Leaf]]:
    """The array-like parts of `space`, in a fixed order. `root` names it in errors."""
    if (parts := children(space)) is not None:
        for key, part in parts:
            yield from leaves(part, root, (*path, key))
    elif isinstance(space, Leaf):
        yield path, space
    else:
        raise InputError(
            f"{field_name(root, path)} is a {type(space).__name__} space, which has no fixed "
            "array form. Describe it with Box, Discrete, MultiDiscrete or MultiBinary spaces, "
            "in a Dict or Tuple if needed, padding what varies in length."
        )


def size_of(leaf: Leaf) -> int:
    return math.prod(leaf.shape or ())


def bounds_of(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The smallest and largest value of each element, flat and in float64."""
    low: Any
    high: Any
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low, leaf.high
    elif isinstance(leaf, spaces.MultiBinary):
        low, high = np.zeros(leaf.shape), np.ones(leaf.shape)
    else:
        counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
        low = np.asarray(leaf.start, np.float64)
        high = low + counts - 1
    return np.ravel(low).astype(np.float64), np.ravel(high).astype(np.float64)


def describe(space: Space[Any]) -> dict[str, Any]:
    """`space` as plain JSON values, which `rebuild` turns back into an equal space."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    fields: dict[str, Any]
    if isinstance(space, spaces.Box):
        fields = {"shape": list(space.shape), "low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", "dtype": str(space.dtype), **fields}
    if isinstance(space, spaces.Discrete):
        fields = {"n": space.n.item(), "start": space.start.item()}
        return {"type": "Discrete", "dtype": str(space.dtype), **fields}
    assert isinstance(space, spaces.MultiDiscrete)
    fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return {"type": "MultiDiscrete", "dtype": str(space.dtype), **fields}


def rebuild(description: dict[str, Any]) -> Space[Any]:
    fields = dict(description)
    match fields.pop("type"):
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in fields["spaces"]])
        case "Tuple":
            return spaces.Tuple(rebuild(part) for part in fields["spaces"])
        case "MultiBinary":
            return spaces.MultiBinary(**fields)
        case "Discrete":
            return spaces.Discrete(**fields)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(**fields)
        case "Box":
            shape, dtype = tuple(fields["shape"]), fields["dtype"]
            low, high = (np.resize(np.array(fields[end], dtype), shape) for end in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
    raise ValueError(f"unknown kind of space {description['type']!r}")


def _bound(bound: np.ndarray) -> list[Any]:
    """Flat, one value if all are equal, and with infinity as text since JSON has none."""
    flat = bound.ravel()
    values = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]
