"""What the training loop asks of a sampler, and the sampler for one agent's envs."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from rollyard.config.goals import Bound
from rollyard.config.params import CollectorParams
from rollyard.environment.report import EnvReport, Episode
from rollyard.nn.network import InputTensors, Snapshot
from rollyard.sampling.collector import Collector, rollout_length
from rollyard.sampling.costs import Charges, Costs
from rollyard.sampling.rollout import Infos, Rollout

Steps = TypeVar("Steps")
# The state of each process that samples, by its worker index. The trial's own process is 0.
SamplerState = dict[int, Any]


@dataclass
class Experience(Generic[Steps]):
    """What one process has sampled in one round."""

    steps: Steps  # in the form that the learner takes, such as a `Rollout`
    envs: range  # among all the envs that train
    env_steps: int
    episodes: list[Episode]  # those that ended
    ending_times: list[int]  # the step of the round at which each of them ended
    is_masked: bool = False  # whether the envs have given action masks
    infos: Infos | None = None  # for hindsight
    inputs_on_gpu: InputTensors | None = None  # where acting has left them there
    costs: Costs | None = None  # whose charges the steps' rewards are without


class Sampler(abc.ABC):
    needs_weights = True  # false where it acts with the learner's own network
    prices: np.ndarray | None = None  # of each bound's cost, in the next round

    @abc.abstractmethod
    def describe(self) -> Any:
        """What a learner must know of the envs before it is built, such as their spaces."""

    def describe_each(self) -> list[Any]:
        """The description that each of its processes gives."""
        return [self.describe()]

    @abc.abstractmethod
    def collect(self, weights: Any, env_steps: int) -> list[Experience[Any]]:
        """One round of sampling, in a run that has taken `env_steps` so far.

        The weights come with each request, so a restarted or restored sampler is never stale.
        """

    @abc.abstractmethod
    def take_report(self) -> EnvReport:
        """What the envs have reported since the last call."""

    def facts(self) -> dict[str, str]:
        return {}

    @abc.abstractmethod
    def get_state(self) -> SamplerState: ...

    @abc.abstractmethod
    def set_state(self, state: SamplerState) -> None:
        """Continue the episodes in flight where the envs can, and otherwise start new ones."""

    @abc.abstractmethod
    def close(self) -> None: ...


class EnvSampler(Sampler):
    """Rollouts of one agent's envs. The last rollout ends where the `budget` of steps does."""

    def __init__(
        self,
        collector: Collector,
        params: CollectorParams,
        budget: int | None,
        worker: int = 0,
        bounds: Sequence[Bound] = (),
    ) -> None:
        self.collector, self.envs, self.network = collector, collector.envs, collector.actor.network
        self._params, self._budget, self._worker = params, budget, worker
        self._charges: Charges | None = None
        if bounds or params.action_smoothness:
            self._charges = Charges(bounds, self.envs.decoder, self.envs.size)

    def describe(self) -> tuple[Any, Any]:
        return self.envs.encoder.space, self.envs.decoder.space

    def collect(self, weights: Snapshot | None, env_steps: int) -> list[Experience[Rollout]]:
        collector = self.collector
        if weights is not None:
            self.network.load_snapshot(weights)
        length = rollout_length(self._params, env_steps, self._budget)
        rollout, costs = collector.collect(length, self._params, env_steps), None
        if self._charges is not None:
            smoothness, gamma = self._params.action_smoothness, self._params.gamma
            rollout, costs = self._charges.apply(rollout, self.prices, smoothness, gamma)
        return [
            Experience(
                rollout,
                range(collector.first_env, collector.first_env + self.envs.size),
                rollout.env_steps,
                *rollout.finished_episodes(),
                self.envs.mask_source is not None,
                collector.infos,
                collector.actor.take_inputs_on_gpu(collector.inputs),
                costs,
            )
        ]

    def take_report(self) -> EnvReport:
        return self.envs.take_report()

    def facts(self) -> dict[str, str]:
        return {"env_processes": str(self.envs.processes)} if self.envs.processes > 1 else {}

    def get_state(self) -> SamplerState:
        charges = self._charges and self._charges.get_state()
        return {self._worker: self.collector.get_state() | {"charges": charges}}

    def set_state(self, state: SamplerState) -> None:
        own = state.get(self._worker, {"envs": None})
        goes_on = self.collector.set_state(own)
        if self._charges is not None:
            self._charges.set_state(own["charges"] if goes_on else None)

    def close(self) -> None:
        self.envs.close()


def share_of(count: int, part: int, parts: int) -> range:
    """The items that part number `part` gets, where `count` items are divided evenly."""
    return range(part * count // parts, (part + 1) * count // parts)
