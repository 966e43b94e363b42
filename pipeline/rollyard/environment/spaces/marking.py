"""Applying `policy.sets` and `policy.picks` to an env's spaces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gymnasium import Space, spaces

from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.marks import Flags, PaddedRows, Pick, SetSpace
from rollyard.environment.spaces.masks import observes_mask
from rollyard.environment.spaces.privileged import WHOLE
from rollyard.environment.spaces.structure import (
    FieldPath,
    Leaf,
    Spaces,
    all_fields,
    bounds_of,
    replaced,
    size_of,
)

_Named = dict[str, tuple[FieldPath, Space[Any]]]


@dataclass(frozen=True)
class Marks:
    """The two settings. A field's name has dots where it is nested."""

    sets: Mapping[str, str | None] = field(default_factory=dict)
    picks: str | Mapping[str, str] | None = None

    @classmethod
    def found_in(cls, observations: Space[Any], actions: Space[Any]) -> Self:
        """The inverse of `on`."""
        sets = _sets_in(observations)
        padded = {
            name: part.present for name, (_, part) in sets.items() if isinstance(part, PaddedRows)
        }
        parts = _named(actions, "action").items()
        picks = {
            name: list(sets)[part.set_index] for name, (_, part) in parts if isinstance(part, Pick)
        }
        return cls(padded, picks or None)

    def on(self, observations: Space[Any], actions: Space[Any]) -> Spaces:
        if not (self.sets or self.picks) or Marks.found_in(observations, actions) != NO_MARKS:
            return observations, actions
        for name, present in self.sets.items():
            observations = _with_padded_rows(observations, name, present, "policy.sets")
        if not self.picks:
            return observations, actions
        ((part, name),) = (
            [(None, self.picks)] if isinstance(self.picks, str) else self.picks.items()
        )
        if name not in _sets_in(observations):
            marked = _with_padded_rows(observations, name, None, "policy.picks")
            if flags := _likely_flags(observations, name):
                raise InputError(
                    f"policy.picks: if {flags} says which rows of {name} are items, also set "
                    f"policy.sets.{name}={flags}. If padding is rows of zeros, set it to null."
                )
            observations = marked
        if observes_mask(observations):
            mask = observations[MASK_KEY]  # type: ignore[index]
            observations = replaced(observations, (MASK_KEY,), Flags(mask))
        sets = _sets_in(observations)
        path, index = _index_among(actions, part, name, sets[name][1])
        pick = Pick(int(index.n), list(sets).index(name), index.dtype)
        return observations, replaced(actions, path, pick)

    def on_each(self, agents: Mapping[str, Spaces]) -> dict[str, Spaces]:
        """Agents of another kind, who lack the named fields, keep their spaces."""
        picked = [self.picks] if isinstance(self.picks, str) else (self.picks or {}).values()
        names = {*self.sets, *picked}
        having = [a for a, both in agents.items() if names <= _named(both[0], "observation").keys()]
        return dict(agents) | {agent: self.on(*agents[agent]) for agent in having or agents}


NO_MARKS = Marks()


def suggestion_for(observations: Space[Any], actions: Space[Any]) -> str | None:
    """Where a 2-D Box looks like padded rows with an action for each, or a set has no pick."""
    choices = [part for _, part in all_fields(actions) if isinstance(part, spaces.Discrete)]
    if not choices or any(isinstance(part, Pick) for part in choices):
        return None
    for name, (_, part) in _named(observations, "observation").items():
        if (
            _has_rows(part)
            and (rows := (part.shape or ())[0]) > 2
            and rows in [c.n for c in choices]
        ):
            flags = _likely_flags(observations, name)
            setting = f"policy.picks={name}" + (f" policy.sets.{name}={flags}" if flags else "")
            return (
                f"{name} has {rows} rows, and an action has as many options. If each row is an "
                f"item that the action picks, set {setting}. The policy then learns from each row "
                "alike, and takes any number of them."
            )
    for name in _sets_in(observations):
        return f"If the action is the index of an item of {name}, set policy.picks={name}."
    return None


def _likely_flags(observations: Space[Any], name: str) -> str | None:
    """A field beside those rows that has a 0 or a 1 for each."""
    fields = _named(observations, "observation")
    path, box = fields[name]
    for at, part in fields.values():
        if isinstance(part, Leaf) and at and at[:-1] == path[:-1] and at[-1] != MASK_KEY:
            low, high = bounds_of(part)
            if (
                len(low) == (box.shape or ())[0]
                and not low.any()
                and (high == 1).all()
                and at != path
            ):
                return str(at[-1])
    return None


def _named(space: Space[Any], root: str) -> _Named:
    return {
        ".".join(str(key) for key in path if key != WHOLE) or root: (path, part)
        for path, part in all_fields(space)
    }


def _sets_in(observations: Space[Any]) -> _Named:
    fields = _named(observations, "observation").items()
    return {name: (path, part) for name, (path, part) in fields if isinstance(part, SetSpace)}


def _has_rows(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 2


def _find(fields: _Named, name: str, key: str, root: str) -> tuple[FieldPath, Any]:
    if name not in fields:
        raise InputError(
            f"{key}: the {root} has no field {name}.{did_you_mean(name, list(fields))} It has "
            f"{', '.join(fields):.300}."
        )
    return fields[name]


def _with_padded_rows(space: Space[Any], name: str, present: str | None, key: str) -> Space[Any]:
    fields = _named(space, "observation")
    path, box = _find(fields, name, key, "observation")
    if not _has_rows(box):
        fix = (
            "It needs no such setting." if isinstance(box, SetSpace) else "Give it a row for each."
        )
        raise InputError(f"{key}: {name} is {box}, and not a 2-D Box of padded items. {fix}")
    if present is not None:
        beside = {
            str(at[-1]): (at, part) for at, part in fields.values() if at and at[:-1] == path[:-1]
        }
        at, flags = _find(beside or fields, present.rpartition(".")[2], key, "observation")
        if not isinstance(flags, Flags):  # it may serve two sets
            if not isinstance(flags, Leaf) or size_of(flags) != box.shape[0]:
                raise InputError(
                    f"{key}: {present} is {flags}, and must have one flag for each of the "
                    f"{box.shape[0]} rows of {name}."
                )
            space = replaced(space, at, Flags(flags))
        present = str(at[-1])
    return replaced(space, path, PaddedRows(box, present))


def _index_among(
    actions: Space[Any], part: str | None, name: str, items: Space[Any]
) -> tuple[FieldPath, Any]:
    """The Discrete that picks from the set `name`."""
    fields = _named(actions, "action")
    if part is not None:
        fields = {part: _find(fields, part, "policy.picks", "action")}
    found = {key: each for key, each in fields.items() if isinstance(each[1], spaces.Discrete)}
    if not found:
        raise InputError(
            f"policy.picks: an item's index is a Discrete, and the action is {actions}. For "
            "several choices, use a Dict or a Tuple of spaces."
        )
    if len(found) > 1:
        raise InputError(
            f"policy.picks: the action has several Discrete parts, {', '.join(found)}. Name the "
            f"one that picks, as in {{{next(iter(found))}: {name}}}."
        )
    ((path, index),) = found.values()
    assert isinstance(index, spaces.Discrete)
    rows = (items.inner.shape or ())[0] if isinstance(items, PaddedRows) else index.n
    if index.start != 0 or index.n != rows:
        raise InputError(
            f"policy.picks: the action is {index}, and must be Discrete({rows}) to be an index of "
            f"{name}. For an action such as waiting, add an item that stands for it."
        )
    return path, index
