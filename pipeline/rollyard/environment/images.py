"""Which fields of an observation are images, and how their axes lie."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

# A smaller grid, such as MiniGrid's 7 x 7 view, is a table of codes more often than a picture.
MIN_SIDE = 16


class ImageLayout(NamedTuple):
    """The field reshapes to these four axes. The first and the last are both channels."""

    before: int
    height: int
    width: int
    after: int


def picture_layout(space: Space[Any]) -> ImageLayout | None:
    """For a Box that is shaped like an image or a stack of them, whatever its dtype."""
    if not isinstance(space, spaces.Box) or not 2 <= len(shape := space.shape) <= 4:
        return None
    channels_last = len(shape) > 2 and _channels_are_last(*shape[-3:])
    *before, height, width = shape[:-1] if channels_last else shape
    if min(height, width) < MIN_SIDE:
        return None
    return ImageLayout(math.prod(before), height, width, shape[-1] if channels_last else 1)


def image_layout(space: Space[Any]) -> ImageLayout | None:
    return picture_layout(space) if space.dtype == np.uint8 else None


def _channels_are_last(first: int, middle: int, last: int) -> bool:
    """A square pair of axes is the picture; failing that, the channels are the fewest."""
    if (first == middle) != (middle == last):
        return first == middle
    return last <= min(first, middle)
