"""The public interface for environments that run as machine code."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numba
import numpy as np
from gymnasium import Space, spaces
from numba import types

from rollyard.core.errors import InputError
from rollyard.environment.loading.compiled_code import jitted
from rollyard.environment.spaces.structure import Leaf, all_fields

_DOUBLES, _FLOATS = types.float64[::1], types.float32[::1]
_RNG = numba.typeof(np.random.default_rng(0))
RESET = types.FunctionType(types.none(_DOUBLES, _DOUBLES, _RNG, _FLOATS))
STEP = types.FunctionType(
    types.Tuple((types.float64, types.boolean))(_DOUBLES, _DOUBLES, _DOUBLES, _RNG, _FLOATS)
)
_DOUBLE_ROWS, _FLOAT_ROWS = types.float64[:, ::1], types.float32[:, ::1]
RESET_AGENTS = types.FunctionType(types.none(_DOUBLES, _DOUBLES, _RNG, _FLOAT_ROWS))
STEP_AGENTS = types.FunctionType(
    types.boolean(_DOUBLES, _DOUBLE_ROWS, _DOUBLES, _RNG, _FLOAT_ROWS, _DOUBLES)
)
_FLAGS = types.boolean[::1]
RESET_GAME = types.FunctionType(types.none(_DOUBLES, _DOUBLES, _RNG, _FLOATS, _FLAGS))
MOVE = types.FunctionType(
    types.Tuple((types.float64, types.boolean))(_DOUBLES, types.int64, _DOUBLES, _FLOATS, _FLAGS)
)


class CompiledEnv(gymnasium.Env[Any, Any]):
    """An ordinary Gymnasium env whose dynamics are two functions that numba can compile.

        reset(state, parameters, rng, observation) -> None
        step(state, action, parameters, rng, observation) -> (reward, terminated)

    Both change `state` (float64, `state_size` long) and fill `observation` (float32, flat) in
    place. `action` is flat float64 in the action space's own units, `parameters` is the float64
    array given here, and `rng` is a numpy Generator. In training, Rollyard calls the same two
    functions for a whole batch of envs without returning to Python.

    The observation space is a Box, or a Dict of them, whose fields lie in `observation` in the
    order of its keys. `info` gives each key of a step's info its place in `state`.
    """

    def __init__(
        self,
        *,
        observation_space: spaces.Box | spaces.Dict,
        action_space: Space[Any],
        state_size: int,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        parameters: Sequence[float] | np.ndarray = (),
        max_episode_steps: int | None = None,
        info: Mapping[str, int] | None = None,
    ) -> None:
        for _, field in all_fields(observation_space):
            _require_flat(field, action_space)
        self._info_places = dict(info or {})
        for key, place in self._info_places.items():
            if place not in range(state_size):
                raise InputError(
                    f"A CompiledEnv's info gives {key} the place {place!r}, which is not in its "
                    f"state of {state_size} numbers."
                )
        self.observation_space = observation_space
        self.action_space = action_space
        self.parameters = np.array(parameters, np.float64).ravel()
        self._own_time_limit = max_episode_steps
        self.state = np.zeros(state_size)
        self._reset, self._step = _compiled(reset, step, RESET, STEP)
        self._observation = np.zeros(spaces.flatdim(observation_space), np.float32)
        self._elapsed = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._elapsed = 0
        self.state[:] = self._observation[:] = 0
        self._reset(self.state, self.parameters, self.np_random, self._observation)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        values = np.array(action, np.float64).ravel()
        reward, terminated = self._step(
            self.state, values, self.parameters, self.np_random, self._observation
        )
        self._elapsed += 1
        truncated = self._own_time_limit is not None and self._elapsed >= self._own_time_limit
        info = {key: float(self.state[place]) for key, place in self._info_places.items()}
        return self._observe(), reward, terminated, truncated, info

    def _observe(self) -> Any:
        space = self.observation_space
        if not isinstance(space, spaces.Box):
            return spaces.unflatten(space, self._observation.copy())
        return self._observation.astype(space.dtype).reshape(space.shape or ())


class _CompiledAgents:
    """What PettingZoo's two APIs have in common, for agents that all have the same spaces."""

    metadata: dict[str, Any] = {}  # noqa: RUF012
    _observation_space: Any
    _action_space: Space[Any]

    @property
    def unwrapped(self) -> Self:
        return self

    def observation_space(self, agent: str) -> Any:
        return self._observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self._action_space

    def close(self) -> None:
        """There is nothing to release."""


