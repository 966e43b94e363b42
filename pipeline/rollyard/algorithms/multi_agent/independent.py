"""Independent PPO and MAPPO, in which each policy has an on-policy learner of its own."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rollyard.algorithms.multi_agent.central_critic import (
    CentralCritic,
    EngineWithStates,
    StateScaler,
)
from rollyard.algorithms.multi_agent.identity import Arrays
from rollyard.algorithms.multi_agent.states import state_rows
from rollyard.algorithms.multi_agent.team_learner import (
    Settings,
    TeamLayout,
    TeamLearner,
    policy_network,
    policy_seed,
)
from rollyard.algorithms.on_policy.learner import OnPolicyLearner, tensors_to_start_from
from rollyard.nn.building import actor_critic_kind
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.sampling.collector import Actor
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator

# While teammates choose uniformly, none gains by taking a role, so no gradient tells them apart.
# This undoes the small start of the logits' weights, and each agent leans its own way at first.
_FIRST_LEANING = 100


class IndependentPPO(TeamLearner):
    """With a state it is MAPPO (Yu et al., 2022, arXiv:2103.01955), whose critics see that too."""

    points_to_states = True

    def build(self, device: torch.device) -> None:
        layout, settings, policies = self.layout, self.settings, range(len(self.layout.spaces))
        self.networks = [self.new_network(layout, settings, i).move_to(device) for i in policies]
        self._learners = [
            OnPolicyLearner(network, replace(settings, seed=policy_seed(settings, index)))
            for index, network in enumerate(self.networks)
        ]
        self._scalers = [StateScaler(layout.state_size) for _ in policies]
        for updater in (learner.updater for learner in self._learners if layout.state_size):
            updater.engine = EngineWithStates(updater.engine, updater.network.num_features)

    @classmethod
    def new_network(cls, layout: TeamLayout, settings: Settings, index: int) -> Any:
        kind = actor_critic_kind(seed := policy_seed(settings, index))
        if layout.state_size:
            rng = generator(seed, Draws.WEIGHTS)
            kind = functools.partial(CentralCritic, rng=rng, state_size=layout.state_size)
        network = policy_network(kind, layout, settings, index)
        identities, agents = layout.identities[index], list(layout.roster.policies.values())[index]
        if identities.width and layout.roster.has_teammates(agents):
            options = network.decoder.num_options - network.decoder.room
            network.actor.linears[-1].weight.data[:options] *= _FIRST_LEANING
        elif identities.width:
            identities.start_alike(network)
        return network

    @classmethod
    def new_actor(cls, network: Any, rows: int, settings: Settings) -> Actor:
        return OnPolicyLearner.new_actor(network, rows, settings)

    def learn(self, rollouts: list[Rollout], states: np.ndarray, before: int, after: int) -> None:
        for learner, scaler, rollout in zip(self._learners, self._scalers, rollouts, strict=True):
            if rollout.env_steps == 0:  # none of its agents has finished a transition
                continue
            if isinstance(engine := learner.updater.engine, EngineWithStates):
                scaler.add(
                    states[np.unique(state_rows(rollout.inputs)[:-1][rollout.is_transition])]
                )
                engine.use(scaler.scaled(states))
            learner.learn_from(rollout, before)
            if isinstance(engine, EngineWithStates):
                engine.use(states[:0])  # or each policy would keep a table

    def update_metrics(self) -> dict[str, float]:
        return self._by_policy([learner.metrics() for learner in self._learners])

    def facts(self) -> dict[str, str]:
        return self._learners[0].facts()

    def tensors_to_start_from(self, policy: SingleAgentPolicy) -> Arrays:
        return tensors_to_start_from(policy, self.settings.policy)

    def start_policy_from(self, index: int, tensors: Arrays) -> None:
        self._learners[index].updater.start_from(tensors)

    def get_state(self) -> dict[str, Any]:
        each = zip(self._learners, self._scalers, strict=True)
        own = [(one.get_state(), scaler.get_state(), one.diagnostics) for one, scaler in each]
        return super().get_state() | {"updaters": own}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for index, (learner_state, scaler_state, diagnostics) in enumerate(state["updaters"]):
            self._learners[index].set_state(learner_state)
            self._scalers[index].set_state(scaler_state)
            self._learners[index].diagnostics = diagnostics
