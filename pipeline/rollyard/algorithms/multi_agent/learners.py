"""What a `TeamTrainer` asks of an algorithm, and those in which each policy learns on its own."""

import abc
import functools
import math
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rollyard.algorithms.multi_agent.central_critic import (
    CentralCritic,
    EngineWithStates,
    StateScaler,
)
from rollyard.algorithms.multi_agent.identity import Arrays, Identities
from rollyard.algorithms.multi_agent.rollouts import AgentRollouts, Rollouts
from rollyard.algorithms.multi_agent.states import state_rows
from rollyard.algorithms.off_policy import trainer as off_policy
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.update import Updater as ReplayUpdater
from rollyard.algorithms.ppo import trainer as ppo
from rollyard.algorithms.ppo.update import Updater as PPOUpdater
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment
from rollyard.environment.multi_agent.games import Spaces
from rollyard.nn.actor_critic import ActorCritic
from rollyard.nn.building import build_as
from rollyard.nn.custom import RLModuleNetwork, is_rl_module
from rollyard.nn.network import Network
from rollyard.nn.placement import choose_engine
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.starting import starting_tensors
from rollyard.sampling.collector import Actor
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator
from rollyard.tasks.multi_agent.roster import Roster

_STATE_FILE = "learners.pkl"
# While teammates choose uniformly, none gains by taking a role, so no gradient tells them apart.
# This undoes the small start of the logits' weights, and each agent leans its own way at first.
_FIRST_LEANING = 100


class Layout(NamedTuple):
    """What training knows of the game. The lists have an entry for each policy."""

    roster: Roster
    spaces: list[Spaces]
    places: list[slice]  # of its agents, among the trained ones
    state_size: int
    identities: list[Identities]

    def without_identities(self) -> "Layout":
        blank = [each._replace(codes=each.codes[:, :0]) for each in self.identities]
        return self._replace(identities=blank)


