"""Settings that decay over a run."""

import math


def scheduled(start: float, shape: str, progress: float) -> float:
    """The value at `progress` (0 to 1) of a setting that goes from `start` to zero, or stays."""
    progress = min(progress, 1.0)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": math.cos(progress * math.pi / 2) ** 2,
    }
    return start * factors[shape]
