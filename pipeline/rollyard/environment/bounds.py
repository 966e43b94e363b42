"""Watching the numbers that an env returns."""

import numpy as np

from rollyard.environment.observations import Field, ObservationEncoder
from rollyard.environment.report import EnvReport
from rollyard.environment.spaces import bounds_of
from rollyard.errors import RunError

_LARGEST = np.finfo(np.float32).max


class BoundsWatch:
    """A value that is not finite is an error; one past a declared bound, a notice."""

    def __init__(self, encoder: ObservationEncoder) -> None:
        self._encoder = encoder
        # Finite, so that one comparison finds both kinds of fault.
        self._low = np.full(encoder.num_features, -_LARGEST, np.float32)
        self._high = -self._low
        for field in encoder.others:
            if not field.one_hot:
                self._low[field.columns], self._high[field.columns] = declared_bounds(field)

    def is_fine(self, features: np.ndarray, rewards: np.ndarray) -> bool:
        inside = (self._low <= features) & (features <= self._high)
        # On small arrays, counting is several times quicker than `all`.
        fine = np.count_nonzero(inside) + np.count_nonzero(np.isfinite(rewards))
        return bool(fine == inside.size + rewards.size)

    def examine(
        self, features: np.ndarray, rewards: np.ndarray, step: int, report: EnvReport
    ) -> None:
        """One step of [envs, features] and [envs]."""
        if self.is_fine(features, rewards):
            return
        self.require_finite(features, rewards, step)
        for env, column in np.argwhere((features < self._low) | (features > self._high)).tolist():
            field, value = self._encoder.field_of(column), features[env, column]
            low, high = self._low[column], self._high[column]
            if not low <= value <= high:
                name = self._encoder.feature_name(column)
                text = f"{past_bound(name, value, low, high)} at the env's step {step:,}."
                report.note(f"bounds of {field.name}", f"{text} It is used as it is.")
                self._low[field.columns], self._high[field.columns] = -_LARGEST, _LARGEST

    def require_finite(self, features: np.ndarray, rewards: np.ndarray, step: int) -> None:
        if not np.isfinite(features).all():
            env, column = np.argwhere(~np.isfinite(features))[0]
            name, value = self._encoder.feature_name(column), features[env, column]
        elif not np.isfinite(rewards).all():
            name, value = "the reward", rewards[~np.isfinite(rewards)][0]
        else:
            return
        raise RunError(
            f"The env returned {value} for {name} at its step {step:,}. Nothing can be learned "
            "from that: look for a division by zero or an overflow in the env."
        )


def declared_bounds(field: Field) -> tuple[np.ndarray, np.ndarray]:
    """Flat, and rounded to float32 as the values are, so that rounding is never a breach."""
    low, high = (end.clip(-_LARGEST, _LARGEST).astype(np.float32) for end in bounds_of(field.space))
    return low, high


def past_bound(name: str, value: float, low: float, high: float) -> str:
    side, bound = ("below its lower", low) if value < low else ("above its upper", high)
    return f"{name} is {value:.7g}, {side} bound of {bound:.7g},"
