"""Action masks, from any of their usual forms to one flag for each option of each choice."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY, ObservationError
from rollyard.environment.spaces.structure import FieldPath, children, field_name

IN_OBSERVATION = f"observation[{MASK_KEY!r}]"
IN_INFO = f"info[{MASK_KEY!r}]"
BY_METHOD = "action_masks()"


def observes_mask(space: object) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def write_mask(decoder: ActionDecoder, mask: Any, row: np.ndarray, source: str) -> None:
    """`mask` is flat, or nested like the action space, as Gymnasium's `sample` takes it."""
    if type(mask) is np.ndarray and mask.dtype.char in "?bB" and mask.shape == row.shape:
        row[:] = mask
        if row.tobytes() == mask.tobytes():  # it held only zeros and ones
            return
    if not isinstance(mask, Mapping | tuple | list):
        _write_flags(mask, row, source)
        return
    row[:] = True
    for path, part, options in mask_parts(decoder, mask):
        _write_flags(part, row[options], field_name(source, path))


def mask_parts(decoder: ActionDecoder, mask: Any) -> Iterator[tuple[FieldPath, Any, slice]]:
    """Each flat part of `mask`: its path, its flags, and the options that they are for."""

    def walk(
        space: Space[Any], part: Any, path: FieldPath
    ) -> Iterator[tuple[FieldPath, Any, slice]]:
        if _is_nested(part, space):
            for key, child in children(space) or []:
                inner = part.get(key) if isinstance(part, Mapping) else part[key]
                yield from walk(child, inner, (*path, key))
            return
        own = [f.columns for f in decoder.fields if f.is_choice and f.path[: len(path)] == path]
        if own and part is not None:
            yield path, part, decoder.options_of(slice(own[0].start, own[-1].stop))

    return walk(decoder.space, mask, ())


def require_an_option(decoder: ActionDecoder, masks: np.ndarray, source: str) -> None:
    """Raise unless each row of the [rows, options] masks allows an option of each choice."""
    has_option = np.logical_or.reduceat(masks, decoder.option_starts[:-1], axis=1)
    if not has_option.all():
        choice = int(np.argwhere(~has_option)[0, 1])
        field = next(field for field in decoder.fields if choice < field.columns.stop)
        element = f"[{choice - field.columns.start}]" if field.space.shape else ""
        raise ObservationError(
            f"{source} allows nothing for {field_name('action', field.path)}{element}. End the "
            "episode there, or always allow one action, such as waiting"
        )


def _is_nested(mask: Any, space: Space[Any]) -> bool:
    keys = [key for key, _ in children(space) or []]
    if isinstance(mask, Mapping):
        return bool(keys) and all(key in keys for key in mask)
    is_sequence = isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list)
    return is_sequence and len(mask) == len(keys) and not all(map(np.isscalar, mask))


def _write_flags(mask: Any, row: np.ndarray, source: str) -> None:
    if isinstance(mask, Mapping):
        raise ObservationError(f"{source} has the keys {list(mask)}, and the action space others")
    flags = flat_flags(mask)
    if flags.dtype.kind not in "fiub" or flags.size != row.size:
        is_an_argument = source == MASK_KEY  # and not something found in the env
        fix = "" if is_an_argument else ". If it is no mask, set action_masks: false"
        raise ObservationError(
            f"{source} must hold {row.size} flags, one for each option of each discrete action, "
            f"but is {mask!r:.200}{fix}"
        )
    row[:] = flags
    if flags.dtype.kind != "b" and (row != flags).any():
        raise ObservationError(
            f"{source} holds {flags[row != flags][0]}. A mask holds 1 or True where an action is "
            "allowed, and 0 or False where it is not"
        )


def flat_flags(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([flat_flags(part) for part in mask])  # one part for each element
    return np.ravel(mask)
