"""Sampling: the policies act in a batch of games, each for all its agents at once."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.algorithms.multi_agent.identity import Identities
from rollyard.algorithms.multi_agent.league import LATEST, Opponents
from rollyard.environment.multi_agent.batch import Finished, GameBatch, Group
from rollyard.environment.spaces.inputs import History, Inputs
from rollyard.nn.network import Snapshot
from rollyard.sampling.collector import Actor
from rollyard.sampling.noise import draw_noise
from rollyard.seeds import Draws, Episodes, episode_seeds, generator, seed_global_generators
from rollyard.tasks.env.multi.matches import mean_return, outcome
from rollyard.tasks.env.multi.players import SeatPlayer
from rollyard.tasks.env.multi.roster import Roster


class TeamWeights(NamedTuple):
    snapshots: list[Snapshot]  # one for each policy
    opponents: Opponents


class Decisions(NamedTuple):
    """One policy's, as [time, rows of its group, ...]. Only those of acting agents are filled."""

    inputs: Inputs  # [time + 1, ...]: the last are for the agents who are about to act
    raw_actions: np.ndarray
    log_probs: np.ndarray
    final_inputs: Inputs  # of those that were truncated in that step


class Record(NamedTuple):
    """What happened at each step to the trained agents, as [time, agents, envs]."""

    policies: list[Decisions]
    acting: np.ndarray  # [time + 1, ...], and false where a past version acts
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    ended: np.ndarray  # [time, envs]
    states: np.ndarray  # [time + 1, envs, state]
    final_states: np.ndarray  # [time, envs, state], where an agent was truncated
    info_values: np.ndarray  # [time, envs, cost keys]: the mean over the agents
    pays_late: bool  # whether the env has given an agent a reward after its end


class GameEpisode(NamedTuple):
    time: int  # the step of the rollout that ended it
    length: int
    score: float  # the mean return of the agents that the latest version played
    returns: np.ndarray  # of every agent; NaN where it took no part, or a past version played it
    opponent: int
    outcome: float  # against a past version


