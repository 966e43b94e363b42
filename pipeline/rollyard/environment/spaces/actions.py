"""From what a network decides to a member of any action space.

A decision is one row: an index for each choice, then a number for each continuous dimension,
where -1 to 1 spans its bounds. `to_values` maps it to the env's own numbers, and `to_actions`
gives those the structure and dtypes of the space.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.marks import Pick
from rollyard.environment.spaces.scaling import Scaling
from rollyard.environment.spaces.structure import (
    FieldPath,
    Leaf,
    bounds_of,
    field_name,
    leaves,
    nest,
    pick,
    replaced,
)

# An integer Box with at most this many values per element is a choice; a wider one is rounded.
MAX_BOX_CHOICES = 32
MAX_OUTPUTS = 2**16
# Envs write "no bound" as the largest value of the dtype as often as they write infinity.
AS_GOOD_AS_INFINITE = 1e30
# From here on a bound may stand for none, since some libraries refuse infinity.
HUGE_BOUND = 1e6
# A range such as 2.4e9 to 2.5e9 is a real one. A stand-in for infinity dwarfs the other end.
_DWARFS = 1000


class ActionField(NamedTuple):
    path: FieldPath
    space: Leaf
    columns: slice  # of a decision
    is_choice: bool


class ActionDecoder:
    """A bound of `huge_bound` or more stands for none: it clips, but does not set the scale."""

    huge_bound: float | None = None
    pick: ActionField | None = None  # the choice that is the index of an item
    pick_options = slice(0, 0)

    def __init__(self, space: Space[Any], huge_bound: float | None = None) -> None:
        self.space, self.huge_bound = space, huge_bound
        fields = sorted(leaves(space, "action"), key=lambda field: not _is_choice(field[1]))
        self.fields: list[ActionField] = []
        self.size = 0
        parts = [_scaling(leaf, huge_bound or AS_GOOD_AS_INFINITE) for _, leaf in fields]
        for (path, leaf), part in zip(fields, parts, strict=True):
            columns = slice(self.size, self.size + len(part.low))
            self.fields.append(ActionField(path, leaf, columns, _is_choice(leaf)))
            self.size += len(part.low)
        if self.size == 0:
            raise InputError(f"The action space {space} leaves nothing to decide.")
        self.scaling = Scaling(*map(np.concatenate, zip(*parts, strict=True)))
        num_choices = sum(len(bounds_of(leaf)[0]) for _, leaf in fields if _is_choice(leaf))
        # The number of options of each choice.
        self.choices = (self.scaling.high - self.scaling.low + 1)[:num_choices].astype(np.int64)
        self.num_continuous = self.size - num_choices
        self.num_options = int(self.choices.sum())
        # Where each choice starts among the options of all, and after the last, where they end.
        self.option_starts = np.concatenate([[0], self.choices.cumsum()])
        self.num_outputs = self.num_options + self.num_continuous
        self._with_room: dict[int, ActionDecoder] = {}
        for field in self.fields:
            if isinstance(field.space, Pick):
                self.pick, self.pick_options = field, self.options_of(field.columns)
        span = self.scaling.high - self.scaling.low
        self._bounded = np.isclose(span, 2 * self.scaling.scale)
        self._bounded[:num_choices] = True
        if self.num_outputs > MAX_OUTPUTS:
            raise InputError(
                f"The action space needs {self.num_outputs:,} network outputs, past the limit of "
                f"{MAX_OUTPUTS:,}. Split a large Discrete into a MultiDiscrete."
            )

    @property
    def room(self) -> int:
        """The options of the `pick`, or zero."""
        return int(self.pick_options.stop - self.pick_options.start)

    @functools.cached_property
    def picked_set(self) -> int:
        """The place of the `pick`'s set among those of the observation."""
        assert self.pick is not None
        assert isinstance(self.pick.space, Pick)
        return self.pick.space.set_index

    def with_room(self, room: int) -> "ActionDecoder":
        """The same actions, with any `pick` among that many items."""
        if self.pick is None or room == self.room:
            return self
        if room not in self._with_room:
            pick = Pick(room, self.picked_set, self.pick.space.dtype)
            other = ActionDecoder(replaced(self.space, self.pick.path, pick), self.huge_bound)
            self._with_room[room], other._with_room = other, self._with_room
        return self._with_room[room]

    def fitting(self, masks: np.ndarray) -> "ActionDecoder":
        """`with_room`, for masks of that width."""
        return self.with_room(self.room + masks.shape[-1] - self.num_options)

    def options_of(self, choices: slice) -> slice:
        """Where the options of these columns of a decision lie among the logits, or in a mask."""
        return slice(int(self.option_starts[choices.start]), int(self.option_starts[choices.stop]))

    def to_values(self, raw_actions: np.ndarray) -> np.ndarray:
        """[rows, actions] decisions to float64 values within the bounds."""
        offset, scale, low, high, whole = self.scaling
        values = np.minimum(np.maximum(offset + scale * raw_actions, low), high)
        return np.rint(values, out=values, where=whole)

    def to_raw_actions(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `to_values`. A dimension whose bounds are equal gives 0."""
        offset, scale = self.scaling[:2]
        raw_actions: np.ndarray = (values - offset) / np.where(scale > 0, scale, 1)
        return raw_actions

    def options_taken(self, raw_actions: np.ndarray) -> np.ndarray:
        """[..., choices]: the place of each chosen option among the logits, or in a mask."""
        chosen = raw_actions[..., : len(self.choices)].astype(np.int64)
        return np.asarray(self.option_starts[:-1] + chosen)

    def encoded(self, raw_actions: np.ndarray) -> np.ndarray:
        """[..., actions] decisions as [..., outputs]: each choice one-hot, and then the amounts."""
        choices = len(self.choices)
        encoded = np.zeros((*raw_actions.shape[:-1], self.num_outputs), np.float32)
        np.put_along_axis(encoded, self.options_taken(raw_actions), 1, axis=-1)
        encoded[..., self.num_options :] = raw_actions[..., choices:]
        return encoded

    def to_actions(self, values: np.ndarray) -> Sequence[Any]:
        """[rows, actions] values to one action per row."""
        columns = {}
        for path, leaf, place, _ in self.fields:
            block = values[:, place].astype(leaf.dtype)
            if isinstance(leaf, spaces.Discrete):
                columns[path] = block[:, 0].tolist()
            elif len(leaf.shape) == 1:
                columns[path] = list(block)
            else:
                columns[path] = [row.reshape(leaf.shape) for row in block]
        if () in columns:
            return columns[()]
        rows = zip(*columns.values(), strict=True)
        return [nest(self.space, dict(zip(columns, row, strict=True))) for row in rows]

    def neutral_action(self) -> Any:
        """The first option of each choice, as `sample` gives for an empty mask, and mid-range."""
        return self.to_actions(self.to_values(np.zeros((1, self.size))))[0]

    def to_batched_action(self, values: np.ndarray) -> Any:
        """[rows, actions] values as a vector env takes them: one array for each field."""
        arrays = {
            path: values[:, place].astype(leaf.dtype).reshape(len(values), *leaf.shape or ())
            for path, leaf, place, _ in self.fields
        }
        return nest(self.space, arrays)

    def values_of(self, action: Any) -> np.ndarray:
        """One action as a row of values. A ValueError if it is not in the space."""
        try:
            values = np.concatenate(
                [np.ravel(np.asarray(pick(action, field.path), float)) for field in self.fields]
            )
            _, _, low, high, whole = self.scaling
            inside = np.clip(values, low, high)
            # The tolerance is for a float32 bound that was written again as a Python float.
            fits = len(values) == self.size and np.allclose(values, inside, rtol=1e-6, atol=0)
            if fits and not (values[whole] % 1).any():
                return inside
        except (LookupError, TypeError, ValueError):
            pass
        raise ValueError(f"{action!r:.200} is not in the action space {self.space}")

    def best_decisions(self, outputs: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """[rows, outputs] to decisions: each choice's best allowed option, then the means."""
        raw_actions = np.empty((len(outputs), self.size))
        scores = np.where(masks, outputs[:, : self.num_options], -np.inf)
        for choice, (start, stop) in enumerate(pairwise(self.option_starts.tolist())):
            raw_actions[:, choice] = scores[:, start:stop].argmax(axis=1)
        raw_actions[:, len(self.choices) :] = outputs[:, self.num_options :]
        return raw_actions

    def random_decisions(self, rng: np.random.Generator, masks: np.ndarray) -> np.ndarray:
        """They are uniform within the masks and the bounds, and normal where there is no bound."""
        shape, bounded = (len(masks), self.num_continuous), self._bounded[len(self.choices) :]
        means = np.where(bounded, rng.uniform(-1, 1, shape), rng.standard_normal(shape))
        return self.best_decisions(np.hstack([rng.random(masks.shape), means]), masks)

    def is_same_under(self, huge_bound: float | None) -> bool:
        """Whether decisions would mean the same with that `huge_bound`."""
        other = ActionDecoder(self.space, huge_bound)
        return all(map(np.array_equal, self.scaling, other.scaling))

    @property
    def has_huge_bounds(self) -> bool:
        """Whether it matters to this space if a huge bound is taken as real."""
        return not ActionDecoder(self.space, HUGE_BOUND).is_same_under(None)

    def unbounded_fields(self) -> list[str]:
        """Those that lack a bound, or have a huge one in its place."""
        return [
            field_name("action", field.path)
            for field in self.fields
            if not self._bounded[field.columns].all()
        ]


def _is_whole(leaf: Leaf) -> bool:
    return np.dtype(leaf.dtype).kind != "f"


def _is_choice(leaf: Leaf) -> bool:
    if not isinstance(leaf, spaces.Box):
        return True
    low, high = bounds_of(leaf)
    return _is_whole(leaf) and bool((high - low < MAX_BOX_CHOICES).all())


def _scaling(leaf: Leaf, huge_bound: float) -> Scaling:
    low, high = bounds_of(leaf)
    whole = np.full(len(low), _is_whole(leaf))
    if _is_choice(leaf):
        return Scaling(low, np.ones(len(low)), low, high, whole)
    assert isinstance(leaf, spaces.Box)
    has_low = leaf.bounded_below.ravel() & ~_stands_for_none(-low, -high, huge_bound)
    has_high = leaf.bounded_above.ravel() & ~_stands_for_none(high, low, huge_bound)
    if _is_whole(leaf):  # an unbounded integer Box reports the ends of its dtype
        has_low &= low > -(2**31)
        has_high &= high < 2**31 - 1
    # A missing bound is imagined two units from the other, or at -1 and 1 when both are missing.
    start = np.where(has_low, low, np.where(has_high, high - 2, -1.0))
    end = np.where(has_high, high, start + 2)
    if _is_whole(leaf):
        low, high = np.maximum(low, -(2.0**53)), np.minimum(high, 2.0**53)
    else:
        low = np.where(has_low | (low > -AS_GOOD_AS_INFINITE), low, -np.inf)
        high = np.where(has_high | (high < AS_GOOD_AS_INFINITE), high, np.inf)
    return Scaling((start + end) / 2, (end - start) / 2, low, high, whole)


def _stands_for_none(high: np.ndarray, low: np.ndarray, huge_bound: float) -> np.ndarray:
    return (high >= huge_bound) & (low < high / _DWARFS)
