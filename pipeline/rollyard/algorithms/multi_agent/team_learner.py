"""What the learners of several agents share: the league, the export and each agent's returns."""

import abc
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.algorithms.multi_agent.collector import GameEpisode, TeamWeights
from rollyard.algorithms.multi_agent.identity import Arrays, Identities
from rollyard.algorithms.multi_agent.league import LATEST, League
from rollyard.algorithms.multi_agent.rollouts import AgentRollouts, Rollouts
from rollyard.algorithms.multi_agent.states import side_by_side
from rollyard.config.agents import AgentSettings
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.nn.building import build_as
from rollyard.nn.network import Network
from rollyard.policy.exporting import export_actor
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.starting import starting_tensors
from rollyard.policy.team import Team
from rollyard.sampling.collector import Actor
from rollyard.sampling.rollout import Rollout
from rollyard.sampling.sampler import Experience
from rollyard.seeds import Draws, generator
from rollyard.tasks.env.multi.players import policy_for
from rollyard.tasks.env.multi.roster import Roster
from rollyard.tasks.env.multi.score_part import agent_metrics
from rollyard.training.learner import Learner, LearnerSettings, Spaces

Settings = LearnerSettings[Any]
_VERSIONS_IN_A_RUN = 50  # that join the league, unless `agents.league_every` is set
_WINDOW = 100


class TeamLayout(NamedTuple):
    """What training knows of the game. The lists have an entry for each policy."""

    roster: Roster
    spaces: list[Spaces]
    places: list[slice]  # of its agents, among the trained ones
    state_size: int
    identities: list[Identities]

    def without_identities(self) -> "TeamLayout":
        blank = [each._replace(codes=each.codes[:, :0]) for each in self.identities]
        return self._replace(identities=blank)

    def require_agents(self, groups: list[list[str]]) -> None:
        """Weights and rollouts go by position, so another order would swap the agents."""
        if groups != self.roster.groups:
            raise InputError(
                f"env: its agents were {groups!s:.300}, and are now "
                f"{self.roster.groups!s:.300}. Give `possible_agents` one fixed order."
            )


class TeamSteps(NamedTuple):
    """What one process has sampled."""

    rollouts: list[Rollout]
    states: np.ndarray  # the table that their rows point to, and no wider than zero if they do not
    episodes: list[GameEpisode]
    masked: set[str]  # the agents that have been given action masks


