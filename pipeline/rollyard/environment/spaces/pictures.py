"""An image in the one form that DreamerV3's encoder takes."""

import functools

import numpy as np

from rollyard.environment.spaces.fields import ImageLayout
from rollyard.environment.spaces.observations import ObservationEncoder

# Saved policies resize by the rules in this file, so they are part of that format.
SIDE, CHANNELS = 64, 3


def is_one_picture(encoder: ObservationEncoder) -> bool:
    """Whether the whole observation is one grey or RGB image."""
    if encoder.others or len(encoder.images) != 1:
        return False
    layout = encoder.images[0].image
    return layout is not None and layout.before * layout.after in (1, CHANNELS)


def square_pictures(pixels: np.ndarray, layout: ImageLayout) -> np.ndarray:
    """[rows, bytes] to [rows, 64, 64, 3], from -1 to 1."""
    planes = np.moveaxis(pixels.reshape(-1, *layout), 4, 2).astype(np.float32)
    planes = _overlaps(layout.height) @ planes @ _overlaps(layout.width).T
    pictures = np.moveaxis(planes.reshape(len(pixels), -1, SIDE, SIDE), 1, 3) / 127.5 - 1
    return np.ascontiguousarray(np.broadcast_to(pictures, (len(pixels), SIDE, SIDE, CHANNELS)))


@functools.cache
def _overlaps(length: int) -> np.ndarray:
    """[64, length]: the share of a new pixel that an old one covers, so no thin line is lost."""
    new, old = np.arange(SIDE)[:, None], np.linspace(0, SIDE, length + 1)
    shares: np.ndarray = np.minimum(new + 1, old[1:]) - np.maximum(new, old[:-1])
    return shares.clip(0).astype(np.float32)
