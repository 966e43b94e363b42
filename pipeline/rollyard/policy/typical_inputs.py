"""Made-up observations like those of training, on which an export is compared with its policy."""

import numpy as np
from gymnasium import spaces

from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.masks import observes_mask, write_mask
from rollyard.environment.spaces.observations import MASK_KEY, Field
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
    is_observed = policy.masked and observes_mask(encoder.space)
    for row in range(rows):
        observation = nest(encoder.space, {path: array[row] for path, array in arrays.items()})
        encoder.write(observation, inputs.at(row))
        if is_observed:
            write_mask(decoder, observation[MASK_KEY], inputs.masks[row], MASK_KEY)
    if policy.masked and not is_observed:
        inputs.masks[:] = rng.random(inputs.masks.shape) < 0.5
    return arrays, inputs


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
