"""The learners of several agents with a replay buffer: independent DQN, VDN, QMIX and MADDPG."""

from typing import Any

import numpy as np
import torch

from rollyard.algorithms.multi_agent.identity import Arrays
from rollyard.algorithms.multi_agent.joint.losses import Central, Networks
from rollyard.algorithms.multi_agent.joint.steps import JointRollouts
from rollyard.algorithms.multi_agent.joint.update import JointUpdater
from rollyard.algorithms.multi_agent.memory import HYPERNETWORK_WIDTH
from rollyard.algorithms.multi_agent.params import MADDPGParams, QMIXParams
from rollyard.algorithms.multi_agent.rollouts import Rollouts
from rollyard.algorithms.multi_agent.team_learner import (
    Settings,
    TeamLayout,
    TeamLearner,
    policy_network,
    policy_seed,
)
from rollyard.algorithms.off_policy.learner import OffPolicyLearner, epsilon_at, network_kind
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.update import OffPolicyUpdater
from rollyard.config.params import scheduled
from rollyard.sampling.collector import Actor
from rollyard.sampling.rollout import Rollout


class ReplayTeamLearner(TeamLearner):
    """The policies have the off-policy algorithms' networks, and explore as those do."""

    updaters: list[Any]  # a `ReplayUpdater` for each of the rollouts

    @classmethod
    def new_network(cls, layout: TeamLayout, settings: Settings, index: int) -> ReplayNetwork:
        network: ReplayNetwork = policy_network(network_kind(settings), layout, settings, index)
        return network

    @classmethod
    def new_actor(cls, network: Any, rows: int, settings: Settings) -> Actor:
        return OffPolicyLearner.new_actor(network, rows, settings)

    def learn(self, rollouts: list[Rollout], states: np.ndarray, before: int, after: int) -> None:
        progress = self.settings.progress(before)
        lr = scheduled(self.params.lr, self.params.lr_schedule, progress)
        for updater, rollout in zip(self.updaters, rollouts, strict=True):
            updater.store(rollout)
            updater.update(before, after, lr, progress)
        self._schedules = {"update/lr": lr, "update/epsilon": epsilon_at(self.settings, after)}

    def update_metrics(self) -> dict[str, float]:
        return self._by_policy([updater.metrics() for updater in self.updaters]) | self._schedules

    def facts(self) -> dict[str, str]:
        facts: dict[str, str] = self.updaters[0].facts()
        return facts

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"updaters": [each.get_state() for each in self.updaters]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for updater, saved in zip(self.updaters, state["updaters"], strict=True):
            updater.set_state(saved)

    def _new_policies(self, device: torch.device) -> list[ReplayNetwork]:
        indices = range(len(self.layout.spaces))
        return [self.new_network(self.layout, self.settings, i).move_to(device) for i in indices]


class IndependentDQN(ReplayTeamLearner):
    """Each policy has a replay buffer of its own, which its agents share."""

    def build(self, device: torch.device) -> None:
        self.networks = networks = self._new_policies(device)
        self.updaters, targets = [], self._new_policies(device)
        for index, agents in enumerate(self.layout.roster.policies.values()):
            params = self.params.model_copy(update={"num_envs": self.params.num_envs * len(agents)})
            seed = policy_seed(self.settings, index)
            self.updaters.append(OffPolicyUpdater(networks[index], targets[index], params, seed))

    def start_policy_from(self, index: int, tensors: Arrays) -> None:
        self.updaters[index].start_from(tensors)


class JointLearner(ReplayTeamLearner):
    """VDN, QMIX and MADDPG, with one replay buffer of all the agents' steps."""

    def build(self, device: torch.device) -> None:
        online, target = (self._new_networks(device) for _ in range(2))
        self.networks = online.policies
        self.updaters = [JointUpdater(online, target, self.layout, self.params, self.settings.seed)]

    @classmethod
    def new_rollouts(cls, layout: TeamLayout, params: Any) -> list[Rollouts]:
        return [JointRollouts(params.gamma, is_common=not isinstance(params, MADDPGParams))]

    def start_policy_from(self, index: int, tensors: Arrays) -> None:
        self.updaters[0].start_from(index, tensors)

    def _new_networks(self, device: torch.device) -> Networks:
        policies, settings = self._new_policies(device), self.settings
        counts = list(map(len, self.layout.roster.policies.values()))
        agents, context = sum(counts), sum(counts) + self.layout.state_size
        if isinstance(self.params, QMIXParams):
            sizes = [context, HYPERNETWORK_WIDTH, (agents + 2) * self.params.mixer_size + 1]
        elif isinstance(self.params, MADDPGParams):
            each = zip(policies, counts, strict=True)
            actions = sum(count * network.decoder.num_outputs for network, count in each)
            sizes = [context + actions, *settings.policy.hidden, agents]
        else:
            return Networks(policies, None)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(policy_seed(settings, len(policies)))
            return Networks(policies, Central(sizes, settings.policy.activation, device))
