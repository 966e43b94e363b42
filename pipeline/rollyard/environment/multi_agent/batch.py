"""Many copies of a game stepped together over arrays."""

import abc
import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from rollyard.environment.batch.base import Batch, Raw, as_run_error, not_finite
from rollyard.environment.episode_order import Trace
from rollyard.environment.loading.watchdog import calls_the_env
from rollyard.environment.multi_agent.games import Game, Spaces
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.observations import ObservationEncoder


class Group(NamedTuple):
    """Agents with the same spaces. Row `agent * envs + env` is that agent of the group there."""

    places: slice  # among the batch's agents
    encoder: ObservationEncoder
    decoder: ActionDecoder
    inputs: Inputs  # each one's latest, and zeros while it is not in the episode
    final_inputs: Inputs  # of those that have just been truncated
    values: np.ndarray  # the next actions, for the caller to fill

    @classmethod
    def blank(cls, places: slice, both: Spaces, envs: int, huge_bound: float | None) -> "Group":
        encoder, decoder = ObservationEncoder(both[0]), ActionDecoder(both[1], huge_bound)
        rows = envs * (places.stop - places.start)
        inputs, final_inputs = (encoder.blank(rows, decoder.num_options) for _ in range(2))
        return cls(places, encoder, decoder, inputs, final_inputs, np.zeros((rows, decoder.size)))

    @property
    def num_agents(self) -> int:
        return int(self.places.stop - self.places.start)

    def part(self, places: slice) -> "Group":
        """Some of its agents, over the same memory."""
        envs, first = len(self.values) // self.num_agents, self.places.start
        rows = slice((places.start - first) * envs, (places.stop - first) * envs)
        arrays = self.inputs.at(rows), self.final_inputs.at(rows), self.values[rows]
        return Group(places, self.encoder, self.decoder, *arrays)


class Finished(NamedTuple):
    env: int
    returns: np.ndarray  # of each agent; NaN for one that took no part
    length: int


