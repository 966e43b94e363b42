"""A user's own torch module: what it is given, and what it must give back."""

from typing import Any

import torch
from torch import Tensor, nn

from rollyard.environment.inputs import History
from rollyard.environment.spaces import nest
from rollyard.errors import InputError
from rollyard.ppo.networks.base import InputTensors, Network

# A stray `squeeze` shows only with one row.
TRIAL_ROWS = (3, 1)


def structured(network: Network, inputs: InputTensors) -> Any:
    """The observations in the dicts and tuples of their space, each field [rows, *shape].

    A Box is normalised floats, and a discrete field indices from zero. With several frames, they
    are an axis after the rows.
    """
    encoder, frames = network.encoder, network.settings.frames
    images = zip(encoder.images, network.images(inputs.pixels), strict=True)
    fields = {field.path: image.standardized() for field, image in images}
    features = network.normalize(inputs.features).unflatten(1, (frames, encoder.num_features))
    for field in encoder.others:
        block = features[:, :, field.columns]
        if field.one_hot:
            parts = block.split(field.counts.tolist(), dim=2)
            block = torch.stack([part.argmax(dim=2) for part in parts], dim=2)
        fields[field.path] = block.reshape(-1, frames, *field.shape)
    given = {
        path: (part[:, 0] if frames == 1 else part).contiguous() for path, part in fields.items()
    }
    return nest(encoder.space, given)


def example_inputs(network: Network, rows: int) -> InputTensors:
    blank = network.encoder.blank(rows, network.decoder.num_options)
    return InputTensors.of(History(blank, network.settings.frames, network.memory_width).inputs)


@torch.no_grad()
def embedding_width(network: Network, module: nn.Module) -> int:
    """Found by calling it, which also gives any lazy layers their shapes."""
    for rows in TRIAL_ROWS:
        output = module.eval()(structured(network, example_inputs(network, rows)))
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != rows:
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"policy.custom: for a batch of {rows}, `forward` must return one tensor of shape "
                f"({rows}, any width), not {got}. Rollyard adds the action and value layers."
            )
    return int(output.shape[1])
