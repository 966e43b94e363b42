"""When the search has to end, so that the stages after it fit into `search.minutes` too."""

import math
import time

from ray import tune

# The search gets this much of the time, even if the later stages then run over.
_LEAST_SHARE = 1 / 3


class Deadline(tune.Stopper):
    """As a Stopper it ends the trials in flight, which only a population needs."""

    def __init__(self, minutes: float | None, started: float, rounds: float, stages: int) -> None:
        """What comes later takes as long as `rounds` trials in a row, and `stages` starts."""
        self._seconds, self._started = 60 * (minutes or math.inf), started
        self._rounds, self._stages = rounds, stages
        self._search_began, self._start_seconds = time.time(), 0.0
        self._total, self._count = 0.0, 0

    def note(self, seconds: float, share: float) -> None:
        """A trial has taken `seconds` for that share of its work."""
        if not self._start_seconds:
            self._start_seconds = time.time() - self._search_began - seconds
        self._total, self._count = self._total + seconds / share, self._count + 1

    def recall(self, seconds: float) -> None:
        """A trial took that long before the sweep was resumed."""
        self._total, self._count = self._total + seconds, self._count + 1

    @property
    def expected_seconds(self) -> float:
        """Of the whole sweep, if the search ended now."""
        trial_seconds = self._total / max(self._count, 1)
        later = self._rounds * trial_seconds + self._stages * self._start_seconds
        return time.time() - self._started + later

    @property
    def has_passed(self) -> bool:
        has_had_its_share = time.time() - self._started > _LEAST_SHARE * self._seconds
        return has_had_its_share and self.expected_seconds > self._seconds

    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._count > 0 and self.has_passed
