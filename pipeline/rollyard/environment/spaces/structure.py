"""The structure of a Gymnasium space: its leaves, and a description of it in JSON."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.marks import Flags, PaddedRows, Pick, SetSpace

FieldPath = tuple[str | int, ...]
Spaces = tuple[Space[Any], Space[Any]]  # of observations and of actions
Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_BOUNDED = ("bounded_below", "bounded_above")


class LeftOut(Space[Any]):
    """Stands, in a saved policy, for a field that the policy does not read."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def sample(self, mask: Any = None, probability: Any = None) -> None:
        return None

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LeftOut)

    def __repr__(self) -> str:
        return self.kind


def field_name(root: str, path: FieldPath) -> str:
    return root + "".join(f"[{_plain(key)!r}]" for key in path)


def children(space: Space[Any]) -> list[tuple[str | int, Space[Any]]] | None:
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def all_fields(space: Space[Any], path: FieldPath = ()) -> Iterator[tuple[FieldPath, Space[Any]]]:
    """Every part of `space` that is not itself a Dict or Tuple, in a fixed order."""
    if (parts := children(space)) is None:
        yield path, space
    for key, part in parts or []:
        yield from all_fields(part, (*path, key))


def leaves(space: Space[Any], root: str) -> list[tuple[FieldPath, Leaf]]:
    """The array-like fields of an "observation" or an "action".

    An observation may also have sets. Text and custom spaces are left out of one with other fields.
    """
    fields = list(all_fields(space))
    arrays = [(path, part) for path, part in fields if isinstance(part, Leaf)]
    has_content = arrays or any(isinstance(part, SetSpace) for _, part in fields)
    for path, part in fields:
        if not all(isinstance(_plain(key), str | int) for key in path):
            raise InputError(
                f"{field_name(root, path)}: the keys of a Dict must be text or integers."
            )
        may_be_left_out = (
            root == "observation"
            and has_content
            and isinstance(part, Space)
            and not isinstance(part, spaces.OneOf)  # the policy is likely to need its numbers
        )
        if not (isinstance(part, Leaf) or may_be_left_out):
            raise InputError(
                f"{field_name(root, path)} is a {type(part).__name__} space, which has no fixed "
                "array form. Describe it with Box, Discrete, MultiDiscrete or MultiBinary spaces, "
                "in a Dict or Tuple if needed. An observation may also have a Sequence or a Graph."
            )
    return arrays


def nest(space: Space[Any], values: Mapping[FieldPath, Any], path: FieldPath = ()) -> Any:
    """The values of the fields, in the dicts and tuples of `space`. A missing one is None."""
    if (parts := children(space)) is None:
        return values.get(path)
    nested = {key: nest(part, values, (*path, key)) for key, part in parts}
    return nested if isinstance(space, spaces.Dict) else tuple(nested.values())


def replaced(space: Space[Any], path: FieldPath, part: Space[Any]) -> Space[Any]:
    """A copy of `space` with that `part` at the path."""
    if not path:
        return part
    parts = dict(children(space) or [])
    parts[path[0]] = replaced(parts[path[0]], path[1:], part)
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(parts.items()))  # type: ignore[arg-type]
    return spaces.Tuple(parts.values())


def pick(value: Any, path: FieldPath) -> Any:
    for key in path:
        value = value[key]
    return value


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
        return {
            "type": "Dict",
            "spaces": [[_plain(key), describe(part)] for key, part in space.items()],
        }
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    if isinstance(space, SetSpace | Flags | Pick):
        return _described_for_sets(space)
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    fields: dict[str, Any]
    if isinstance(space, spaces.Box):
        fields = {"shape": list(space.shape), "low": _bound(space.low), "high": _bound(space.high)}
        if np.issubdtype(space.dtype, np.integer) and not space.is_bounded():
            # Its bounds read as the ends of its dtype.
            fields |= {side: getattr(space, side).ravel().tolist() for side in _BOUNDED}
        return {"type": "Box", "dtype": str(space.dtype), **fields}
    if isinstance(space, spaces.Discrete):
        fields = {"n": space.n.item(), "start": space.start.item()}
        return {"type": "Discrete", "dtype": str(space.dtype), **fields}
    if not isinstance(space, spaces.MultiDiscrete):
        kind = space.kind if isinstance(space, LeftOut) else type(space).__name__
        return {"type": "LeftOut", "kind": kind}
    fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return {"type": "MultiDiscrete", "dtype": str(space.dtype), **fields}


def _described_for_sets(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": describe(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else describe(space.edge_space)
        return {"type": "Graph", "nodes": describe(space.node_space), "edges": edges}
    if isinstance(space, Pick):
        fields = {"n": int(space.n), "set_index": space.set_index, "dtype": str(space.dtype)}
        return {"type": "Pick", **fields}
    if isinstance(space, PaddedRows):
        return {"type": "PaddedRows", "inner": describe(space.inner), "present": space.present}
    assert isinstance(space, Flags)
    return {"type": "Flags", "inner": describe(space.inner)}


def rebuild(description: dict[str, Any]) -> Space[Any]:
    fields = dict(description)
    match fields.pop("type"):
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in fields["spaces"]])
        case "Tuple":
            return spaces.Tuple(rebuild(part) for part in fields["spaces"])
        case "Sequence":
            return spaces.Sequence(rebuild(fields["space"]), stack=fields["stack"])
        case "Graph":
            parts: Any = (fields[part] and rebuild(fields[part]) for part in ("nodes", "edges"))
            return spaces.Graph(*parts)
        case "Pick":
            return Pick(**fields)
        case "PaddedRows":
            return PaddedRows(rebuild(fields["inner"]), fields["present"])
        case "Flags":
            return Flags(rebuild(fields["inner"]))
        case "LeftOut":
            return LeftOut(**fields)
        case "MultiBinary" | "Discrete" | "MultiDiscrete" as kind:
            leaf: Leaf = getattr(spaces, kind)(**fields)
            return leaf
        case "Box":
            shape, dtype = tuple(fields["shape"]), fields["dtype"]
            low, high = (np.resize(np.array(fields[end], dtype), shape) for end in ("low", "high"))
            box = spaces.Box(low, high, shape, dtype)
            for side in fields.keys() & _BOUNDED:
                setattr(box, side, np.reshape(fields[side], shape))
            return box
    raise ValueError(f"unknown kind of space {description['type']!r}")


def _plain(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _bound(bound: np.ndarray) -> list[Any]:
    """A flat list, of one value if all are equal, with infinity as text since JSON has none."""
    flat = bound.ravel()
    values = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]
