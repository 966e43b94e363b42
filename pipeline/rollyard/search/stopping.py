"""Ending trials early: pruning the poor ones, and keeping to a budget of time."""

import collections
import math
import time

import numpy as np

from rollyard.core.records import Standing
from rollyard.search.searchers import name_of
from rollyard.storage.run_folder import RunFolder

# No trial is pruned before this fraction of the steps, or before this many others reach its rung.
_GRACE, _LEAST_RIVALS = 0.3, 5
# The search gets this much of the time, even if the later stages then run over.
_LEAST_SHARE = 1 / 3


class Pruning:
    """Asynchronous successive halving (Li et al., 2020), by periodic evaluation at two rungs.

    A trial stops if its best evaluation is below the median of those that reached the rung before
    it. The starting settings never stop. Each arrival is in the journal, for a resume to replay.
    """

    def __init__(self, sweep: RunFolder, steps: int) -> None:
        first_rung = max(int(_GRACE * steps), 1)
        self.rungs = first_rung, 2 * first_rung
        self._sweep = sweep
        # By rung, and then by trial.
        self._returns: dict[int, dict[str, float]] = collections.defaultdict(dict)
        self._is_pruned: dict[int, dict[str, bool]] = collections.defaultdict(dict)
        for event in sweep.events():
            if event["kind"] == "rung":
                self._decide(event["name"], event["step"], event["best_return"])

    def should_stop(self, name: str, standing: Standing) -> bool:
        step, best_return, _ = standing
        if name not in self._is_pruned[step]:
            event = {"kind": "rung", "name": name, "step": step, "best_return": best_return}
            self._sweep.append(event)
            self._decide(name, step, best_return)
        return self._is_pruned[step][name]

    def _decide(self, name: str, step: int, best_return: float) -> None:
        rivals = list(self._returns[step].values())
        is_spared = len(rivals) < _LEAST_RIVALS or name == name_of(0)
        self._is_pruned[step][name] = not is_spared and best_return < float(np.median(rivals))
        self._returns[step][name] = best_return


class Deadline:
    """When the search has to end, so that the stages after it fit into `search.minutes` too."""

    def __init__(self, minutes: float | None, started: float, rounds: float, stages: int) -> None:
        """The later stages take as long as `rounds` trials in a row plus `stages` start-ups."""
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
        """How long the whole sweep would take if the search ended now."""
        trial_seconds = self._total / max(self._count, 1)
        remaining = self._rounds * trial_seconds + self._stages * self._start_seconds
        return time.time() - self._started + remaining

    @property
    def has_passed(self) -> bool:
        has_had_its_share = time.time() - self._started > _LEAST_SHARE * self._seconds
        return has_had_its_share and self.expected_seconds > self._seconds

    @property
    def stops_trials_in_flight(self) -> bool:
        """Only a population is cut short, and only once a trial has a score."""
        return self._count > 0 and self.has_passed