class TeamLearner(Learner):
    """An env runner needs only its class methods."""

    networks: Sequence[Network]  # one for each policy
    points_to_states = False  # whether its rollouts' rows do, where there is a state

    def __init__(
        self, layout: TeamLayout, settings: Settings, agents: AgentSettings, device: Any
    ) -> None:
        self.layout, self.settings, self.params = layout, settings, settings.params
        self.league, self._agent_settings, self._masked = League(), agents, set[str]()
        self._returns: deque[np.ndarray] = deque(maxlen=_WINDOW)  # of each agent
        self.build(device)

    @abc.abstractmethod
    def build(self, device: Any) -> None:
        """Make the `networks`, and what trains them."""

    @classmethod
    @abc.abstractmethod
    def new_network(cls, layout: TeamLayout, settings: Settings, index: int) -> Network:
        """One policy's network, on the CPU. Each call gives the same weights."""

    @classmethod
    @abc.abstractmethod
    def new_actor(cls, network: Any, rows: int, settings: Settings) -> Actor: ...

    @classmethod
    def new_rollouts(cls, layout: TeamLayout, params: Any) -> list[Rollouts]:
        """Each gives one of the rollouts that `learn` takes."""
        returns = params.gamma, params.reward_limit, layout.state_size > 0
        each = enumerate(zip(layout.places, layout.identities, strict=True))
        return [AgentRollouts(index, at, codes, *returns) for index, (at, codes) in each]

    @abc.abstractmethod
    def learn(self, rollouts: list[Rollout], states: np.ndarray, before: int, after: int) -> None:
        """Learn from the experience between those env steps."""

    @abc.abstractmethod
    def update_metrics(self) -> dict[str, float]: ...

    @abc.abstractmethod
    def start_policy_from(self, index: int, tensors: Arrays) -> None: ...

    def tensors_to_start_from(self, policy: SingleAgentPolicy) -> Arrays:
        return starting_tensors(policy, self.settings.policy)

    def weights(self, env_steps: int) -> TeamWeights:
        snapshots = [network.snapshot() for network in self.networks]
        if self._is_time_for_a_version(env_steps):
            self.league.add(env_steps, snapshots, self._agent_settings.league_size)
        return TeamWeights(snapshots, self.league.opponents())

    def update(self, batch: list[Experience[TeamSteps]], env_steps: int) -> None:
        parts = [part.steps for part in batch]
        self._masked.update(*(part.masked for part in parts))
        episodes = (episode for part in parts for episode in part.episodes)
        for episode in sorted(episodes, key=lambda episode: episode.time):
            self._returns.append(episode.returns)
            if episode.opponent != LATEST:
                self.league.record(episode.opponent, episode.outcome)
        tables = [part.states for part in parts]
        by_policy = zip(*(part.rollouts for part in parts), strict=True)
        rollouts = [side_by_side(each, tables) for each in by_policy]
        states = np.concatenate(tables) if len(tables) > 1 else tables[0]
        self.learn(rollouts, states, env_steps, env_steps + sum(part.env_steps for part in batch))

    def metrics(self) -> dict[str, float]:
        agents = [agent for group in self.layout.roster.groups for agent in group]
        columns = np.reshape(self._returns, (-1, len(agents))).T
        played = zip(agents, (column[~np.isnan(column)] for column in columns), strict=True)
        means = {agent: float(returns.mean()) for agent, returns in played if len(returns)}
        return agent_metrics(means) | self.league.metrics() | self.update_metrics()

    def export_policy(self, env_steps: int, is_masked: bool) -> Policy:
        layout, roster, policies, roles = self.layout, self.layout.roster, {}, {}
        for index, (name, agents) in enumerate(roster.policies.items()):
            network = self.networks[index]
            if (identities := layout.identities[index]).width:
                plain = self.new_network(layout.without_identities(), self.settings, index)
                roles[name], network = identities.fold(network, plain), plain
            elif not network.weights.is_cpu:
                network = self.new_network(layout, self.settings, index)
                network.load_snapshot(self.networks[index].snapshot())
            has_masks = not self._masked.isdisjoint(agents)
            policies[name] = export_actor(network, env_steps, has_masks, self.settings.algorithm)
        names = {agent: name for name, agents in roster.policies.items() for agent in agents}
        return Team(policies, names, list(roster.fixed), roles, roster.newcomers)

    def start_from(self, policy: Policy) -> dict[str, str]:
        layout = self.layout
        for index, agents in enumerate(layout.roster.policies.values()):
            first = policy_for(agents[0], layout.spaces[index], policy)
            tensors = [self.tensors_to_start_from(first)] * len(agents)
            if isinstance(policy, Team) and policy._roles:
                own = (policy_for(agent, layout.spaces[index], policy) for agent in agents)
                tensors = list(map(self.tensors_to_start_from, own))
            unfolded = layout.identities[index].unfolded(self.networks[index], tensors)
            self.start_policy_from(index, unfolded)
            if first.masked:
                self._masked.update(agents)
        return {}

    def get_state(self) -> dict[str, Any]:
        """A subclass adds its own under "updaters"."""
        return {
            "groups": self.layout.roster.groups,
            "has_roles": self._has_roles(),
            "returns": list(self._returns),
            "masked": self._masked,
            "league": vars(self.league),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.layout.require_agents(state["groups"])
        if (had_roles := state["has_roles"]) != self._has_roles():
            raise InputError(
                f"agents.identity: this run was trained with {str(had_roles).lower()}. Keep that."
            )
        self._returns, self._masked = deque(state["returns"], _WINDOW), state["masked"]
        self.league = League(**state["league"])

    def _by_policy(self, metrics: Sequence[dict[str, float]]) -> dict[str, float]:
        if len(metrics) == 1:
            return metrics[0]
        each = zip(self.layout.roster.policies, metrics, strict=True)
        return {f"policy/{name}/{key}": value for name, own in each for key, value in own.items()}

    def _has_roles(self) -> bool:
        return any(each.width for each in self.layout.identities)

    def _is_time_for_a_version(self, env_steps: int) -> bool:
        agents, budget = self._agent_settings, self.settings.budget or 0
        if agents.self_play != "league":
            return False
        every = agents.league_every or math.ceil(budget / _VERSIONS_IN_A_RUN)
        return env_steps // every > max(self.league.versions, default=-1) // every


def policy_seed(settings: Settings, index: int) -> int:
    return int(generator(settings.seed, Draws.WEIGHTS, index).integers(2**31))


def policy_network(
    kind: Callable[..., Any], layout: TeamLayout, settings: Settings, index: int
) -> Any:
    """A network of that `kind`, as `build_as` takes it, which also reads the agents' codes."""
    seed, normalized = policy_seed(settings, index), settings.params.normalize_observations
    reading = layout.identities[index].reading(kind)
    return build_as(reading, *layout.spaces[index], settings.policy, seed, normalized)
