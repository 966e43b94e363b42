"""One interface over PettingZoo's two APIs and RLlib's MultiAgentEnv. It imports none of them."""

import abc
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from rollyard.config.agents import AgentSettings
from rollyard.core.errors import InputError
from rollyard.environment.multi_agent.seating import Seating
from rollyard.environment.spaces.fields import ObservationError
from rollyard.environment.spaces.structure import Spaces

MAX_AGENTS = 1000

# The env's own key for an agent. Everywhere else an agent goes by its name, which is `str` of that.
AgentId = Hashable


class GameStep(NamedTuple):
    """What a reset or a step gave."""

    acting: list[AgentId]  # those who act next
    observations: Mapping[AgentId, Any]  # theirs, and any others that the env gave
    infos: Mapping[AgentId, Any]
    rewards: Mapping[AgentId, Any]
    ended: dict[AgentId, bool]  # those whose episodes ended, and whether by truncation
    is_over: bool


class Game(abc.ABC):
    """`breaches` has the departures from the env's API that training can live with, by subject."""

    api: str
    seating: Seating | None = None
    pays_late = False  # whether an agent has been given a reward after its end

    def __init__(self, env: Any, time_limit: int | None, settings: AgentSettings) -> None:
        self.env, self.time_limit, self.settings = env, time_limit, settings
        self.breaches: dict[str, str] = {}
        ids = self._possible_agents()
        self.ids = {str(agent): agent for agent in ids}
        if not ids or len(self.ids) < len(ids):
            raise InputError(
                f"env: its possible_agents are {ids!r:.200}. Set `self.possible_agents` in its "
                "constructor to a list that names each agent once, those that join later too."
            )
        if len(ids) > MAX_AGENTS:
            raise InputError(f"env: it has {len(ids):,} agents, past the limit of {MAX_AGENTS:,}.")
        self.spaces = {name: self._checked_spaces(agent) for name, agent in self.ids.items()}
        self._present: dict[AgentId, None] = {}  # a set that keeps its order
        self._gone: set[AgentId] = set()  # those who have ended in this episode
        self._elapsed = 0

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, seed: int) -> GameStep:
        turn = self._reset(seed)
        if turn.is_over:
            raise ObservationError("`reset` left no agent to act. It must fill `self.agents`")
        self._present, self._gone, self._elapsed = dict.fromkeys(turn.acting), set(), 0
        return turn

    def step(self, actions: dict[AgentId, Any]) -> GameStep:
        turn, present = self._step(actions), self._present
        self._elapsed += 1
        if self._gone and not self.pays_late:
            self.pays_late = any(turn.rewards.get(each) for each in self._gone - present.keys())
        for agent in turn.ended:
            present.pop(agent, None)
            self._gone.add(agent)
        if turn.is_over:
            return turn._replace(ended=dict.fromkeys(present, False) | turn.ended)
        if self._elapsed == self.time_limit:
            ended = dict.fromkeys(present, True) | turn.ended
            observations = self._observations_at_time_limit(turn)
            return turn._replace(acting=[], observations=observations, ended=ended, is_over=True)
        present.update(dict.fromkeys(turn.acting))
        return turn

    def state(self) -> np.ndarray | None:
        """The env's own `state()` as flat numbers, if it has one."""
        own = getattr(self.unwrapped, "state", None)
        is_own = callable(own) and getattr(own, "__module__", None) != "pettingzoo.utils.env"
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        except (AttributeError, TypeError):
            if is_own:
                raise
            return None  # `state` is missing or holds data, and no wrapper has one of its own
        if isinstance(state, Mapping):
            state = spaces.flatten(self.env.state_space, state)
        return None if state is None else np.asarray(state, np.float32).ravel()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _possible_agents(self) -> list[AgentId]:
        return list(getattr(self.env, "possible_agents", ()))

    def _spaces(self, agent: AgentId) -> Spaces:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def _checked_spaces(self, agent: AgentId) -> Spaces:
        try:
            both = self._spaces(agent)
        except (AttributeError, LookupError, TypeError) as error:
            both = error, error  # type: ignore[assignment]
        for kind, space in zip(("observation", "action"), both, strict=True):
            if not isinstance(space, Space):
                raise InputError(
                    f"env: the {kind} space of {agent} is {space!r:.200}. Give each agent both, by "
                    "the methods observation_space(agent) and action_space(agent), or for RLlib "
                    "by the dicts observation_spaces and action_spaces."
                )
        return both

    def _observations_at_time_limit(self, turn: GameStep) -> Mapping[AgentId, Any]:
        return turn.observations

    @abc.abstractmethod
    def _reset(self, seed: int) -> GameStep: ...

    @abc.abstractmethod
    def _step(self, actions: dict[AgentId, Any]) -> GameStep: ...


