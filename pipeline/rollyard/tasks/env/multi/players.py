"""What can play an agent without being trained: an exported policy, a rule, or chance."""

import abc
import contextlib
import re
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from rollyard.config.agents import RANDOM, is_rule
from rollyard.config.places import local_path
from rollyard.core.errors import InputError
from rollyard.core.pickles import require_nested
from rollyard.core.policy import Policy
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.games import Spaces
from rollyard.environment.spaces.picking import require_an_item
from rollyard.policy.loading import read_policy
from rollyard.policy.player import Player
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.rules import Rule, RuleCaller
from rollyard.policy.searching_networks import AlphaZeroNetwork
from rollyard.policy.team import Team, stem_of
from rollyard.storage.finding import policy_folder_in
from rollyard.tasks.env.multi.roster import suit_one_policy

# None acts at random.
Contestant = Policy | Rule | None


class SeatPlayer(abc.ABC):
    """Plays one agent in every env of a batch."""

    def __init__(self, envs: GameBatch, agent: str) -> None:
        self.envs, self.agent, self.place = envs, agent, envs.places[agent]
        self.seat = envs.seats[self.place]

    def decide(self, active: np.ndarray, rng: np.random.Generator) -> None:
        """Fill in the agent's next action, in the `active` envs where it is to act."""
        rows = self.envs.acting[self.place] & active
        if rows.any():
            self.seat.values[rows] = self._values(rows, rng)

    def get_state(self) -> Any:
        """What it remembers of the episodes in flight."""
        return None

    def set_state(self, state: Any) -> None:  # noqa: B027
        """Restore what `get_state` gave."""

    @abc.abstractmethod
    def _values(self, rows: np.ndarray, rng: np.random.Generator) -> Any: ...


class RandomPlayer(SeatPlayer):
    def _values(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        decoder = self.seat.decoder
        return decoder.to_values(decoder.random_decisions(rng, self.seat.inputs.masks[rows]))


class PolicyPlayer(SeatPlayer):
    def __init__(self, envs: GameBatch, agent: str, policy: SingleAgentPolicy) -> None:
        super().__init__(envs, agent)
        self._player = Player(policy._network, policy._decoder, self.seat.inputs)
        self._is_sampled = policy.sampled

    def get_state(self) -> Any:
        return self._player.shown.map(np.copy)

    def set_state(self, state: Any) -> None:
        if [part.shape for part in state[:4]] == [part.shape for part in self._player.shown[:4]]:
            self._player.shown.put(slice(None), state)

    def _values(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        starts = self.envs.is_first[self.place]
        return self._player.decide_for(rows, starts, rng if self._is_sampled else None)


class SearchingPlayer(SeatPlayer):
    """An AlphaZero that is deployed with the env itself to look ahead from."""

    def __init__(self, envs: GameBatch, agent: str, policy: SingleAgentPolicy) -> None:
        super().__init__(envs, agent)
        self._policy = policy

    def _values(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        live = [self.envs.raw(self.place, env).env for env in rows.nonzero()[0].tolist()]
        return self._policy._searched(self.seat.inputs.at(rows), live)


class RulePlayer(SeatPlayer):
    def __init__(self, envs: GameBatch, agent: str, rule: Rule) -> None:
        super().__init__(envs, agent)
        offered = "action_mask", "info", "env", "agent"
        self._rule = RuleCaller(rule.given, f"the rule for {agent}", offered)
        self._functions: list[Callable[..., Any] | None] = [None] * envs.size

    def get_state(self) -> Any:
        """An instance that cannot be pickled is made anew after a resume."""
        with contextlib.suppress(Exception):
            return cloudpickle.dumps(self._functions) if self._rule.is_class else None
        return None

    def set_state(self, state: Any) -> None:
        with contextlib.suppress(Exception):  # its class may have been edited since
            self._functions = cloudpickle.loads(require_nested(state))

    def _values(self, rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        return [self._ask(env) for env in rows.nonzero()[0].tolist()]

    def _ask(self, env: int) -> np.ndarray:
        function = self._functions[env]
        if function is None or self.envs.is_first[self.place, env]:
            function = self._functions[env] = self._rule.for_an_episode()
        observation, info, made = self.envs.raw(self.place, env)
        action = self._rule.ask(
            function,
            observation=observation,
            action_mask=self.seat.inputs.masks[env].copy(),
            info=info,
            env=getattr(made, "unwrapped", made),
            agent=self.envs.ids[self.agent],
        )
        try:
            values = self.seat.decoder.values_of(action)
            require_an_item(self.seat.encoder, self.seat.decoder, self.seat.inputs.at(env), values)
        except ValueError as error:
            raise InputError(f"{self._rule.name} must return an action: {error}.") from None
        return values


def contestant_named(name: str, key: str) -> Contestant:
    """`name` is the value of the setting `key`."""
    if name == RANDOM:
        return None
    if is_rule(name):
        return Rule(name)
    try:
        return read_policy(policy_folder_in(local_path(name)))
    except InputError as error:
        raise InputError(
            f"{key}: {error} A player is `random`, a rule as file.py:name, or the folder of a run "
            "or a policy."
        ) from None


def player_for(envs: GameBatch, agent: str, contestant: Contestant) -> SeatPlayer:
    if contestant is None:
        return RandomPlayer(envs, agent)
    if isinstance(contestant, Rule):
        return RulePlayer(envs, agent, contestant)
    policy = policy_for(agent, envs.spaces[agent], contestant)
    network = policy._network
    has_env = isinstance(network, AlphaZeroNetwork) and network.needs_env is not False
    return (SearchingPlayer if has_env else PolicyPlayer)(envs, agent, policy)


def policy_for(agent: str, spaces: Spaces, given: Policy) -> SingleAgentPolicy:
    """Of a team: that agent's policy, or else that of its namesakes, or the only one that fits.

    An agent that the team was not trained with takes the role of one that it was.
    """

    def fits(policy: SingleAgentPolicy) -> bool:
        return suit_one_policy((policy.observation_space, policy.action_space), spaces)

    candidates = [given] if isinstance(given, SingleAgentPolicy) else []
    if isinstance(given, Team):
        own = [name for other, name in given.agents.items() if other == agent]
        namesakes = [
            name for other, name in given.agents.items() if stem_of(other) == stem_of(agent)
        ]
        names = own or dict.fromkeys(namesakes) or given.policies
        candidates = [given.policies[name] for name in names]
        if len(fitting := [name for name in names if fits(given.policies[name])]) == 1:
            models = [other for other, name in given.agents.items() if name == fitting[0]]
            return given.for_agent(agent if own else _model_for(agent, models))
    elif candidates and fits(candidates[0]):
        return candidates[0]
    if len(candidates) == 1:
        raise InputError(
            f"{agent} has the spaces {spaces[0]!s:.200} and {spaces[1]!s:.200}, and the policy "
            f"that is to play it was trained on {candidates[0].observation_space!s:.200} and "
            f"{candidates[0].action_space!s:.200}. The two must agree."
        )
    raise InputError(
        f"The run that is to play {agent} has no one policy for it. Save the one that you mean "
        "with load_policy(RUN).for_agent(NAME).save(FOLDER), and name that folder."
    )


def _model_for(agent: str, agents: list[str]) -> str:
    """Further agents go round the roles of their namesakes, in the order of their numbers."""
    models = [each for each in agents if stem_of(each) == stem_of(agent)] or agents
    number, first = (int(re.findall(r"\d+$|$", each)[0] or 0) for each in (agent, models[0]))
    return models[(number - first) % len(models)]
