"""Where the real moves are played. To the search, one agent is a player who always moves again."""

import abc
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.errors import RunError
from rollyard.environment.batch.base import EnvBatch, close_env
from rollyard.environment.compiled import CompiledGame
from rollyard.environment.multi_agent.games import Game
from rollyard.environment.multi_agent.python import PythonGames
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.report import EnvReport
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.tree_search.rules import (
    CompiledRules,
    Rules,
    board_of,
    compiled_version,
    inputs_of,
    move_compiled,
    rules_at,
)


class MoveOutcome(NamedTuple):
    """Of one move in each env, as in `Steps`. An episode that stops is reset in the same step."""

    rewards: np.ndarray
    signs: np.ndarray
    is_cut: np.ndarray
    is_transition: np.ndarray


class Arena(abc.ABC):
    encoder: ObservationEncoder
    decoder: ActionDecoder
    agents: Sequence[str] = ()
    board: list[int] | None = None  # as in `AlphaZeroNetwork`

    @property
    @abc.abstractmethod
    def inputs(self) -> Inputs:
        """What the player who moves next sees, in each env."""

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> MoveOutcome: ...

    def rules(self) -> Rules:
        """For a search from the present positions."""
        raise NotImplementedError

    @abc.abstractmethod
    def take_report(self) -> EnvReport: ...

    @abc.abstractmethod
    def get_state(self) -> dict[str, Any] | None: ...

    @abc.abstractmethod
    def set_state(self, state: dict[str, Any]) -> bool:
        """Continue the episodes of `get_state`. False if that is not possible."""

    @abc.abstractmethod
    def close(self) -> None: ...


def arena_for(experiment: Experiment) -> Arena:
    size = experiment.num_envs
    if experiment.agents is None:
        return OneAgentArena(EnvSource.of(experiment).training_batch(size))
    source = GameSource.of(experiment)
    game = source.game()
    compiled = compiled_version(game.env)
    arena: Arena
    if compiled is None or game.time_limit or experiment.info_metrics:
        source.prepare_for_training(games := source.plain_batch(game, size, [list(game.spaces)]))
        arena = PythonDuels(games)
    else:
        close_env(game)
        arena = CompiledDuels(game, compiled)
    arena.board = board_of(compiled)
    return arena


class OneAgentArena(Arena):
    def __init__(self, envs: EnvBatch) -> None:
        self._envs, self.encoder, self.decoder = envs, envs.encoder, envs.decoder

    @property
    def inputs(self) -> Inputs:
        return self._envs.inputs

    def reset(self, seeds: Sequence[int]) -> None:
        self._envs.reset(seeds)

    def step(self, actions: np.ndarray) -> MoveOutcome:
        envs = self._envs
        envs.step(self.decoder.to_values(actions[:, None]))
        return MoveOutcome(
            envs.rewards * envs.is_transition,
            1.0 - envs.terminated,
            envs.truncated,
            envs.is_transition,
        )

    def take_report(self) -> EnvReport:
        return self._envs.take_report()

    def get_state(self) -> dict[str, Any] | None:
        return self._envs.get_state()

    def set_state(self, state: dict[str, Any]) -> bool:
        return self._envs.set_state(state)

    def close(self) -> None:
        self._envs.close()


class PythonDuels(Arena):
    """Both players are in one group of `games`."""

    def __init__(self, games: PythonGames) -> None:
        self._games, self._group, self.agents = games, games.groups[0], games.agents
        self.encoder, self.decoder = self._group.encoder, self._group.decoder
        self._envs = np.arange(games.size)

    @property
    def inputs(self) -> Inputs:
        return self._group.inputs.at(self._movers() * self._games.size + self._envs)

    def reset(self, seeds: Sequence[int]) -> None:
        self._games.reset(seeds)

    def step(self, actions: np.ndarray) -> MoveOutcome:
        games, envs, movers = self._games, self._envs, self._movers()
        self._group.values[movers * games.size + envs] = self.decoder.to_values(actions[:, None])
        games.step()
        leads = games.rewards[movers, envs] - games.rewards[1 - movers, envs]
        is_cut = games.ended & games.truncated.any(axis=0)
        signs = np.where(self._movers() == movers, 1, -1) * (~games.ended | is_cut)
        return MoveOutcome(leads / 2, signs, is_cut, games.everyone)

    def rules(self) -> Rules:
        return rules_at([game.env for game in self._games.games], self.encoder, self.decoder)

    def take_report(self) -> EnvReport:
        report = self._games.take_report()
        report.masked = bool(self._games.mask_sources)
        return report

    def get_state(self) -> dict[str, Any]:
        return self._games.get_state()

    def set_state(self, state: dict[str, Any]) -> bool:
        return self._games.set_state(state)

    def close(self) -> None:
        self._games.close()

    def _movers(self) -> np.ndarray:
        if (self._games.acting.sum(axis=0) != 1).any():
            raise RunError("The env must have exactly one player move at each step. Use ppo.")
        movers: np.ndarray = self._games.acting.argmax(axis=0)
        return movers


class CompiledDuels(Arena):
    """`game` gives the players' names and spaces, and `compiled` is played."""

    def __init__(self, game: Game, compiled: CompiledGame) -> None:
        observations, actions = next(iter(game.spaces.values()))
        self.encoder, self.decoder = ObservationEncoder(observations), ActionDecoder(actions)
        self.agents, self._game = list(game.spaces), compiled

    @property
    def inputs(self) -> Inputs:
        return self._inputs

    def reset(self, seeds: Sequence[int]) -> None:
        self._rng = np.random.default_rng(list(seeds))
        self._states, self._inputs = self._new_games(len(seeds))

    def step(self, actions: np.ndarray) -> MoveOutcome:
        self._inputs, rewards, signs = move_compiled(
            self._game, self.encoder, self._states, actions
        )
        if len(ended := np.flatnonzero(signs == 0)):
            self._states[ended], first = self._new_games(len(ended))
            self._inputs.put(ended, first)
        is_transition = np.ones(len(actions), bool)
        return MoveOutcome(rewards, signs, ~is_transition, is_transition)

    def rules(self) -> Rules:
        return CompiledRules(self._game, self.encoder, self._states)

    def take_report(self) -> EnvReport:
        return EnvReport(masked=True)

    def get_state(self) -> dict[str, Any]:
        return copy.deepcopy({"games": self._states, "inputs": [*self._inputs], "rng": self._rng})

    def set_state(self, state: dict[str, Any]) -> bool:
        if "games" not in state or state["games"].shape[1] != len(self._game.state):
            return False
        self._states, self._inputs = state["games"], Inputs(*state["inputs"])
        self._rng = state["rng"]
        return True

    def close(self) -> None:
        """A compiled game holds only arrays, so there is nothing to release."""

    def _new_games(self, count: int) -> tuple[np.ndarray, Inputs]:
        game = self._game
        states, boards, masks = (
            np.zeros((count, len(like)), like.dtype)
            for like in (game.state, game._observation, game._mask)
        )
        for state, board, mask in zip(states, boards, masks, strict=True):
            game._reset(state, game.parameters, self._rng, board, mask)
        return states, inputs_of(self.encoder, boards, masks)