class GameCollector:
    """`envs` has the roster's groups. `new_actors` gives an actor for each policy."""

    def __init__(
        self,
        envs: GameBatch,
        roster: Roster,
        identities: list[Identities],
        new_actors: Callable[[], list[Actor]],
        fixed: Sequence[SeatPlayer],
        seed: int,
        first_env: int = 0,
    ) -> None:
        self.envs, self._fixed, self._seed, self._first_env = envs, fixed, seed, first_env
        self._new_actors, self._actors = new_actors, {LATEST: new_actors()}
        self._groups = envs.groups[: len(roster.policies)]
        self._sides = [[envs.places[agent] for agent in side] for side in roster.trained_sides]
        self._identities = identities
        # The agent of each of a group's rows.
        self._agents = [np.arange(len(group.values)) // envs.size for group in self._groups]
        self._trained = len(roster.trained)  # they come first in the batch
        self._histories = [
            History(group.inputs, actor.network.settings.frames, actor.network.memory_width)
            for group, actor in zip(self._groups, self._actors[LATEST], strict=True)
        ]
        self._versions = np.full((self._trained, envs.size), LATEST)  # who plays each agent
        self._started = False

    @property
    def shown(self) -> list[Inputs]:
        """What each policy is shown next."""
        return [history.inputs for history in self._histories]

    def collect(
        self, weights: TeamWeights, steps: int, env_steps: int
    ) -> tuple[Record, list[GameEpisode]]:
        envs, position, trained = self.envs, (self._first_env, env_steps), self._trained
        self._weights, self._env_steps, self._ready = weights, env_steps, set[int]()
        rng = generator(self._seed, Draws.ACTIONS, *position)
        # For envs and rules that draw from them, so that a resumed run draws the same.
        seed_global_generators(self._seed + env_steps, Episodes.TRAINING, self._first_env)
        if not self._started:
            self._start(rng)
        self._forget_idle_versions()
        record, episodes = self._blank(steps), list[GameEpisode]()
        noises = [draw_noise(rng, g.decoder, steps, len(g.values)) for g in self._groups]
        for t in range(steps):
            self._record_inputs(record, t)
            for index, noise in enumerate(noises):
                self._act(index, noise[t], record.policies[index], t)
            for player in self._fixed:
                player.decide(envs.everyone, rng)
            envs.step()
            record.rewards[t], record.ended[t] = envs.rewards[:trained], envs.ended
            if record.info_values.size:
                record.info_values[t] = envs.info_values[:trained].mean(axis=0)
            record.terminated[t] = envs.terminated[:trained]
            if np.count_nonzero(envs.truncated):
                self._record_truncations(record, t)
            for finished in envs.finished:
                episodes.append(self._episode_of(finished, t))
                self._choose_players(finished.env, rng)
            self._advance_histories()
        self._record_inputs(record, steps)
        return record._replace(pays_late=envs.pays_late), episodes

    def get_state(self) -> dict[str, Any] | None:
        if not self._started:
            return None
        playing = set(self._versions.flat) - {LATEST}
        return {
            "envs": self.envs.get_state(),
            "shown": [inputs.map(np.copy) for inputs in self.shown],
            "fixed": [player.get_state() for player in self._fixed],
            "versions": self._versions.copy(),
            # The league may have dropped one of these since its episode began.
            "opponents": {v: [a.network.snapshot() for a in self._actors[v]] for v in playing},
        }

    def set_state(self, state: dict[str, Any] | None) -> bool:
        """Continue the episodes in flight where the envs can. False if new ones start."""
        self._started = state is not None and self.envs.set_state(copy.deepcopy(state["envs"]))
        if state is not None and self._started:
            for inputs, saved in zip(self.shown, state["shown"], strict=True):
                inputs.put(slice(None), saved)
            for player, saved in zip(self._fixed, state["fixed"], strict=True):
                player.set_state(saved)
            self._versions[:] = state["versions"]
            for version, snapshots in state["opponents"].items():
                self._load(version, snapshots)
        return self._started

    def _start(self, rng: np.random.Generator) -> None:
        envs, env_steps = self.envs, self._env_steps
        indices = range(self._first_env, self._first_env + envs.size)
        envs.reset(episode_seeds(self._seed, Episodes.TRAINING, indices, env_steps))
        self._versions[:], self._started = LATEST, True
        for env in range(envs.size):
            self._choose_players(env, rng)
        self._advance_histories()

    def _choose_players(self, env: int, rng: np.random.Generator) -> None:
        """For a new episode. Against a past version, the latest takes one side."""
        opponents = self._weights.opponents
        if not opponents.versions:
            return
        self._versions[:, env] = version = opponents.draw(rng)
        if version != LATEST:
            self._versions[self._sides[rng.integers(len(self._sides))], env] = LATEST
            if version not in self._actors:
                self._load(version, opponents.versions[version])

    def _act(self, index: int, noise: np.ndarray, taken: Decisions, t: int) -> None:
        """Fill in the actions of that policy's agents, for each version that plays any."""
        group, shown = self._groups[index], self._histories[index].inputs
        shown = self._identities[index].added_to(shown, self._agents[index])
        raw_actions, log_probs = taken.raw_actions[t], taken.log_probs[t]
        acting = self.envs.acting[group.places].ravel()
        if len(self._actors) == 1 and np.count_nonzero(acting) == len(acting):
            group.values[:] = self._actor(LATEST, index).act(shown, noise, raw_actions, log_probs)
            return
        versions = self._versions[group.places].ravel()
        for version in set(versions[acting].tolist()):
            rows = np.flatnonzero(acting & (versions == version))
            inputs, *results = shown.at(rows), raw_actions[rows], log_probs[rows]
            values = self._actor(version, index).act(inputs, noise[rows], *results)
            raw_actions[rows], log_probs[rows] = results
            group.values[rows], shown.memory[rows] = values[: len(rows)], inputs.memory

    def _actor(self, version: int, index: int) -> Actor:
        if version not in self._ready:
            self._ready.add(version)
            if version == LATEST:
                self._load(version, self._weights.snapshots)
            position = self._first_env, self._env_steps, version - LATEST
            rng = generator(self._seed, Draws.OPPONENTS, *position)
            for actor in self._actors[version]:
                actor.start_rollout(rng, self._env_steps)
        return self._actors[version][index]

    def _load(self, version: int, snapshots: list[Snapshot]) -> None:
        if version not in self._actors:
            self._actors[version] = self._new_actors()
        for actor, snapshot in zip(self._actors[version], snapshots, strict=True):
            actor.network.load_snapshot(snapshot)

    def _forget_idle_versions(self) -> None:
        for version in self._actors.keys() - {LATEST, *self._weights.opponents.versions}:
            if version not in self._versions:
                del self._actors[version]

    def _advance_histories(self) -> None:
        for group, history in zip(self._groups, self._histories, strict=True):
            if history.keeps_anything:
                acting = self.envs.acting[group.places].ravel()
                history.advance(acting & self.envs.is_first[group.places].ravel(), acting)

    def _record_inputs(self, record: Record, t: int) -> None:
        record.acting[t] = self.envs.acting[: self._trained]
        if len(self._actors) > 1:
            record.acting[t] &= self._versions == LATEST
        record.states[t] = self.envs.states
        for taken, history in zip(record.policies, self._histories, strict=True):
            taken.inputs.put(t, history.inputs)

    def _record_truncations(self, record: Record, t: int) -> None:
        envs = self.envs
        record.truncated[t], record.final_states[t] = (
            envs.truncated[: self._trained],
            envs.final_states,
        )
        for group, history, taken in zip(
            self._groups, self._histories, record.policies, strict=True
        ):
            if len(rows := np.flatnonzero(envs.truncated[group.places])):
                taken.final_inputs.put((t, rows), history.ending_with(group.final_inputs, rows))

    def _episode_of(self, finished: Finished, t: int) -> GameEpisode:
        env, returns, length = finished
        versions = self._versions[:, env]
        is_latest, opponent, result = versions == LATEST, int(versions.max()), 0.5
        score = float(mean_return(returns, is_latest.nonzero()[0]))
        if opponent != LATEST:
            best = max(mean_return(returns, side) for side in self._sides if not is_latest[side[0]])
            result = float(outcome(np.array(score), best))
            returns[: self._trained][~is_latest] = np.nan
        return GameEpisode(t, length, score, returns, opponent, result)

    def _blank(self, steps: int) -> Record:
        envs = self.envs

        def room(inputs: Inputs, times: int) -> Inputs:
            return inputs.map(lambda part: np.zeros((times, *part.shape), part.dtype))

        def decisions_of(group: Group, shown: Inputs) -> Decisions:
            raw_actions = np.zeros((steps, *group.values.shape), np.float32)
            log_probs = np.zeros((steps, len(group.values)), np.float32)
            return Decisions(room(shown, steps + 1), raw_actions, log_probs, room(shown, steps))

        shape = self._trained, envs.size
        return Record(
            list(map(decisions_of, self._groups, self.shown)),
            np.zeros((steps + 1, *shape), bool),
            np.zeros((steps, *shape)),
            np.zeros((steps, *shape), bool),
            np.zeros((steps, *shape), bool),
            np.zeros((steps, envs.size), bool),
            np.zeros((steps + 1, *envs.states.shape), np.float32),
            np.zeros((steps, *envs.states.shape), np.float32),
            np.zeros((steps, *envs.info_values.shape[1:])),
            pays_late=False,
        )
