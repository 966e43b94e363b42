"""Trying moves in the real game, as AlphaZero does: in machine code, or on copies of the env."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.utils import EzPickle

from rollyard.core.errors import InputError
from rollyard.environment.batch.base import as_run_error
from rollyard.environment.batch.compiled import hold
from rollyard.environment.classic.in_a_row import InARow
from rollyard.environment.compiled import MOVE, RESET_GAME, CompiledGame
from rollyard.environment.multi_agent.games import TurnBasedGame, game_class
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.masks import observes_mask, require_an_option, write_mask
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.kernels import kernel_that_allocates, specialize

_TWINS = {
    "pettingzoo.classic.tictactoe.tictactoe": (3, 3, 3, 0),
    "pettingzoo.classic.connect_four.connect_four": (6, 7, 4, 1),
}
# PettingZoo puts these around its games, and they change nothing for a legal move.
_USUAL_WRAPPERS = "OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "TerminateIllegalWrapper"


class Moved(NamedTuple):
    """After one move in each game."""

    inputs: Inputs  # what the next mover sees
    rewards: np.ndarray  # half of what the mover got more than the rival
    signs: np.ndarray  # 1 if the same player moves again, -1 if the rival does, 0 at the end


class Rules(Protocol):
    def move(self, node: int, parents: np.ndarray, actions: np.ndarray) -> Moved:
        """As `Expand`. Node 0 is where the games stand."""


def rules_at(envs: Sequence[Any], encoder: ObservationEncoder, decoder: ActionDecoder) -> Rules:
    """From the positions of these live envs, which stay as they are."""
    if game_class(envs[0]) is not TurnBasedGame:
        raise InputError(
            f"env: a search needs the live PettingZoo AEC env, and not {envs[0]!r:.80}."
        )
    if (game := compiled_version(envs[0])) is None:
        return CopiedRules(envs, encoder, decoder)
    if game is envs[0]:
        return CompiledRules(game, encoder, np.stack([env.state for env in envs]))
    boards = [env.observe(env.agent_selection)["observation"].ravel() for env in envs]
    return CompiledRules(game, encoder, np.stack(boards).astype(float))


def compiled_version(env: Any) -> CompiledGame | None:
    """The env itself if it is compiled, or our twin of one of PettingZoo's."""
    if isinstance(env, CompiledGame):
        # A subclass with Python methods of its own must have them called.
        names = "reset", "step", "observe", "last"
        is_plain = all(getattr(type(env), name) is getattr(CompiledGame, name) for name in names)
        return env if is_plain else None
    while type(env).__name__ in _USUAL_WRAPPERS:
        env = env.env
    return _in_a_row(*_TWINS[type(env).__module__]) if type(env).__module__ in _TWINS else None


def board_of(game: CompiledGame | None) -> list[int] | None:
    """The settings of a game whose rules ship with Rollyard, and whose observation is its state."""
    return [int(each) for each in game.parameters] if type(game) is InARow else None


def rules_on(board: Sequence[int], inputs: Inputs) -> Rules:
    """From the positions that `inputs` show, in the game of that `board_of`."""
    game = _in_a_row(*board)
    encoder = ObservationEncoder(game.observation_space(game.possible_agents[0]))
    (cells,) = (field.columns for field in encoder.fields if MASK_KEY not in field.path)
    return CompiledRules(game, encoder, inputs.features[:, cells].astype(float))


@functools.cache
def _in_a_row(rows: int, columns: int, length: int, fall: int) -> CompiledGame:
    return InARow(rows, columns, length, bool(fall))


class CompiledRules:
    def __init__(self, game: CompiledGame, encoder: ObservationEncoder, states: np.ndarray) -> None:
        self._game, self._encoder, self._states = game, encoder, states[None]

    def move(self, node: int, parents: np.ndarray, actions: np.ndarray) -> Moved:
        if node == len(self._states):
            self._states = np.concatenate([self._states, np.empty_like(self._states)])
        self._states[node] = self._states[parents, np.arange(len(parents))]
        return move_compiled(self._game, self._encoder, self._states[node], actions)


def move_compiled(
    game: CompiledGame, encoder: ObservationEncoder, states: np.ndarray, actions: np.ndarray
) -> Moved:
    """Advance the [games, state] `states` in place, apart from those whose action is -1."""
    boards = np.zeros((len(states), len(game._observation)), np.float32)
    masks = np.ones((len(states), len(game._mask)), bool)
    rewards, signs = np.zeros((2, len(states)), np.float32)
    held, move_all = _mover(game._reset, game._move)
    try:
        move_all(held, states, actions, game.parameters, boards, masks, rewards, signs)
    except Exception as error:
        raise as_run_error(error, 0) from error
    return Moved(inputs_of(encoder, boards, masks), rewards, signs)


