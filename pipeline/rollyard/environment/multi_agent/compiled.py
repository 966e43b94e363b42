"""A batch of one CompiledParallelEnv, stepped in machine code."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.environment.batch.compiled import hold
from rollyard.environment.compiled import RESET_AGENTS, STEP_AGENTS, CompiledParallelEnv
from rollyard.environment.multi_agent.batch import GameBatch, Group
from rollyard.environment.multi_agent.games import Game
from rollyard.kernels import kernel, kernel_that_allocates, specialize


class _Arrays(NamedTuple):
    parameters: np.ndarray
    time_limit: int  # 0 for none
    places: np.ndarray  # in the batch, of each of the env's agents
    # What the env's functions are given, with its agents in its own order.
    states: np.ndarray  # [envs, state]
    observations: np.ndarray  # [envs, agents, features]
    actions: np.ndarray  # [agents, actions]
    own_rewards: np.ndarray  # [agents]
    elapsed: np.ndarray
    # The batch's, each [agents, envs, ...].
    values: np.ndarray
    features: np.ndarray
    final_features: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    ended: np.ndarray  # [envs]


@kernel
def _show(arrays: _Arrays, env: int, features: np.ndarray) -> None:
    for agent in range(len(arrays.places)):
        for i in range(features.shape[2]):
            features[arrays.places[agent], env, i] = arrays.observations[env, agent, i]


@kernel_that_allocates
def _advance(held: Any, arrays: _Arrays, rng: np.random.Generator, active: np.ndarray) -> None:
    """The compiled twin of `PythonGames._step`."""
    reset, step, places, actions = held[0][0], held[1][0], arrays.places, arrays.actions
    for env in range(len(active)):
        terminated = truncated = False
        arrays.own_rewards[:] = 0
        if active[env]:
            state, observations = arrays.states[env], arrays.observations[env]
            for agent in range(len(places)):
                for i in range(actions.shape[1]):
                    actions[agent, i] = arrays.values[places[agent], env, i]
            terminated = step(
                state, actions, arrays.parameters, rng, observations, arrays.own_rewards
            )
            arrays.elapsed[env] += 1
            truncated = arrays.elapsed[env] == arrays.time_limit and not terminated
            if truncated:
                _show(arrays, env, arrays.final_features)
            if terminated or truncated:
                arrays.elapsed[env] = 0
                state[:] = observations[:] = 0
                reset(state, arrays.parameters, rng, observations)
            _show(arrays, env, arrays.features)
        arrays.ended[env] = terminated or truncated
        for agent in range(len(places)):
            arrays.rewards[places[agent], env] = arrays.own_rewards[agent]
            arrays.terminated[agent, env], arrays.truncated[agent, env] = terminated, truncated


class CompiledGames(GameBatch):
    """The envs draw in turn from one generator. Their state is all agents' observations."""

    kind = "compiled"

    def __init__(
        self,
        game: Game,
        core: CompiledParallelEnv,
        groups: Sequence[Sequence[str]],
        size: int,
        with_states: bool,
        huge_bound: float | None,
    ) -> None:
        super().__init__(game, groups, size, game.time_limit or core._own_time_limit, huge_bound)
        agents, whole = len(self.agents), self._whole
        self._reset_one, self._rng = core._reset, np.random.default_rng(0)
        self._arrays = _Arrays(
            core.parameters,
            self.time_limit or 0,
            np.array([self.places[agent] for agent in game.ids]),
            np.zeros((size, len(core._state))),
            np.zeros((size, agents, whole.encoder.num_features), np.float32),
            np.zeros((agents, whole.decoder.size)),
            np.zeros(agents),
            np.zeros(size, np.int64),
            whole.values.reshape(agents, size, -1),
            whole.inputs.features.reshape(agents, size, -1),
            whole.final_inputs.features.reshape(agents, size, -1),
            self.rewards,
            self.terminated,
            self.truncated,
            self.ended,
        )
        self.acting[:] = True
        if with_states:
            self.states = self._arrays.observations.reshape(size, -1)
            self.final_states = self.states.copy()
        self._held = specialize(hold, RESET_AGENTS, STEP_AGENTS)(core._reset, core._step)
        self._advance = specialize(_advance, self._held, self._arrays, self._rng, self.everyone)

    def get_state(self) -> dict[str, Any]:
        arrays = {name: getattr(self._arrays, name).copy() for name in _LASTING}
        return super().get_state() | arrays | {"rng": copy.deepcopy(self._rng)}

    def set_state(self, state: dict[str, Any]) -> bool:
        if "states" not in state or state["states"].shape != self._arrays.states.shape:
            return False
        for name in _LASTING:
            getattr(self._arrays, name)[:] = state[name]
        self._rng = copy.deepcopy(state["rng"])
        return super().set_state(state)

    def close(self) -> None:
        """There is nothing to release."""

    def _new_groups(self, places: list[slice]) -> list[Group]:
        everyone = slice(0, len(self.agents))
        self._whole = Group.blank(
            everyone, self.spaces[self.agents[0]], self.size, self._huge_bound
        )
        return list(map(self._whole.part, places))

    def _reset(self, seeds: Sequence[int]) -> None:
        arrays, self._rng = self._arrays, np.random.default_rng(list(seeds))
        arrays.states[:] = arrays.observations[:] = arrays.elapsed[:] = 0
        for state, observations in zip(
            arrays.states[: len(seeds)], arrays.observations, strict=False
        ):
            self._reset_one(state, arrays.parameters, self._rng, observations)
        arrays.features[arrays.places] = arrays.observations.swapaxes(0, 1)

    def _step(self, active: np.ndarray) -> None:
        arrays = self._arrays
        self._advance(self._held, arrays, self._rng, active)
        if self.states.size and self.truncated[0].any():
            in_own_order = arrays.final_features[arrays.places].swapaxes(0, 1)
            self.final_states[:] = in_own_order.reshape(self.size, -1)


_LASTING = ("states", "elapsed", "observations", "features")
