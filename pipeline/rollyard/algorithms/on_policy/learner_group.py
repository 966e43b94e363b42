"""Several learners in other processes, which the loop sees as one.

An env runner leaves its rollout in Ray's object store. The trial sees only a reference, and tells
each learner which references to fetch.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import ObjectLostError

from rollyard.algorithms.on_policy.learner import OnPolicyLearner, Settings, metrics_from
from rollyard.core.policy import Policy
from rollyard.nn.devices import Learners
from rollyard.nn.network import Network, Snapshot
from rollyard.policy.exporting import export_actor
from rollyard.sampling.rollout import Rollout
from rollyard.sampling.sampler import Experience, share_of
from rollyard.training.learner import BatchLostError, Learner, Spaces
from rollyard.training.pool import Pool


@dataclass(frozen=True)
class Share:
    """One learner's part of a batch: the `envs` among those of `rollouts`, laid side by side."""

    rollouts: list[ray.ObjectRef]
    envs: range

    def fetch(self) -> Rollout | None:
        """None if an env runner has died since it answered, and taken its rollout with it."""
        try:
            return Rollout.side_by_side(ray.get(self.rollouts)).only_envs(self.envs)
        except ObjectLostError:
            return None


def share_out(batch: Sequence[Experience[Any]], learners: int) -> list[Share]:
    """Divide the envs as evenly as possible. A learner fetches only the rollouts that it needs."""
    steps = (part.steps for part in batch)
    rollouts = [each if isinstance(each, ray.ObjectRef) else ray.put(each) for each in steps]
    starts, shares = list(accumulate((len(part.envs) for part in batch), initial=0)), []
    for envs in (share_of(starts[-1], index, learners) for index in range(learners)):
        first, last = bisect_right(starts, envs.start) - 1, bisect_left(starts, envs.stop)
        own = range(envs.start - starts[first], envs.stop - starts[first])
        shares.append(Share(rollouts[first:last], own))
    return shares


class Replica:
    """One learner of the group, in its own process."""

    def __init__(self, learner: OnPolicyLearner) -> None:
        self.learner = learner

    @classmethod
    def build(
        cls,
        learner_class: type[OnPolicyLearner],
        spaces: Spaces,
        settings: Settings,
        device: torch.device,
        learners: Learners,
    ) -> "Replica":
        network = learner_class.new_network(spaces, settings).move_to(device)
        return cls(learner_class(network, settings, learners))

    def update(self, share: Share, env_steps: int) -> tuple[dict[str, float], Snapshot] | None:
        """Only the first learner answers. If any share was lost, all leave the batch out."""
        learner, rollout = self.learner, share.fetch()
        learners = learner.updater.learners
        if learners.total(np.array([rollout is None])).any() or rollout is None:
            return None
        learner.learn_from(rollout, env_steps)
        if learners.size > 1 and torch.distributed.get_rank():
            return None
        return learner.diagnostics, learner.network.snapshot()

    def facts(self) -> dict[str, str]:
        return self.learner.facts() | {"node": ray.util.get_node_ip_address()}


class LearnerGroup(Learner):
    """The workers of `pool` each have a `replica`. `network` is a copy of theirs on this CPU."""

    def __init__(self, pool: Pool, network: Network, algorithm: str) -> None:
        self.pool, self.network, self._algorithm = pool, network, algorithm
        self.diagnostics: dict[str, float] = {}

    def weights(self, env_steps: int) -> Snapshot:
        return self.network.snapshot()

    def update(self, batch: list[Experience[Any]], env_steps: int) -> None:
        answer, *_ = self.pool.on_each(
            "replica.update", share_out(batch, len(self.pool)), env_steps
        )
        if answer is None:
            raise BatchLostError
        self.diagnostics, snapshot = answer
        self.network.load_snapshot(snapshot)

    def metrics(self) -> dict[str, float]:
        return metrics_from(self.diagnostics)

    def facts(self) -> dict[str, str]:
        """Where learners differ in a fact, such as their node, every distinct value is listed."""
        each = self.pool.on_all("replica.facts")
        return {name: ", ".join(dict.fromkeys(one[name] for one in each)) for name in each[0]}

    def export_policy(self, env_steps: int, is_masked: bool) -> Policy:
        return export_actor(self.network, env_steps, is_masked, self._algorithm)

    def start_from(self, policy: Policy) -> dict[str, str]:
        notices: dict[str, str] = self.pool.on_all("replica.learner.start_from", policy)[0]
        self.network.load_arrays(self.get_state()["network"])
        return notices

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.pool.result(self.pool.call(0, "replica.learner.get_state"))
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        self.pool.on_all("replica.learner.set_state", state)
        self.network.load_arrays(state["network"])

    def close(self) -> None:
        self.pool.kill()