def inputs_of(encoder: ObservationEncoder, boards: np.ndarray, masks: np.ndarray) -> Inputs:
    """A compiled game's observations, which have the mask among their features."""
    parts = [masks if MASK_KEY in field.path else boards for field in encoder.fields]
    features = np.concatenate(parts, axis=1, dtype=np.float32)
    return Inputs(features, np.empty((len(masks), 0), np.uint8), masks, *[features[:, :0]] * 2)


@functools.cache
def _mover(reset: Any, move: Any) -> tuple[Any, Any]:
    held = specialize(hold, RESET_GAME, MOVE)(reset, move)
    doubles, floats = np.zeros((1, 1)), np.zeros((1, 1), np.float32)
    arrays = doubles, np.zeros(1, int), doubles[0], floats, doubles > 0, floats[0], floats[0]
    return held, specialize(_move_all, held, *arrays)


@kernel_that_allocates
def _move_all(
    held: Any,
    states: np.ndarray,
    actions: np.ndarray,
    parameters: np.ndarray,
    boards: np.ndarray,
    masks: np.ndarray,
    rewards: np.ndarray,
    signs: np.ndarray,
) -> None:
    move = held[1][0]
    for i in range(len(actions)):
        if actions[i] >= 0:
            rewards[i], is_over = move(states[i], actions[i], parameters, boards[i], masks[i])
            signs[i] = 0 if is_over else -1
            if not (is_over or masks[i].any()):
                raise ValueError("the game goes on, and `move` left no legal move in the mask")


class CopiedRules:
    def __init__(
        self, envs: Sequence[Any], encoder: ObservationEncoder, decoder: ActionDecoder
    ) -> None:
        self._encoder, self._decoder, self._nodes = encoder, decoder, [dict(enumerate(envs))]

    def move(self, node: int, parents: np.ndarray, actions: np.ndarray) -> Moved:
        inputs = self._encoder.blank(len(actions), self._decoder.num_options)
        rewards, signs = np.zeros((2, len(actions)), np.float32)
        moves = self._decoder.to_actions(self._decoder.to_values(actions[:, None]))
        self._nodes.append(made := {})
        try:
            for game in np.flatnonzero(actions >= 0).tolist():
                made[game] = env = copy_of(self._nodes[parents[game]][game])
                rewards[game], signs[game] = move_in(env, moves[game])
                if signs[game]:
                    read(env, self._encoder, self._decoder, inputs.at(game))
        except Exception as error:
            raise as_run_error(error, node) from error
        return Moved(inputs, rewards, signs)


def move_in(env: Any, action: Any) -> tuple[float, int]:
    """The reward and the sign of a `Moved`."""
    mover = env.agent_selection
    env.step(action)
    lead = sum(reward if agent == mover else -reward for agent, reward in env.rewards.items())
    playing = [each for each in env.agents if not (env.terminations[each] or env.truncations[each])]
    if not playing:
        return float(lead) / 2, 0
    if env.agent_selection not in playing:  # one player leaves, and the other plays on
        env.step(None)
    return float(lead) / 2, 1 if env.agent_selection == mover else -1


def read(env: Any, encoder: ObservationEncoder, decoder: ActionDecoder, row: Inputs) -> None:
    """Write what the mover sees into `row`."""
    observation, *_, info = env.last()
    encoder.write(observation, row)
    holder = observation if observes_mask(encoder.space) else info or {}
    if (mask := holder.get(MASK_KEY)) is not None:
        write_mask(decoder, mask, row.masks, MASK_KEY)
        require_an_option(decoder, row.masks[None], MASK_KEY)


def copy_of(env: Any) -> Any:
    """A deep copy that shares the spaces, which take most of the time and never change."""
    core = getattr(env, "unwrapped", env)
    values = getattr(core, "__dict__", {}).values()
    parts = (part for each in values for part in (each.values() if type(each) is dict else [each]))
    memo: dict[int, Any] = {id(part): part for part in parts if isinstance(part, Space)}
    # PettingZoo advises a cache on these methods. It would keep alive each copy that asks.
    methods = {name: getattr(core, name) for name in ("observation_space", "action_space")}
    cached = {name: method for name, method in methods.items() if hasattr(method, "cache_info")}
    memo |= {id(method): method for method in cached.values()}
    if isinstance(core, EzPickle):  # its own copy would be a new game
        memo[id(core)] = twin = object.__new__(type(core))
        # A window that it has drawn on cannot be copied, and the search draws nothing.
        unseen = dict.fromkeys(vars(core).keys() & {"screen", "clock", "render_mode"})
        vars(twin).update(copy.deepcopy(vars(core) | unseen, memo))
    copied = copy.deepcopy(env, memo)
    for name, method in cached.items():
        setattr(getattr(copied, "unwrapped", copied), name, method)
    return copied