class ParallelGame(Game):
    """Everyone in the env's `agents` acts at each step.

    One that has ended and stays there starts a new life if the env `respawns`, and otherwise gets
    no more actions. Where that is None, the first agent to come back decides.
    """

    api = "PettingZoo Parallel"
    keeps_ended_agents = False

    def __init__(self, env: Any, time_limit: int | None, settings: AgentSettings) -> None:
        super().__init__(env, time_limit, settings)
        self.respawns = settings.respawn
        self._kept: list[AgentId] = []  # those who ended at the latest step, and stayed

    def _reset(self, seed: int) -> GameStep:
        observations, infos = _dicts(self.env.reset(seed=seed), "reset", _OF_RESET)
        acting, self._kept = list(getattr(self.env, "agents", ())), []
        return GameStep(acting, observations, infos, {}, {}, not acting)

    def _step(self, actions: dict[AgentId, Any]) -> GameStep:
        observations, rewards, terminations, truncations, infos = _dicts(
            self.env.step(actions), "step", _OF_STEP
        )
        listed = self.env.agents
        acting = [each for each in listed if not (terminations.get(each) or truncations.get(each))]
        if self._kept:
            is_back = any(each in acting and each in terminations for each in self._kept)
            if is_back and self.respawns is None:
                self.respawns = True
                del self.breaches["ended agents"]
            self._kept = []
        ended = {}
        if acting != list(self._present):
            for agent in [each for each in self._present if each not in acting]:
                ended[agent] = bool(truncations.get(agent) and not terminations.get(agent))
                if agent in listed:
                    self._kept.append(agent)
                elif not (terminations.get(agent) or truncations.get(agent)):
                    self.breaches["vanished agents"] = (
                        f"{agent} left `agents` with no termination or truncation. That counts as "
                        "a termination, which is wrong for a time limit"
                    )
        if self._kept and not self.respawns:
            self.keeps_ended_agents = True
            self.breaches["ended agents"] = (
                f"{self._kept[0]} has ended and is still in `agents`. It gets no more actions"
            )
        elif self._kept and not all(map(truncations.get, listed)):
            living = {*acting, *filter(observations.__contains__, self._kept)}
            acting = [each for each in listed if each in living]
        return GameStep(acting, observations, infos, rewards, ended, not acting)


class TurnBasedGame(Game):
    """One agent acts at each step. The steps that only retire an agent are taken here too.

    A reward is passed on at the step that gives it, from `rewards`. If `last()` later gives that
    agent another sum, `last()` counts.
    """

    api = "PettingZoo AEC"

    def _reset(self, seed: int) -> GameStep:
        self.env.reset(seed=seed)
        self._since_last_turn: dict[AgentId, float] = {}
        return self._next_turn({})

    def _step(self, actions: dict[AgentId, Any]) -> GameStep:
        (action,) = actions.values()
        self.env.step(action)
        rewards = {agent: reward for agent, reward in self.env.rewards.items() if reward}
        for agent, reward in rewards.items():
            self._since_last_turn[agent] = self._since_last_turn.get(agent, 0.0) + reward
        return self._next_turn(rewards)

    def _next_turn(self, rewards: dict[AgentId, Any]) -> GameStep:
        env, observations, infos = self.env, dict[AgentId, Any](), dict[AgentId, Any]()
        ended: dict[AgentId, bool] = {}
        while env.agents:
            agent = env.agent_selection
            if agent in ended:
                return self._without_retiring(
                    GameStep([], observations, infos, rewards, ended, True)
                )
            observations[agent], total, terminated, truncated, infos[agent] = env.last()
            given = self._since_last_turn.pop(agent, 0.0)
            if total != given and not math.isclose(total, given, rel_tol=1e-4, abs_tol=1e-6):
                rewards[agent] = rewards.get(agent, 0.0) + total - given
                self.breaches["cumulative rewards"] = (
                    f"`last()` gave {agent} a reward of {total:g}, where its `rewards` since its "
                    f"last turn add up to {given:g}. The first is used. In `step`, zero the acting "
                    "agent's `_cumulative_rewards`, set all `rewards`, and then call "
                    "`_accumulate_rewards()`"
                )
            if not (terminated or truncated):
                return GameStep([agent], observations, infos, rewards, ended, False)
            ended[agent] = not terminated
            env.step(None)
        return GameStep([], observations, infos, rewards, ended, True)

    def _without_retiring(self, turn: GameStep) -> GameStep:
        """An agent that has ended is selected again. If all have ended, the episode is over."""
        env = self.env
        text = "`step(None)` does not remove an agent that has ended. Call `_was_dead_step` there"
        if not all(env.terminations[each] or env.truncations[each] for each in env.agents):
            raise ObservationError(text)
        self.breaches["dead steps"] = text
        ended = {agent: not env.terminations[agent] for agent in env.agents} | turn.ended
        return turn._replace(ended=ended, observations=self._observations_at_time_limit(turn))

    def _observations_at_time_limit(self, turn: GameStep) -> Mapping[AgentId, Any]:
        return {agent: self.env.observe(agent) for agent in self.env.agents} | {**turn.observations}


