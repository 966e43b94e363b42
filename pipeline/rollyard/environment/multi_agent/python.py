"""A batch of ordinary games, stepped one after another."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollyard.core.errors import RunError
from rollyard.environment.batch.base import Raw, Reading, close_env
from rollyard.environment.batch.saving import SavedAttributes
from rollyard.environment.generators import seeded_reset
from rollyard.environment.multi_agent.batch import Finished, GameBatch
from rollyard.environment.multi_agent.games import AgentId, Game, GameStep, TurnBasedGame
from rollyard.environment.report import EnvReport, costs_in
from rollyard.environment.spaces.fields import MASK_KEY, ObservationError
from rollyard.environment.spaces.masks import (
    IN_INFO,
    IN_OBSERVATION,
    observes_mask,
    require_an_option,
    write_mask,
)
from rollyard.environment.spaces.picking import allow_only_items
from rollyard.seeds import next_episode_seed

# A larger `state()` is usually a picture, which a critic's MLP could not learn from.
MAX_STATE = 4096
# An episode that is longer than this starts anew at a resume, since playing it again takes time.
_LONGEST_REPLAY = 10_000


class PythonGames(GameBatch):
    """Each episode has a seed, so one in flight is saved as that seed and the actions so far.

    `with_states` asks for the env's `state()`, or where it has none all agents' latest features.
    """

    kind = "python"
    at_last_step: Callable[[], None] | None = None  # called while a game shows its last step

    def __init__(
        self,
        games: Sequence[Game],
        groups: Sequence[Sequence[str]],
        reading: Reading,
        with_states: bool = False,
    ) -> None:
        first = games[0]
        super().__init__(first, groups, len(games), first.time_limit, reading.huge_bound)
        self.env, self.games, self._reading = first.env, games, reading
        self._resets = [
            seeded_reset(each, reading.is_users, not reading.restarts) for each in games
        ]
        self.info_values = np.zeros((*self.rewards.shape, len(reading.cost_keys)))
        self._attributes: SavedAttributes | None = None
        self._place_of = {first.ids[agent]: place for agent, place in self.places.items()}
        # These three have an entry for each agent, and in that one for each env.
        self._rows = [[seat.inputs.at(env) for env in range(self.size)] for seat in self.seats]
        self._writers = [
            list(map(seat.encoder.writer, rows))
            for seat, rows in zip(self.seats, self._rows, strict=True)
        ]
        self._latest: list[list[tuple[Any, Any]]] = [[(None, {})] * self.size for _ in self.seats]
        self._final_infos: list[Mapping[AgentId, Any]] = [{} for _ in games]
        self._waiting: list[list[AgentId]] = [[] for _ in games]
        # The actions of those who are asked for one and have no legal one.
        self._passes: list[dict[AgentId, Any]] = [{} for _ in games]
        self._arrivals: list[Mapping[str, int]] = [{} for _ in games]  # as of the latest step
        self._seeds = [0] * self.size
        self._actions: list[list[dict[AgentId, Any]]] = [[] for _ in games]
        self._reads_masks = [reading.masks and seat.decoder.num_options > 0 for seat in self.seats]
        for agent, seat, reads in zip(self.agents, self.seats, self._reads_masks, strict=True):
            if reads and observes_mask(seat.encoder.space):
                self.mask_sources[agent] = IN_OBSERVATION
        self._asks_everyone, self.has_own_state = not isinstance(first, TurnBasedGame), False
        if with_states:
            self._guarded(self._make_room_for_states)

    def raw(self, place: int, env: int) -> Raw:
        return Raw(*self._latest[place][env], self.games[env].env)

    def final_info(self, place: int, env: int) -> Any:
        """That of an agent whose episode the latest step ended."""
        return self._final_infos[env].get(self.ids[self.agents[place]], {})

    def so_far(self, env: int) -> Finished:
        """Where agents share seats, the mean over those seats is the mean over the agents.

        Teammates' seats all have that mean, since it is chance how many agents sat in each.
        """
        finished = super().so_far(env)
        if (seating := self.games[env].seating) is not None:
            for pattern, count in self._arrivals[env].items():
                places = [self.places[seat] for seat in seating.shared[pattern]]
                totals = finished.returns[places]
                if pattern in seating.of_teammates:
                    totals[np.isfinite(totals)] = np.nanmean(totals)
                finished.returns[places] = totals * np.isfinite(totals).sum() / count
        return finished

    def take_report(self) -> EnvReport:
        for game in self.games:
            for subject, text in game.breaches.items():
                self.report.note(f"breach: {subject}", f"The env breaks its API: {text}.")
        return super().take_report()

    def keep_attributes(self, settings: str) -> None:
        """From now on `get_state` also has what the envs count across episodes."""
        self._attributes = SavedAttributes([game.unwrapped for game in self.games], settings)

    def get_state(self) -> dict[str, Any]:
        episodes = list(zip(self._seeds, map(list, self._actions), strict=True))
        state = super().get_state() | {"episodes": episodes, "shown": self._shown()}
        return state | {"attributes": self._attributes and self._attributes.get_state()}

    def set_state(self, state: dict[str, Any]) -> bool:
        """Play the episodes again. They count as restored if they then show the same."""
        self._restore_attributes(state)
        is_restored = self._is_replayed(state)
        self._restore_attributes(state)  # again, since they have counted the replayed steps
        return is_restored and super().set_state(state)

    def close(self) -> None:
        for game in self.games:
            close_env(game)

    def _reset(self, seeds: Sequence[int]) -> None:
        self.acting[:] = False
        for env, seed in enumerate(seeds):
            self._start(env, seed, self._resets[env])
        self._require_options()

    def _step(self, active: np.ndarray) -> None:
        size, places = self.size, self._place_of
        actions = [each for group in self.groups for each in group.decoder.to_actions(group.values)]
        self.rewards[:] = self.terminated[:] = self.truncated[:] = self.ended[:] = 0
        self.acting[:, active] = False
        for env in active.nonzero()[0].tolist():
            chosen = {agent: actions[places[agent] * size + env] for agent in self._waiting[env]}
            chosen.update(self._passes[env])
            self._advance(env, chosen)
        self._require_options()

    def _restore_attributes(self, state: dict[str, Any]) -> None:
        if self._attributes is not None and state.get("attributes"):
            self._attributes.set_state(state["attributes"], self.report)

    def _is_replayed(self, state: dict[str, Any]) -> bool:
        episodes = state.get("episodes", ())
        if len(episodes) != self.size or max(len(each) for _, each in episodes) > _LONGEST_REPLAY:
            return False
        with contextlib.suppress(RunError):  # an action may be illegal in an episode that differs
            self._guarded(self._replay, episodes)
            self.report = EnvReport()
            return bool(self._shown() == state["shown"])
        return False

    def _replay(self, episodes: list[tuple[int, list[dict[AgentId, Any]]]]) -> None:
        for env, (seed, actions) in enumerate(episodes):
            self.acting[:, env] = False
            self._start(env, seed)
            for each in actions:
                self.acting[:, env] = False
                self._advance(env, each)

    def _shown(self) -> list[bytes]:
        inputs = (part for group in self.groups for part in group.inputs.as_bytes())
        return [self.acting.tobytes(), self.states.tobytes(), *inputs]

    def _start(self, env: int, seed: int, reset: Callable[[int], GameStep] | None = None) -> None:
        self._seeds[env], self._actions[env] = seed, []
        for place in range(len(self.agents)):
            self._clear(place, env)
        self._show(env, (reset or self.games[env].reset)(seed))
        if self._passes[env] and not self.acting[:, env].any():
            raise ObservationError(
                "after `reset`, the action mask allows nothing for any agent. A mask holds 1 where "
                "an action is allowed"
            )

    def _advance(self, env: int, actions: dict[AgentId, Any]) -> None:
        if len(self._actions[env]) <= _LONGEST_REPLAY:
            self._actions[env].append(dict(actions))
        turn = (game := self.games[env]).step(actions)
        self.pays_late |= game.pays_late
        if game.seating is not None:
            self._arrivals[env] = game.seating.arrivals
        for agent, reward in turn.rewards.items():
            place = self._place(agent, "a reward")
            try:
                self.rewards[place, env] = reward.item() if type(reward) is np.ndarray else reward
            except (TypeError, ValueError):
                text = f"the reward of {agent} is {reward!r:.200}, not one number"
                raise ObservationError(text) from None
        if self._reading.info_keys:
            for agent, info in turn.infos.items():
                self.report.count_info(self._reading.info_keys, info, agent in turn.ended)
        if keys := self._reading.cost_keys:
            self.info_values[:, env] = 0
            for agent in {*turn.acting, *turn.ended} & self._place_of.keys():
                self.info_values[self._place_of[agent], env] = costs_in(turn.infos.get(agent), keys)
        if turn.ended:
            self._end_agents(env, turn)
        if turn.is_over:
            self.ended[env] = True
            if self.at_last_step is not None:
                self.at_last_step()
            if self._reading.restarts:
                self._start(env, next_episode_seed(self._seeds[env]))
        else:
            self._show(env, turn)

    def _show(self, env: int, turn: GameStep) -> None:
        self._waiting[env], self._passes[env] = turn.acting, {}
        for agent in turn.acting:
            place = self._place(agent, "a turn")
            if agent not in turn.observations:
                raise ObservationError(f"{agent} is to act, and the env gave it no observation")
            self._write(place, env, turn.observations[agent], turn.infos.get(agent, {}))
            if self.mask_sources and self._has_to_wait(place, env):
                self._passes[env][agent] = self.seats[place].decoder.neutral_action()
                self._rows[place][env].masks[:] = True
            else:
                self.acting[place, env] = True
        if self.states.size:
            state = self._state_of(env)
            if len(state) != self.states.shape[1]:
                raise ObservationError(
                    f"state() has {len(state)} numbers, where it had {self.states.shape[1]}"
                )
            self.states[env] = state

    def _has_to_wait(self, place: int, env: int) -> bool:
        """An env that asks all its agents at once says by an empty mask whose turn it is not."""
        masks = self._rows[place][env].masks
        return self._asks_everyone and masks.size > 0 and not np.count_nonzero(masks)

    def _end_agents(self, env: int, turn: GameStep) -> None:
        """One that is truncated with no last observation is valued by the one before."""
        places = {agent: self._place(agent, "an end") for agent in turn.ended}
        # `reset` may empty those very dicts.
        self._final_infos[env] = {agent: copy.copy(turn.infos.get(agent, {})) for agent in places}
        for agent, place in places.items():
            if not turn.ended[agent]:
                self.terminated[place, env] = True
                continue
            self.truncated[place, env], row = True, self._rows[place][env]
            if agent in turn.observations:
                self._write(place, env, turn.observations[agent], turn.infos.get(agent, {}))
            if not row.masks.any():  # as out of turn in a board game
                row.masks[:] = True
                if (seat := self.seats[place]).decoder.pick is not None:
                    allow_only_items(seat.encoder, seat.decoder, row)
            self.seats[place].final_inputs.put(env, row)
        if self.states.size and any(turn.ended.values()):
            self.final_states[env] = self.states[env]
            # An env may build its state from those in `agents`, who have now left.
            with contextlib.suppress(ValueError, LookupError):
                self.final_states[env] = self._state_of(env).reshape(self.states.shape[1])
        for place in places.values():
            self._clear(place, env)

    def _write(self, place: int, env: int, observation: Any, info: Any) -> None:
        self._latest[place][env] = observation, info
        seat, row = self.seats[place], self._rows[place][env]
        try:
            self._writers[place][env](observation)
            if seat.decoder.pick is not None:
                row.masks[:] = True
            if self._reads_masks[place]:
                self._read_mask(place, env, observation, info)
            if seat.decoder.pick is not None:
                allow_only_items(seat.encoder, seat.decoder, row)
        except ObservationError as error:
            raise ObservationError(f"for {self.agents[place]}, {error}") from None

    def _read_mask(self, place: int, env: int, observation: Any, info: Any) -> None:
        agent, row = self.agents[place], self._rows[place][env].masks
        source = self.mask_sources.get(agent)
        if source == IN_OBSERVATION:
            write_mask(self.seats[place].decoder, observation[MASK_KEY], row, source)
        elif info and isinstance(info, Mapping) and info.get(MASK_KEY) is not None:
            self.mask_sources[agent] = IN_INFO
            write_mask(self.seats[place].decoder, info[MASK_KEY], row, IN_INFO)
        elif source:
            row[:] = True

    def _require_options(self) -> None:
        for agent, source in self.mask_sources.items():
            seat = self.seats[self.places[agent]]
            require_an_option(seat.decoder, seat.inputs.masks, f"for {agent}, {source}")

    def _clear(self, place: int, env: int) -> None:
        features, pixels, masks, _, items = self._rows[place][env]
        items.fill(0)
        features.fill(0)
        pixels.fill(0)
        masks.fill(True)

    def _place(self, agent: AgentId, what: str) -> int:
        try:
            return self._place_of[agent]
        except KeyError:
            text = f"the env gave {what} to {agent!r}, who is not among its possible_agents"
            raise ObservationError(text) from None

    def _make_room_for_states(self) -> None:
        self.games[0].reset(0)
        state = self.games[0].state()
        self.has_own_state = state is not None and 0 < len(state) <= MAX_STATE
        shape = self.size, len(self._state_of(0))
        self.states, self.final_states = np.zeros((2, *shape), np.float32)

    def _state_of(self, env: int) -> np.ndarray:
        if not self.has_own_state:
            return np.concatenate([rows[env].features for rows in self._rows])
        state = self.games[env].state()
        return np.zeros(0) if state is None else state
