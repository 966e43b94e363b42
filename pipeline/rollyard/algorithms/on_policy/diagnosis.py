"""What the curves of a finished run say went wrong, in plain words."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollyard.storage.journal import Event, series

_WINDOW = 5
_LEAST_EXPLAINED = 0.1
_COLLAPSED_SHARE = 0.02


def diagnose(events: list[Event], budget: int) -> list[str]:
    """Call this only for a poor score: the curves of a solved task show the same symptoms."""
    return [text for text in (_critic(events), _exploration(events, budget)) if text]


def _critic(events: list[Event]) -> str | None:
    """Judge the critic by its best window: on a solved task, explained variance is only noise."""
    explained = [value for _, value in series(events, "value/explained_variance")]
    if len(explained) < 2 * _WINDOW:
        return None
    best = np.median(sliding_window_view(explained, _WINDOW), axis=1).max()
    if best >= _LEAST_EXPLAINED:
        return None
    return (
        f"The critic did not learn: at best it explained {max(best, 0):.0%} of the variance in "
        "returns. Unless they are mostly luck, the observation may lack something (try "
        "policy.frames or policy.memory), or params.gamma may look too far ahead."
    )


def _exploration(events: list[Event], budget: int) -> str | None:
    # The entropy of a continuous action is unbounded below, so its action std is used instead.
    points = series(events, "update/action_std") or series(events, "update/entropy")
    if not points or points[0][1] <= 0:
        return None
    alive = [
        index for index, (_, value) in enumerate(points) if value > _COLLAPSED_SHARE * points[0][1]
    ]
    after = points[alive[-1] + 1 :]
    if not after or after[0][0] > budget / 2:
        return None
    return (
        f"Entropy collapsed by step {after[0][0]:,}, and the policy explored no further. "
        "Raise params.entropy_coef or lower params.lr."
    )
