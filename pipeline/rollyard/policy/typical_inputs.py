"""Made-up observations like those of training, on which an export is compared with its policy."""

import numpy as np
from gymnasium import spaces

from rollyard.environment.spaces.fields import MASK_KEY, Field
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.marks import PaddedRows
from rollyard.environment.spaces.masks import observes_mask, write_mask
from rollyard.environment.spaces.sets import SetField
from rollyard.environment.spaces.structure import FieldPath, bounds_of, nest
from rollyard.policy.policy import SingleAgentPolicy


def typical_inputs(
    policy: SingleAgentPolicy, rng: np.random.Generator, rows: int
) -> tuple[dict[FieldPath, np.ndarray], Inputs]:
    """A batch for each field, and the same as the policy encodes it, with any masks."""
    encoder, decoder, tensors = policy._encoder, policy._decoder, policy._network.tensors
    inputs = encoder.blank(rows, decoder.num_options)
    mean, std = tensors["observation_mean"], tensors["observation_std"]
    arrays = {field.path: _values(field, mean, std, rng, rows) for field in encoder.fields}
    is_observed = policy.masked and observes_mask(encoder.space) and not decoder.pick
    for row in range(rows):
        observation = nest(encoder.space, {path: array[row] for path, array in arrays.items()})
        for field in encoder.fields:
            field.write(observation, inputs.at(row))
        if is_observed:
            write_mask(decoder, observation[MASK_KEY], inputs.masks[row], MASK_KEY)
    if policy.masked and not is_observed:
        inputs.masks[:] = rng.random(inputs.masks.shape) < 0.5
    return arrays, inputs


def typical_sets(
    policy: SingleAgentPolicy, rng: np.random.Generator, inputs: Inputs, most: int
) -> list[np.ndarray]:
    """Give each row up to `most` items in each table. Returns what ONNX takes for all of them."""
    tensors, rows, arrays = policy._network.tensors, len(inputs.items), []
    for each in policy._encoder.sets:
        is_flagged = has_flags(each)
        counts = rng.integers(most + 1, size=rows)
        for index, table in enumerate(each.tables, each.own.start):
            own = policy._encoder.item_columns[index]
            scale = tensors["item_mean"][own], tensors["item_std"][own]
            columns = [
                _values(f, *scale, rng, rows * most).reshape(rows, most, *f.shape)
                for f in table.fields
            ]
            present, indices = (
                np.arange(most) < counts[:, None],
                np.tile(np.arange(most), (rows, 1)),
            )
            if table.is_edges:
                indices = rng.integers(counts.clip(1)[:, None, None], size=(rows, most, 2))
            for row, flags in enumerate(present):
                items = [column[row, flags] for column in columns]
                inputs.items[row, index] = table.of(items, indices[row, flags])
            if not is_flagged:
                columns[0][~present] = 0
            arrays += [*columns, *[indices] * table.is_edges, *[present] * is_flagged]
    return arrays


def has_flags(field: SetField) -> bool:
    """Whether ONNX is told which items are there, which rows of zeros would otherwise say."""
    return not isinstance(field.space, PaddedRows) or field.space.present is not None


def _values(
    field: Field, mean: np.ndarray, std: np.ndarray, rng: np.random.Generator, rows: int
) -> np.ndarray:
    low, high = bounds_of(field.space)
    shape = (rows, len(low))
    if MASK_KEY in field.path:
        values = np.clip(rng.integers(2, size=shape), low, high)
    elif field.image or not isinstance(field.space, spaces.Box):
        values = rng.integers(low, high, shape, endpoint=True)
    else:
        values = rng.normal(mean[field.columns], std[field.columns], shape).clip(low, high)
    return values.astype(field.space.dtype).reshape(rows, *field.shape)