class GameBatch(Batch):
    """`size` games whose latest step is held in [agents, envs] arrays that the next overwrites.

    The agents are in the order of `groups`. `rewards`, `terminated` and `truncated` are those of
    the step, whoever acted in it. `acting` marks those who act next, and `is_first` those who have
    not yet acted since they joined. A game that has `ended` is reset in the same step.
    """

    pays_late = False  # whether an agent has been given a reward after its end

    def __init__(
        self,
        game: Game,
        groups: Sequence[Sequence[str]],
        size: int,
        time_limit: int | None,
        huge_bound: float | None,
    ) -> None:
        super().__init__(size, time_limit)
        self._huge_bound = huge_bound
        self.spaces, self.ids = game.spaces, game.ids  # in the env's own order
        self.agents = [agent for group in groups for agent in group]
        self.places = {agent: place for place, agent in enumerate(self.agents)}
        edges = pairwise(accumulate(map(len, groups), initial=0))
        self.groups = self._new_groups([slice(*each) for each in edges])
        # A group of one for each agent.
        self.seats = [
            group.part(slice(place, place + 1))
            for group in self.groups
            for place in range(group.places.start, group.places.stop)
        ]
        shape = len(self.agents), size
        self.rewards, self._returns = np.zeros((2, *shape))
        self.terminated, self.truncated, self.acting = np.zeros((3, *shape), bool)
        self.is_first, self._took_part = np.zeros((2, *shape), bool)
        self.ended = np.zeros(size, bool)
        self._lengths = np.zeros(size, np.int64)
        self.finished: list[Finished] = []  # the episodes that the latest step ended
        # [envs, state], and no wider than zero unless the batch was asked for them.
        self.states = self.final_states = np.zeros((size, 0), np.float32)
        # [agents, envs, cost keys]: what each was told with its turn or its end.
        self.info_values = np.zeros((*shape, 0))
        self.mask_sources: dict[str, str] = {}  # by agent

    def reset(self, seeds: Sequence[int]) -> None:
        if self.before_reset is not None:
            self.before_reset(seeds)
        self._start_counting(self.everyone)
        self.rewards[:], self.finished = 0, []
        self._guarded(self._reset, seeds)

    def step(self, active: np.ndarray | None = None) -> None:
        """Apply the `values` of those who act, in the `active` envs or in all."""
        active = self.everyone if active is None else active
        acted = self.acting & active
        self.steps_taken += 1
        self._guarded(self._step, active)
        self._returns += self.rewards
        self._lengths += active
        self._took_part |= acted
        self.is_first &= ~acted
        self.is_first |= self.terminated | self.truncated
        self.finished = [self.so_far(env) for env in self.ended.nonzero()[0].tolist()]
        if self.finished:
            self._start_counting(self.ended)

    def step_at_random(
        self, rng: np.random.Generator, active: np.ndarray | None = None
    ) -> np.ndarray:
        self.decide_at_random(rng)
        self.step(active)
        return self.ended

    def decide_at_random(self, rng: np.random.Generator) -> None:
        """Fill in a legal action for every agent."""
        for _, _, decoder, inputs, _, values in self.groups:
            values[:] = decoder.to_values(decoder.random_decisions(rng, inputs.masks))

    def so_far(self, env: int) -> Finished:
        """That env's episode, as if it ended now."""
        returns = self._returns[:, env]
        returns = np.where(self._took_part[:, env] | (returns != 0), returns, np.nan)
        return Finished(env, returns, int(self._lengths[env]))

    def trace(self, seed: int, action_seed: int, steps: int, row: int = 0) -> Trace:
        rng, active = np.random.default_rng(action_seed), np.arange(self.size) == row
        own = slice(row, None, self.size)  # that copy's rows in a group
        self.reset([seed] * (row + 1))
        seen = [self._numbers_of(row)]
        for _ in range(steps):
            for _, _, decoder, inputs, _, values in self.groups:
                values[own] = decoder.to_values(decoder.random_decisions(rng, inputs.masks[own]))
            self.step(active)
            if self.ended[row]:
                return [*seen, self.rewards[:, row].copy()]
            seen.append(self._numbers_of(row))
        return seen

    def step_as_bytes(self) -> list[bytes]:
        inputs = (part for group in self.groups for part in group.inputs.as_bytes())
        return [*inputs, self.rewards.tobytes()]

    def raw(self, place: int, env: int) -> Raw:
        raise TypeError(f"a {type(self).__name__} keeps no observations in their own form")

    def get_state(self) -> dict[str, Any]:
        """What it takes to continue the episodes in flight."""
        counts = self._returns, self._lengths, self._took_part, self.is_first
        return {"counts": [each.copy() for each in counts], "steps_taken": self.steps_taken}

    def set_state(self, state: dict[str, Any]) -> bool:
        """Continue the episodes of `get_state`. If that is not possible, it must be reset."""
        counts = self._returns, self._lengths, self._took_part, self.is_first
        for mine, saved in zip(counts, state["counts"], strict=True):
            mine[:] = saved
        self.steps_taken = state["steps_taken"]
        return True

    @abc.abstractmethod
    def _step(self, active: np.ndarray) -> None: ...

    def _numbers_of(self, row: int) -> np.ndarray:
        numbers, others = [self.rewards[:, row], self.acting[:, row]], 0
        for group in self.groups:
            inputs = group.inputs.at(slice(row, None, self.size))
            numbers.append(inputs.features.ravel())
            others = zlib.crc32(b"".join(inputs.as_bytes()[1:]), others)
        return np.concatenate([*numbers, [others / 2**60]])

    def _new_groups(self, places: list[slice]) -> list[Group]:
        return [
            Group.blank(at, self.spaces[self.agents[at.start]], self.size, self._huge_bound)
            for at in places
        ]

    def _start_counting(self, envs: np.ndarray) -> None:
        self._returns[:, envs] = self._lengths[envs] = self._took_part[:, envs] = 0
        self.is_first[:, envs] = True

    @calls_the_env
    def _guarded(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except BaseException as error:
            raise as_run_error(error, self.steps_taken) from error
        tables: list[np.ndarray] = [self.rewards, self.states]
        tables += [group.inputs.features for group in self.groups]
        if np.count_nonzero(self.truncated):
            tables += [self.final_states, *(group.final_inputs.features for group in self.groups)]
        if any(np.count_nonzero(np.isfinite(table)) < table.size for table in tables):
            raise not_finite(self._what_is_not_finite(), self.steps_taken)

    def _what_is_not_finite(self) -> str:
        for agent, seat, rewards in zip(self.agents, self.seats, self.rewards, strict=True):
            if not np.isfinite(rewards).all():
                return f"{rewards[~np.isfinite(rewards)][0]} for the reward of {agent}"
            for features in (seat.inputs.features, seat.final_inputs.features):
                for env, column in np.argwhere(~np.isfinite(features))[:1]:
                    name = seat.encoder.feature_name(column)
                    return f"{features[env, column]} for {name} of {agent}"
        return "a state() that is not finite"
