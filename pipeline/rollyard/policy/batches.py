"""The forms that a batch of observations may take, and reading one a field at a time.

A batch is a sequence of rows, or a mapping with a batch for each field. A DataFrame becomes one of
the two.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.masks import require_an_option
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import FieldPath

OBSERVATION_KEY = "observation"


def as_batch(given: Any, space: Space[Any] | None = None) -> Any:
    """`given` in a form whose rows can be sliced. `space` is that of one row."""
    if hasattr(given, "columns"):
        names = set(given.columns)
        if isinstance(space, spaces.Dict) or names == {OBSERVATION_KEY, MASK_KEY}:
            return {name: as_batch(given[name]) for name in given.columns}
        if MASK_KEY in names:
            rest = given.drop(columns=MASK_KEY)
            return {OBSERVATION_KEY: as_batch(rest), MASK_KEY: as_batch(given[MASK_KEY])}
    if isinstance(given, Mapping):
        fields = space.keys() if isinstance(space, spaces.Dict) else ()
        if space is not None and OBSERVATION_KEY in given and OBSERVATION_KEY not in fields:
            observations = as_batch(given[OBSERVATION_KEY], space)
            if MASK_KEY not in given:
                return observations
            return {OBSERVATION_KEY: observations, MASK_KEY: as_batch(given[MASK_KEY])}
        return {name: as_batch(column) for name, column in given.items()}
    if hasattr(given, "__array__") and (array := np.asarray(given)).ndim:
        return array.tolist() if array.dtype == object else array
    try:
        return list(given)
    except TypeError:
        raise InputError(
            f"`act_batch` takes a batch with a row for each observation, and {given!r:.200} has "
            "no rows. For one observation, use `act`."
        ) from None


def refuse_one_observation(batch: Any, space: Space[Any]) -> None:
    """Each number of a single observation would otherwise be read as a row."""
    is_flat = isinstance(space, spaces.Box) and len(space.shape) == 1 and space.shape[0] > 1
    if is_flat and (count_rows(batch),) == space.shape and np.isscalar(rows_of(batch, 0)):
        raise InputError(
            "`act_batch` takes a row for each observation, and got one flat list of numbers. "
            "For one observation, use `act`, or put it in a list."
        )


def count_rows(batch: Any) -> int:
    if not isinstance(batch, Mapping):
        return len(batch)
    counts = {name: count_rows(column) for name, column in batch.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"Each field needs a row for each observation, and they have {counts}.")
    return next(iter(counts.values()), 0)


def rows_of(batch: Any, index: int | slice) -> Any:
    if isinstance(batch, Mapping):
        return {name: rows_of(column, index) for name, column in batch.items()}
    return None if batch is None else batch[index]


def column_of(batch: Any, path: FieldPath) -> Any:
    for key in path:
        batch = batch[key] if isinstance(batch, Mapping) else [row[key] for row in batch]
    return batch


def write_columns(
    encoder: ObservationEncoder, decoder: ActionDecoder, batch: Any, masks: Any, inputs: Inputs
) -> bool:
    """Fill `inputs`. False if a row is faulty or of a rare form, and must be read by itself."""
    try:
        columns = {field.path: column_of(batch, field.path) for field in encoder.fields}
        encoder.write_batch(encoder.nest(columns), inputs, np.arange(len(inputs.features)))
        if masks is not None:
            flags = np.asarray(masks)
            if flags.shape != inputs.masks.shape or flags.dtype.kind not in "fiub":
                return False
            inputs.masks[:] = flags
            if (inputs.masks != flags).any():
                return False
            require_an_option(decoder, inputs.masks, MASK_KEY)
    except (LookupError, TypeError, ValueError):
        return False
    return bool(np.isfinite(inputs.features).all())
