"""The part of an action space that kernels read. It stands apart, so they need no Gymnasium."""

from typing import NamedTuple

import numpy as np

# Of a log standard deviation that a network computes from the observation.
LOG_STD_RANGE = -20, 20


class Scaling(NamedTuple):
    """value = clip(offset + scale * decision, low, high), rounded where `whole`. All [actions]."""

    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
