"""How rollouts get from env runners to learners without passing through the trial's process.

A runner leaves its rollout in Ray's object store. The trial sees only a summary and a reference,
and tells each learner which references to fetch.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import ray
from ray.exceptions import ObjectLostError

from rollyard.algorithms.ppo.rollout import Rollout
from rollyard.environment.report import EnvReport, Episode


@dataclass(frozen=True)
class Sampled:
    """One env runner's answer."""

    rollout: Any  # a `Rollout`, or a reference to one
    envs: int
    env_steps: int
    episodes: list[Episode]
    ending_times: list[int]  # the step of the rollout at which each of them ended
    report: EnvReport

    @classmethod
    def of(cls, rollout: Rollout, report: EnvReport) -> "Sampled":
        times = (rollout.terminated | rollout.truncated).nonzero()[0].tolist()
        envs, episodes = rollout.real.shape[1], rollout.finished_episodes()
        return cls(rollout, envs, rollout.env_steps, episodes, times, report)

    def in_object_store(self) -> "Sampled":
        return replace(self, rollout=ray.put(self.rollout))


def episodes_in_order(replies: Sequence[Sampled]) -> list[Episode]:
    """In the order that one runner with all the envs would have given."""
    timed = [each for one in replies for each in zip(one.ending_times, one.episodes, strict=True)]
    return [episode for _, episode in sorted(timed, key=lambda each: each[0])]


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
