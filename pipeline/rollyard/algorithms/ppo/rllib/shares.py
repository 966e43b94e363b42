"""How rollouts get from env runners to learners without passing through the trial's process.

A runner leaves its rollout in Ray's object store. The trial sees only a summary and a reference,
and tells each learner which references to fetch.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import ray
from ray.exceptions import ObjectLostError

from rollyard.sampling.env_runner import Sampled
from rollyard.sampling.rollout import Rollout


@dataclass(frozen=True)
class Share:
    """One learner's part of a batch: the `envs` among those of `rollouts`, laid side by side."""

    rollouts: list[Any]
    envs: range

    def fetch(self) -> Rollout | None:
        """None if a runner has died since it answered, and taken its rollout with it."""
        rollouts = self.rollouts
        if isinstance(rollouts[0], ray.ObjectRef):
            try:
                rollouts = ray.get(rollouts)
            except ObjectLostError:
                return None
        return Rollout.side_by_side(rollouts).of_envs(self.envs)


def share_out(replies: Sequence[Sampled], learners: int) -> list[Share]:
    """Divide the envs as evenly as possible. A learner fetches only the rollouts that it needs."""
    starts = list(accumulate((reply.envs for reply in replies), initial=0))
    shares = []
    for start, stop in pairwise(index * starts[-1] // learners for index in range(learners + 1)):
        first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop)
        rollouts = [reply.rollout for reply in replies[first:last]]
        shares.append(Share(rollouts, range(start - starts[first], stop - starts[first])))
    return shares