class CompiledParallelEnv(_CompiledAgents):
    """A `CompiledEnv` for agents that have the same spaces and all act at every step.

        reset(state, parameters, rng, observations) -> None
        step(state, actions, parameters, rng, observations, rewards) -> terminated

    `observations` and `actions` have a row for each agent, and `rewards` an entry, which is zero
    until `step` sets it. From Python it follows PettingZoo's Parallel API.
    """

    def __init__(
        self,
        *,
        agents: Sequence[str],
        observation_space: spaces.Box,
        action_space: Space[Any],
        state_size: int,
        reset: Callable[..., None],
        step: Callable[..., bool],
        parameters: Sequence[float] | np.ndarray = (),
        max_episode_steps: int | None = None,
    ) -> None:
        _require_flat(observation_space, action_space)
        self.possible_agents, self.agents = list(agents), list[str]()
        self.parameters = np.array(parameters, np.float64).ravel()
        self._observation_space, self._action_space = observation_space, action_space
        self._own_time_limit = max_episode_steps
        self._reset, self._step = _compiled(reset, step, RESET_AGENTS, STEP_AGENTS)
        self._state, self._rng = np.zeros(state_size), np.random.default_rng()
        self._observations = np.zeros((len(agents), observation_space.low.size), np.float32)
        self._elapsed = 0

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents, self._elapsed = list(self.possible_agents), 0
        self._state[:] = self._observations[:] = 0
        self._reset(self._state, self.parameters, self._rng, self._observations)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        agents, rewards = self.possible_agents, np.zeros(len(self.possible_agents))
        values = np.array([np.ravel(actions[agent]) for agent in agents], np.float64)
        terminated = self._step(
            self._state, values, self.parameters, self._rng, self._observations, rewards
        )
        self._elapsed += 1
        truncated = self._own_time_limit is not None and self._elapsed >= self._own_time_limit
        if terminated or truncated:
            self.agents = []
        return (
            self._observe(),
            dict(zip(agents, rewards.tolist(), strict=True)),
            dict.fromkeys(agents, terminated),
            dict.fromkeys(agents, truncated),
            {agent: {} for agent in agents},
        )

    def state(self) -> np.ndarray:
        """What a central critic sees: all the agents' observations."""
        return self._observations.flatten()

    def _observe(self) -> dict[str, np.ndarray]:
        space = self._observation_space
        rows = self._observations.astype(space.dtype).reshape(-1, *space.shape)
        return dict(zip(self.possible_agents, rows, strict=True))


class CompiledGame(_CompiledAgents):
    """A `CompiledEnv` for two rivals who move in turn, and in which no move involves chance.

        reset(state, parameters, rng, observation, mask) -> None
        move(state, action, parameters, observation, mask) -> (reward, terminated)

    Both change `state`, and then fill all of `observation` and of `mask`, the legal moves, for
    the player who moves next. The reward is the mover's, and the other player loses as much.
    From Python it follows PettingZoo's AEC API.
    """

    def __init__(
        self,
        *,
        observation_space: spaces.Box,
        moves: int,
        state_size: int,
        reset: Callable[..., None],
        move: Callable[..., tuple[float, bool]],
        parameters: Sequence[float] | np.ndarray = (),
    ) -> None:
        self._board_space = observation_space
        self._action_space = spaces.Discrete(moves)
        _require_flat(observation_space, self._action_space)
        self._observation_space = spaces.Dict(
            action_mask=spaces.Box(0, 1, (moves,), np.int8), observation=observation_space
        )
        self.possible_agents, self.agents = ["player_0", "player_1"], list[str]()
        self.parameters = np.array(parameters, np.float64).ravel()
        self._reset, self._move = _compiled(reset, move, RESET_GAME, MOVE)
        self.state, self._rng = np.zeros(state_size), np.random.default_rng()
        self._observation = np.zeros(observation_space.low.size, np.float32)
        self._mask = np.zeros(moves, bool)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents = agents = list(self.possible_agents)
        self.agent_selection = agents[0]
        self.rewards, self._since_turn = dict.fromkeys(agents, 0.0), dict.fromkeys(agents, 0.0)
        self.terminations = dict.fromkeys(agents, False)
        self.truncations = dict.fromkeys(agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in agents}
        self.state[:] = self._observation[:] = self._mask[:] = 0
        self._reset(self.state, self.parameters, self._rng, self._observation, self._mask)

    def step(self, action: int | None) -> None:
        mover = self.agent_selection
        other = self.possible_agents[mover == self.possible_agents[0]]
        if self.terminations[mover]:
            self.agents.remove(mover)
            self.rewards = dict.fromkeys(self.agents, 0.0)
        elif action is None or not (0 <= action < len(self._mask) and self._mask[action]):
            raise ValueError(f"{action} is not a legal move of {mover}")
        else:
            shown = self._observation, self._mask
            reward, terminated = self._move(self.state, int(action), self.parameters, *shown)
            self.rewards = {mover: reward, other: -reward}
            self._since_turn = {mover: reward, other: self._since_turn[other] - reward}
            self.terminations = dict.fromkeys(self.agents, terminated)
        self.agent_selection = other

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        """Both are shown the board as the next mover sees it. Only that one has legal moves."""
        board = self._observation.astype(self._board_space.dtype).reshape(self._board_space.shape)
        mask = self._mask & (agent == self.agent_selection)
        return {"action_mask": mask.astype(np.int8), "observation": board}

    def last(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        agent = self.agent_selection
        return self.observe(agent), self._since_turn[agent], self.terminations[agent], False, {}


def _require_flat(observation_space: Space[Any], action_space: Space[Any]) -> None:
    if not isinstance(observation_space, spaces.Box) or not isinstance(action_space, Leaf):
        raise InputError(
            "A CompiledEnv takes a Box observation space, and a Box, Discrete, MultiDiscrete "
            f"or MultiBinary action space; got {observation_space} and {action_space}."
        )


@functools.cache
def _compiled(reset: Any, step: Any, reset_type: Any, step_type: Any) -> tuple[Any, Any]:
    # Both are looked into before either is compiled, which would also compile a shared helper.
    reset, step = (f if numba.extending.is_jitted(f) else jitted(f) for f in (reset, step))
    reset.compile(reset_type.signature)
    step.compile(step_type.signature)
    return reset, step
