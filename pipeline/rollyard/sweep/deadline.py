"""When the search has to end, so that the stages after it fit into `search.minutes` too."""

import math
import time

from ray import tune

# The search gets this much of the time, even if the later stages then run over.
_LEAST_SHARE = 1 / 3


class Deadline(tune.Stopper):
    """As a Stopper it ends the trials in flight, which only a population needs."""

    def __init__(self, minutes: float | None, started: float, rounds_after: int) -> None:
        """`rounds_after`: the later stages take as long as this many trials in a row."""
        self._seconds, self._started = 60 * (minutes or math.inf), started
        self._rounds_after = rounds_after
        self._total, self._count = 0.0, 0

    def note(self, trial_seconds: float) -> None:
        """How long a whole trial takes, going by one that has a score."""
        self._total, self._count = self._total + trial_seconds, self._count + 1

    @property
    def has_passed(self) -> bool:
        reserve = self._rounds_after * self._total / max(self._count, 1)
        allowed = max(self._seconds - reserve, _LEAST_SHARE * self._seconds)
        return time.time() - self._started > allowed

    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._count > 0 and self.has_passed
