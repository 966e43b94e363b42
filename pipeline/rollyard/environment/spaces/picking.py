"""The mask of an action that picks an item: only an index that has an item is allowed."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import ObservationError
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.masks import flat_flags, mask_parts
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.sets import MAX_ITEMS


def places_in(encoder: ObservationEncoder, decoder: ActionDecoder, row: Inputs) -> np.ndarray:
    """The indices that have an item, in rising order."""
    table = row.items[encoder.sets[decoder.picked_set].own.start]
    return table[:, -1].astype(np.int64) if type(table) is np.ndarray else np.zeros(0, np.int64)


def allow_only_items(encoder: ObservationEncoder, decoder: ActionDecoder, row: Inputs) -> bool:
    """`row.masks` has the env's own mask, or all ones. Returns whether that has forbidden more.

    An empty set leaves one index: the first that the env's mask allows, or else 0.
    """
    places, options = places_in(encoder, decoder, row), row.masks[decoder.pick_options]
    allowed = options.nonzero()[0]
    # Most masks say only which items are there, and this is called for every step of each env.
    if len(places) and len(options) == len(row.masks) and allowed.tobytes() == places.tobytes():
        return False
    name, allowed_count = encoder.sets[decoder.picked_set].name, len(allowed)
    forbids_others = bool(
        np.count_nonzero(row.masks) - allowed_count < len(row.masks) - len(options)
    )
    if not len(places):
        first = int(options.argmax())
        options[:], options[first] = False, True
        return forbids_others or first > 0
    if places[-1] >= len(options):
        raise ObservationError(
            f"{name} has {places[-1] + 1} items, and the action or its mask has room for only "
            f"{len(options)}. The Discrete needs an option for each item, and a mask a flag for "
            "each option of each choice"
        )
    if allowed_count == len(options):
        options[:], options[places] = False, True
        return forbids_others
    if allowed_count > np.count_nonzero(options[places]):
        raise ObservationError(
            f"the action mask allows index {np.setdiff1d(allowed, places)[0]}, and "
            f"{name} has no item there. For an action such as waiting, add an item for it"
        )
    return forbids_others or allowed_count < len(places)


def with_an_index(decoder: ActionDecoder, mask: Any) -> Any:
    """A caller's mask may have no flag for an empty set, which still has its index 0."""
    if isinstance(mask, Mapping):
        return {
            key: None if isinstance(part, Sized) and not len(part) else part
            for key, part in mask.items()
        }
    if mask is None or flat_flags(mask).size != decoder.num_options - decoder.room:
        return mask
    return np.insert(flat_flags(mask), decoder.pick_options.start, 1)


def room_for(encoder: ObservationEncoder, decoder: ActionDecoder, row: Inputs, mask: Any) -> int:
    """The options of the pick that a caller's mask has, or that the items need."""
    for _, flags, options in mask_parts(decoder, mask):
        if options.start <= decoder.pick_options.start < options.stop:
            others = options.stop - options.start - decoder.room
            if 0 < (room := flat_flags(flags).size - others) <= MAX_ITEMS:
                return int(room)
    return int(places_in(encoder, decoder, row).max(initial=0)) + 1


def require_an_item(
    encoder: ObservationEncoder, decoder: ActionDecoder, row: Inputs, values: np.ndarray
) -> None:
    """For an action that no mask has decided, such as a rule's."""
    if decoder.pick is not None and len(places := places_in(encoder, decoder, row)):
        index, name = int(values[decoder.pick.columns.start]), encoder.sets[decoder.picked_set].name
        if index not in places:
            raise ValueError(f"{name} has no item at index {index}")
