"""The loop of every algorithm for several agents: sample, learn, and keep the league."""

import math
import pickle
import time
from collections import deque
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from rollyard.algorithms.multi_agent.collector import Request
from rollyard.algorithms.multi_agent.league import LATEST, League
from rollyard.algorithms.multi_agent.learners import Layout
from rollyard.algorithms.multi_agent.sampler import Sampled, Sampler
from rollyard.algorithms.multi_agent.spec import TeamSpec
from rollyard.algorithms.multi_agent.states import side_by_side
from rollyard.config.agents import AgentSettings
from rollyard.config.params import RolloutParams
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy, Trainer
from rollyard.core.records import Progress
from rollyard.core.scores import agent_metrics
from rollyard.environment.report import EnvReport, RecentEpisodes
from rollyard.policy.team import Team
from rollyard.policy.torch_network import export_actor
from rollyard.sampling.collector import rollout_length
from rollyard.tasks.multi_agent.players import policy_for

# Version 2 added the roles, and keeps a waiting decision's state apart from its features.
FORMAT_VERSION, _STATE_FILE = 2, "team.pkl"
_VERSIONS_IN_A_RUN = 50  # that join the league, unless `agents.league_every` is set
_WINDOW = 100


class Samplers(Protocol):
    def on_all(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every `Sampler`."""

    def on_each(self, method: str, arguments: list[Any]) -> list[Any]: ...

    def close(self) -> None: ...


class _LocalSampler:
    def __init__(self, experiment: Experiment) -> None:
        self._sampler = Sampler(experiment, range(experiment.num_envs))

    def on_all(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(self._sampler, method)(*arguments)]

    def on_each(self, method: str, arguments: list[Any]) -> list[Any]:
        return self.on_all(method, *arguments)

    def close(self) -> None:
        self._sampler.close()


class TeamTrainer(Trainer):
    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        spec = experiment.spec
        assert isinstance(spec, TeamSpec)
        self._experiment, self._agents = experiment, experiment.agents or AgentSettings()
        self._samplers: Samplers
        if experiment.resources.env_runners:
            from rollyard.algorithms.multi_agent.runners import RemoteSamplers

            self._samplers = RemoteSamplers(experiment)
        else:
            self._samplers = _LocalSampler(experiment)
        try:
            layouts: list[Layout] = self._samplers.on_all("layout")
            self._layout = layouts[0]
            for other in layouts:
                self._require_same_agents(other.roster.groups)
            self.learner = spec.learner_class()(experiment, self._layout, device)
        except BaseException:
            self._samplers.close()
            raise
        self.league, self._found, self._masked = League(), EnvReport(), set[str]()
        self._env_steps, self._episodes = 0, RecentEpisodes()
        self._returns: deque[np.ndarray] = deque(maxlen=_WINDOW)  # of each agent

    def train_until(self, step: int) -> Progress:
        params, budget = self._experiment.params, self._experiment.steps
        assert isinstance(params, RolloutParams)
        goal, sampling, started = max(step, self._env_steps + 1), 0.0, time.perf_counter()
        while (before := self._env_steps) < goal:
            began, steps = time.perf_counter(), rollout_length(params, before, budget)
            snapshots = [network.snapshot() for network in self.learner.networks]
            if self._is_time_for_a_version():
                self.league.add(before, snapshots, self._agents.league_size)
            request = Request(snapshots, self.league.opponents(), steps, before)
            replies: list[Sampled] = self._samplers.on_all("sample", request)
            self._take_note_of(replies)
            parts = zip(*(reply.rollouts for reply in replies), strict=True)
            tables = [reply.states for reply in replies]
            rollouts = [side_by_side(each, tables) for each in parts]
            states = np.concatenate(tables) if len(tables) > 1 else tables[0]
            sampling += time.perf_counter() - began
            self._env_steps += steps * params.num_envs
            self.learner.learn(rollouts, states, before, self._env_steps)
            del replies, parts, tables, rollouts, states  # or they would outlast the next sampling
        metrics = self._episodes.metrics() | self._agent_metrics() | self.league.metrics()
        metrics["speed/sampling_share"] = sampling / (time.perf_counter() - started)
        return self._found.progress(self._env_steps, metrics | self.learner.metrics())

    def export_policy(self) -> Policy:
        experiment, roster, policies = self._experiment, self._layout.roster, {}
        roles = {}
        for index, (name, agents) in enumerate(roster.policies.items()):
            network = self.learner.networks[index]
            if (identities := self._layout.identities[index]).width:
                plain = self.learner.new_network(
                    experiment, self._layout.without_identities(), index
                )
                roles[name], network = identities.fold(network, plain), plain
            elif not network.weights.is_cpu:
                on_cpu = self.learner.new_network(experiment, self._layout, index)
                on_cpu.load_snapshot(network.snapshot())
                network = on_cpu
            masked = not self._masked.isdisjoint(agents)
            policies[name] = export_actor(network, self._env_steps, masked, experiment.algorithm)
        names = {agent: name for name, agents in roster.policies.items() for agent in agents}
        return Team(policies, names, list(roster.fixed), roles, roster.newcomers)

    def start_from(self, policy: Policy) -> None:
        layout = self._layout
        for index, agents in enumerate(layout.roster.policies.values()):
            first = policy_for(agents[0], layout.spaces[index], policy)
            tensors = [self.learner.tensors_of(first)] * len(agents)
            if isinstance(policy, Team) and policy._roles:
                own = (policy_for(agent, layout.spaces[index], policy) for agent in agents)
                tensors = list(map(self.learner.tensors_of, own))
            network = self.learner.networks[index]
            self.learner.start_from(index, layout.identities[index].unfolded(network, tensors))
            if first.masked:
                self._masked.update(agents)

    def facts(self) -> dict[str, str]:
        return self.learner.facts()

    def save(self, folder: Path) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "groups": self._layout.roster.groups,
            "has_roles": self._has_roles(),
            "env_steps": self._env_steps,
            "episodes": self._episodes.arguments(),
            "returns": list(self._returns),
            "masked": self._masked,
            "league": vars(self.league),
            "samplers": self._samplers.on_all("get_state"),
        }
        (folder / _STATE_FILE).write_bytes(pickle.dumps(state))
        self.learner.save(folder)

    def load(self, folder: Path) -> None:
        state = pickle.loads((folder / _STATE_FILE).read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("This run was saved by a newer Rollyard. Upgrade it to restore this.")
        self._require_same_agents(state["groups"])
        if (had_roles := state.get("has_roles", False)) != self._has_roles():
            raise InputError(
                f"agents.identity: this run was trained with {str(had_roles).lower()}. Keep that."
            )
        self._env_steps, self._episodes = state["env_steps"], RecentEpisodes(**state["episodes"])
        self._returns, self._masked = deque(state["returns"], _WINDOW), state["masked"]
        self.league = League(**state["league"])
        self.learner.load(folder)
        if not all(self._samplers.on_each("set_state", state["samplers"])):
            self._found.note(
                "episodes restarted",
                "The episodes in flight start anew, since the env did not repeat them from their "
                "seeds and actions.",
            )

    def close(self) -> None:
        self._samplers.close()

    def _has_roles(self) -> bool:
        return any(each.width for each in self._layout.identities)

    def _require_same_agents(self, groups: list[list[str]]) -> None:
        """Weights and rollouts go by position, so another order would swap the agents."""
        if groups != self._layout.roster.groups:
            raise InputError(
                f"env: its agents were {groups!s:.300}, and are now "
                f"{self._layout.roster.groups!s:.300}. Give `possible_agents` one fixed order."
            )

    def _is_time_for_a_version(self) -> bool:
        if self._agents.self_play != "league":
            return False
        every = self._agents.league_every or math.ceil(self._experiment.steps / _VERSIONS_IN_A_RUN)
        return self._env_steps // every > max(self.league.versions, default=-1) // every

    def _take_note_of(self, replies: list[Sampled]) -> None:
        for reply in replies:
            self._found.absorb(reply.report)
            self._masked |= reply.masked
        episodes = [episode for reply in replies for episode in reply.episodes]
        episodes.sort(key=lambda episode: episode.time)
        self._episodes.extend([(episode.score, episode.length) for episode in episodes])
        for episode in episodes:
            self._returns.append(episode.returns)
            if episode.opponent != LATEST:
                self.league.record(episode.opponent, episode.outcome)

    def _agent_metrics(self) -> dict[str, float]:
        agents = [agent for group in self._layout.roster.groups for agent in group]
        columns = np.reshape(self._returns, (-1, len(agents))).T
        played = (column[~np.isnan(column)] for column in columns)
        return agent_metrics(
            {a: float(r.mean()) for a, r in zip(agents, played, strict=True) if len(r)}
        )