class RLlibGame(Game):
    """Those who are given an observation act next. With `seating`, they go by their seats."""

    api = "RLlib MultiAgentEnv"

    @staticmethod
    def listed_agents(env: Any) -> list[AgentId]:
        names = "possible_agents", "observation_spaces", "_agent_ids", "agents"
        return in_order(next(filter(None, (getattr(env, name, None) for name in names)), ()))

    def _possible_agents(self) -> list[AgentId]:
        if self.settings.seats is None:
            return self.listed_agents(self.env)
        self.seating = Seating(self.settings.seats, self.settings.sides or [])
        return list(self.seating.names)

    def _spaces(self, agent: AgentId) -> Spaces:
        env = self.env
        if self.seating is not None:  # the env's own key may be a number
            by_agent = env.observation_spaces or getattr(env.observation_space, "spaces", ())
            agent = next((key for key in by_agent if str(key) == agent), agent)
        return env.get_observation_space(agent), env.get_action_space(agent)

    def _reset(self, seed: int) -> GameStep:
        observations, infos = _dicts(self.env.reset(seed=seed), "reset", _OF_RESET)
        if (seating := self.seating) is not None:
            seating.clear()
            seating.admit(observations)
            observations, infos = seating.by_seat(observations), seating.by_seat(infos)
        return GameStep(list(observations), observations, infos, {}, {}, False)

    def _step(self, actions: dict[AgentId, Any]) -> GameStep:
        if (seating := self.seating) is not None:
            actions = {seating.holders[str(seat)]: action for seat, action in actions.items()}
        observations, rewards, terminations, truncations, infos = _dicts(
            self.env.step(actions), "step", _OF_STEP
        )
        if "__all__" not in terminations:
            raise ObservationError(
                "the terminations lack the key '__all__', which says whether the episode is over"
            )
        is_terminated = terminations["__all__"]
        is_over = bool(is_terminated or truncations.get("__all__"))
        if seating is not None:
            if not is_over:
                seating.admit(
                    a for a in observations if not (terminations.get(a) or truncations.get(a))
                )
            rewards = seating.rewards_by_seat(rewards)
            observations, terminations, truncations, infos = map(
                seating.by_seat, (observations, terminations, truncations, infos)
            )
        ended = {}
        for agent in self._present:
            if terminations.get(agent):
                ended[agent] = False
            elif truncations.get(agent) or is_over:
                ended[agent] = bool(truncations.get(agent) or not is_terminated)
        if seating is not None:
            for seat in ended:
                seating.release(str(seat))
        acting = [
            agent
            for agent in observations
            if not (is_over or terminations.get(agent) or truncations.get(agent))
        ]
        return GameStep(acting, observations, infos, rewards, ended, is_over)


def in_order(agents: Iterable[Any]) -> list[Any]:
    """Sorted, since RLlib often takes them from a set, whose order differs by process."""
    return sorted(agents, key=lambda agent: re.sub(r"\d+", lambda n: n[0].zfill(20), str(agent)))


_OF_RESET = "observations", "infos"
_OF_STEP = "observations", "rewards", "terminations", "truncations", "infos"


def _dicts(result: Any, method: str, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not (isinstance(result, tuple | list) and len(result) == len(names)):
        raise ObservationError(
            f"`{method}` must return ({', '.join(names)}), and gave {result!r:.200}"
        )
    for name, part in zip(names, result, strict=True):
        if type(part) is not dict and not isinstance(part, Mapping):
            raise ObservationError(
                f"the {name} from `{method}` must be a dict by agent, and are {part!r:.200}"
            )
    return tuple(result)


def game_class(env: Any) -> type[Game] | None:
    """None for anything that is no multi-agent env."""
    bases = {(each.__module__.partition(".")[0], each.__name__) for each in type(env).__mro__}
    if ("ray", "MultiAgentEnv") in bases:
        return RLlibGame
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return None
    if ("pettingzoo", "AECEnv") in bases:
        return TurnBasedGame
    if ("pettingzoo", "ParallelEnv") in bases:
        return ParallelGame
    if hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None)):
        return TurnBasedGame if hasattr(env, "last") else ParallelGame
    return None