class Learner(abc.ABC):
    """Its class methods are all that an env runner needs of it."""

    networks: Sequence[Network]  # one for each policy
    points_to_states = False  # whether its rollouts' rows do, where there is a state

    def __init__(self, experiment: Experiment, layout: Layout, device: torch.device) -> None:
        self.experiment, self.layout = experiment, layout
        self.params: Any = experiment.params

    @classmethod
    @abc.abstractmethod
    def new_network(cls, experiment: Experiment, layout: Layout, index: int) -> Network:
        """That policy's, on the CPU. Each call gives the same weights."""

    @classmethod
    @abc.abstractmethod
    def new_actor(cls, experiment: Experiment, network: Any, rows: int) -> Actor: ...

    @classmethod
    def new_rollouts(cls, experiment: Experiment, layout: Layout) -> list[Rollouts]:
        """Each gives one of the rollouts that `learn` takes."""
        params: Any = experiment.params
        settings = params.gamma, params.clip_rewards or math.inf, layout.state_size > 0
        each = enumerate(zip(layout.places, layout.identities, strict=True))
        return [AgentRollouts(index, at, codes, *settings) for index, (at, codes) in each]

    @abc.abstractmethod
    def learn(self, rollouts: list[Rollout], states: np.ndarray, before: int, after: int) -> None:
        """From the experience between those env steps."""

    @abc.abstractmethod
    def metrics(self) -> dict[str, float]: ...

    @abc.abstractmethod
    def facts(self) -> dict[str, str]: ...

    def tensors_of(self, policy: SingleAgentPolicy) -> Arrays:
        """What training takes over from a policy that it starts from."""
        return starting_tensors(policy, self.experiment.policy)

    @abc.abstractmethod
    def start_from(self, index: int, tensors: Arrays) -> None: ...

    @abc.abstractmethod
    def save(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def load(self, folder: Path) -> None: ...

    def _by_policy(self, metrics: Sequence[dict[str, float]]) -> dict[str, float]:
        if len(metrics) == 1:
            return metrics[0]
        each = zip(self.layout.roster.policies, metrics, strict=True)
        return {f"policy/{name}/{key}": value for name, own in each for key, value in own.items()}


def seed_of_policy(experiment: Experiment, index: int) -> int:
    return int(generator(experiment.seed, Draws.WEIGHTS, index).integers(2**31))


def _built(kind: Callable[..., Any], experiment: Experiment, layout: Layout, index: int) -> Any:
    normalized = dict(experiment.params)["normalize_observations"]
    parts = *layout.spaces[index], experiment.policy, seed_of_policy(experiment, index), normalized
    return build_as(layout.identities[index].reading(kind), *parts)


class IndependentPPO(Learner):
    """With a state it is MAPPO (Yu et al., 2022, arXiv:2103.01955), whose critics see that too."""

    points_to_states = True

    def __init__(self, experiment: Experiment, layout: Layout, device: torch.device) -> None:
        super().__init__(experiment, layout, device)
        self._updaters = []
        for index in range(len(layout.spaces)):
            network = self.new_network(experiment, layout, index).move_to(device)
            engine, seed = (
                choose_engine(self.params.engine, network),
                seed_of_policy(experiment, index),
            )
            second_core = ppo.has_second_core(experiment)
            self._updaters.append(
                PPOUpdater(network, self.params, engine, seed, has_second_core=second_core)
            )
        self.networks = [updater.network for updater in self._updaters]
        for updater in self._updaters if layout.state_size else ():
            updater.engine = EngineWithStates(updater.engine, updater.network.num_features)
        self._scalers = [StateScaler(layout.state_size) for _ in self._updaters]
        self._reports: list[dict[str, float]] = [{} for _ in self._updaters]

    @classmethod
    def new_network(cls, experiment: Experiment, layout: Layout, index: int) -> Any:
        rng = generator(seed_of_policy(experiment, index), Draws.WEIGHTS)

        def kind(*parts: Any) -> Network:
            if layout.state_size:
                return CentralCritic(*parts, rng=rng, state_size=layout.state_size)
            if is_rl_module(parts[-1]):
                return RLModuleNetwork(*parts)
            return ActorCritic(*parts, rng=rng)  # type: ignore[misc]

        network = _built(kind, experiment, layout, index)
        identities, agents = layout.identities[index], list(layout.roster.policies.values())[index]
        if identities.width and layout.roster.has_teammates(agents):
            network.actor.linears[-1].weight.data[: network.decoder.num_options] *= _FIRST_LEANING
        elif identities.width:
            identities.start_alike(network)
        return network

    @classmethod
    def new_actor(cls, experiment: Experiment, network: Any, rows: int) -> Actor:
        params: Any = experiment.params
        return ppo.actor_for(params, network, rows)

    def learn(self, rollouts: list[Rollout], states: np.ndarray, before: int, after: int) -> None:
        coefficients = ppo.coefficients_at(self.params, before / self.experiment.steps)
        for index, (updater, rollout) in enumerate(zip(self._updaters, rollouts, strict=True)):
            if rollout.env_steps == 0:  # none of its agents has finished a transition
                continue
            if isinstance(engine := updater.engine, EngineWithStates):
                seen = np.unique(state_rows(rollout.inputs)[:-1][rollout.real])
                self._scalers[index].add(states[seen])
                engine.use(self._scalers[index].scaled(states))
            self._reports[index] = updater.update(rollout, coefficients, before)
            if isinstance(engine, EngineWithStates):
                engine.use(states[:0])  # or each policy would keep a table

    def metrics(self) -> dict[str, float]:
        return self._by_policy(list(map(ppo.metrics_of_update, self._reports)))

    def facts(self) -> dict[str, str]:
        return self._updaters[0].facts()

    def tensors_of(self, policy: SingleAgentPolicy) -> Arrays:
        return ppo.tensors_to_start_from(policy, self.experiment.policy)

    def start_from(self, index: int, tensors: Arrays) -> None:
        self._updaters[index].start_from(tensors)

    def save(self, folder: Path) -> None:
        states = [
            (updater.network.arrays(), updater.get_state(), scaler.get_state(), report)
            for updater, scaler, report in zip(
                self._updaters, self._scalers, self._reports, strict=True
            )
        ]
        (folder / _STATE_FILE).write_bytes(pickle.dumps(states))

    def load(self, folder: Path) -> None:
        states = pickle.loads((folder / _STATE_FILE).read_bytes())
        for index, (arrays, of_updater, of_scaler, report) in enumerate(states):
            self._updaters[index].network.load_arrays(arrays)
            self._updaters[index].set_state(of_updater)
            self._scalers[index].set_state(of_scaler)
            self._reports[index] = report


class ReplayLearner(Learner):
    """One whose policies have the off-policy algorithms' networks, and explore as those do."""

    @classmethod
    def new_network(cls, experiment: Experiment, layout: Layout, index: int) -> ReplayNetwork:
        params: Any = experiment.params

        def kind(encoder: Any, decoder: Any, *rest: Any) -> ReplayNetwork:
            return ReplayNetwork(encoder, decoder, *rest, variant=params.variant(decoder))

        network: ReplayNetwork = _built(kind, experiment, layout, index)
        return network

    @classmethod
    def new_actor(cls, experiment: Experiment, network: Any, rows: int) -> Actor:
        epsilon_at = functools.partial(cls.epsilon_at, experiment)
        return off_policy.actor_for(experiment, network, rows, epsilon_at)

    @classmethod
    @abc.abstractmethod
    def epsilon_at(cls, experiment: Experiment, env_steps: int) -> float:
        """The share of random actions."""


class IndependentDQN(ReplayLearner):
    """Each policy has a replay buffer of its own, which its agents share."""

    def __init__(self, experiment: Experiment, layout: Layout, device: torch.device) -> None:
        super().__init__(experiment, layout, device)

        def new_updater(index: int) -> ReplayUpdater:
            columns = experiment.num_envs * len(list(layout.roster.policies.values())[index])
            return ReplayUpdater(
                lambda: self.new_network(experiment, layout, index).move_to(device),
                self.params.model_copy(update={"num_envs": columns}),
                seed_of_policy(experiment, index),
            )

        self._updaters = list(map(new_updater, range(len(layout.spaces))))
        self.networks = [updater.network for updater in self._updaters]
        self._schedules: dict[str, float] = {}

    @classmethod
    def epsilon_at(cls, experiment: Experiment, env_steps: int) -> float:
        return off_policy.epsilon_at(experiment, env_steps)

    def learn(self, rollouts: list[Rollout], states: np.ndarray, before: int, after: int) -> None:
        progress = min(before / self.experiment.steps, 1.0)
        lr = scheduled(self.params.lr, self.params.lr_schedule, progress)
        for updater, rollout in zip(self._updaters, rollouts, strict=True):
            updater.store(rollout)
            updater.update(before, after, lr, progress)
        epsilon = self.epsilon_at(self.experiment, after)
        self._schedules = {"update/lr": lr, "update/epsilon": epsilon}

    def metrics(self) -> dict[str, float]:
        return self._by_policy([updater.metrics() for updater in self._updaters]) | self._schedules

    def facts(self) -> dict[str, str]:
        return self._updaters[0].facts()

    def start_from(self, index: int, tensors: Arrays) -> None:
        self._updaters[index].start_from(tensors)

    def save(self, folder: Path) -> None:
        for index, updater in enumerate(self._updaters):
            (own := folder / f"learner_{index}").mkdir()
            updater.save(own)

    def load(self, folder: Path) -> None:
        for index, updater in enumerate(self._updaters):
            updater.load(folder / f"learner_{index}")
