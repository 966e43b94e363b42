"""What the training loop asks of a learner, and the base of one that trains a single network."""

import abc
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rollyard.config.goals import Bound
from rollyard.config.schema import Experiment, PolicySettings
from rollyard.core.policy import Policy
from rollyard.core.variables import SPARE_CORE_VARIABLE
from rollyard.environment.spaces.structure import Spaces
from rollyard.nn.devices import facts_of
from rollyard.nn.network import Network, Snapshot
from rollyard.policy.exporting import export_actor
from rollyard.sampling.collector import Actor
from rollyard.sampling.sampler import Experience

AnyParams = TypeVar("AnyParams", covariant=True)


class BatchLostError(Exception):
    """An env runner died before a learner had fetched its rollout. The loop samples again."""


@dataclass(frozen=True)
class LearnerSettings(Generic[AnyParams]):
    """The part of an experiment that a learner reads."""

    algorithm: str
    params: AnyParams
    policy: PolicySettings
    seed: int
    budget: int | None  # in env steps. An RLlib script need not set one.
    dataset: str | None = None
    has_initial_policy: bool = False
    has_second_core: bool = False
    bounds: Sequence[Bound] = ()  # those that teach

    @classmethod
    def of(cls, experiment: Experiment) -> "LearnerSettings[Any]":
        return LearnerSettings(
            experiment.algorithm,
            experiment.params,
            experiment.policy,
            experiment.seed,
            experiment.steps,
            None if experiment.dataset is None else str(experiment.dataset),
            experiment.init_from is not None,
            experiment.resources.cpus > 1 or SPARE_CORE_VARIABLE in os.environ,
            experiment.taught_bounds,
        )

    def progress(self, env_steps: int) -> float:
        """The share of the budget that has been spent, which schedules follow."""
        return min(env_steps / self.budget, 1.0) if self.budget else 0.0


class Learner(abc.ABC):
    @abc.abstractmethod
    def weights(self, env_steps: int) -> Any:
        """What the sampler is to act with from that step on."""

    @abc.abstractmethod
    def update(self, batch: list[Experience[Any]], env_steps: int) -> None:
        """Learn from one round of sampling, which began when the run had taken `env_steps`."""

    @abc.abstractmethod
    def metrics(self) -> dict[str, float]:
        """The latest update's metrics, which the loop asks for once for each point of the curve."""

    @abc.abstractmethod
    def facts(self) -> dict[str, str]:
        """At least the "engine" and the "device" that are in use."""

    @abc.abstractmethod
    def export_policy(self, env_steps: int, is_masked: bool) -> Policy:
        """A frozen copy, which later updates do not change."""

    def start_from(self, policy: Policy) -> dict[str, str]:
        """Take over the weights of `policy`, for `init_from`. Returns any notices, by subject."""
        raise NotImplementedError

    @abc.abstractmethod
    def get_state(self) -> dict[str, Any]:
        """All that an exact resume needs, as plain data. Its arrays need not be copies."""

    @abc.abstractmethod
    def set_state(self, state: dict[str, Any]) -> None:
        """The state may have been saved under other params. The learner keeps its own."""

    def close(self) -> None:
        """Release any envs and processes."""


class NetworkLearner(Learner):
    """A learner of one network for one agent. An env runner needs only its class methods."""

    def __init__(self, network: Network, settings: LearnerSettings[Any]) -> None:
        self.network, self.settings = network, settings

    @classmethod
    @abc.abstractmethod
    def new_network(cls, spaces: Spaces, settings: LearnerSettings[Any]) -> Network:
        """A network on the CPU. Each call gives the same weights."""

    @classmethod
    @abc.abstractmethod
    def new_actor(cls, network: Any, num_envs: int, settings: LearnerSettings[Any]) -> Actor:
        """What explores with that network."""

    def weights(self, env_steps: int) -> Snapshot:
        return self.network.snapshot()

    def facts(self) -> dict[str, str]:
        return {"engine": "torch"} | facts_of(self.network.weights.device)

    def export_policy(self, env_steps: int, is_masked: bool) -> Policy:
        network = self.network
        if not network.weights.is_cpu:
            network = self._cpu_copy
            network.load_snapshot(self.network.snapshot())
        return export_actor(network, env_steps, is_masked, self.settings.algorithm)

    def fresh_network(self) -> Network:
        """One like its own, with the weights that it started with."""
        spaces = self.network.encoder.space, self.network.decoder.space
        return self.new_network(spaces, self.settings)

    @functools.cached_property
    def _cpu_copy(self) -> Network:
        return self.fresh_network()
