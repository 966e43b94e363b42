"""Playing whole episodes of a game, with a contestant in each seat."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rollyard.environment.batch.tracing import DEFAULT_MAX_STEPS
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.seeds import Draws, generator
from rollyard.tasks.env.measures import Played
from rollyard.tasks.env.multi.players import Contestant, RandomPlayer, player_for

Lineup = Mapping[str, Contestant]  # by agent
# It is given each env's episode, as a place among the seeds, or -1 where none is running.
Watcher = Callable[[np.ndarray], None]


class Seat(NamedTuple):
    """One side that is scored, and its episodes."""

    agents: list[str]  # the trained ones, whose mean return is the score
    others: Lineup
    seeds: list[int]

    def lineup(self, contestant: Contestant) -> Lineup:
        return {**self.others, **dict.fromkeys(self.agents, contestant)}


def play(
    envs: GameBatch,
    lineup: Lineup,
    seeds: Sequence[int],
    max_steps: int | None = None,
    has_random_openings: bool = False,
    before_step: Watcher | None = None,
    after_step: Watcher | None = None,
) -> Played:
    """One episode per seed, in waves. Taking the first that finish would favour short ones."""
    players = [player_for(envs, agent, lineup[agent]) for agent in envs.agents]
    openers = [RandomPlayer(envs, agent) for agent in envs.agents if has_random_openings]
    # A stream for each seat, so that one player's sampling leaves another's luck as it is.
    rngs = [generator(seeds[0], Draws.SCORED_ACTIONS, place) for place in range(len(players))]
    opening_rng = generator(seeds[0], Draws.OPPONENTS)
    returns = np.zeros((len(seeds), len(players)))
    lengths, cut = np.zeros(len(seeds), np.int64), np.zeros(len(seeds), bool)
    for first in range(0, len(seeds), envs.size):
        envs.reset(seeds[first : first + envs.size])
        episodes = first + np.arange(envs.size)
        running = episodes < len(seeds)
        for _ in range(max_steps or envs.time_limit or DEFAULT_MAX_STEPS):
            for player, rng in zip(players, rngs, strict=True):
                player.decide(running, rng)
            for opener in openers:
                opener.decide(running & envs.is_first[opener.place], opening_rng)
            if before_step is not None:
                before_step(np.where(running, episodes, -1))
            envs.step(running)
            if after_step is not None:
                after_step(np.where(running, episodes, -1))
            for env, of_agents, length in envs.finished:
                returns[first + env], lengths[first + env] = of_agents, length
            running &= ~envs.ended
            if not running.any():
                break
        for env in running.nonzero()[0].tolist():
            _, returns[first + env], lengths[first + env] = envs.so_far(env)
            cut[first + env] = True
    return Played(returns, lengths, cut)


def mean_return(returns: np.ndarray, places: Sequence[int] | np.ndarray) -> np.ndarray:
    """Along the last axis, over those of the agents that took part. It is 0 if none did."""
    chosen = returns[..., places]
    means: np.ndarray = np.nansum(chosen, axis=-1) / np.maximum((~np.isnan(chosen)).sum(-1), 1)
    return means


def outcome(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """1 for a win, 0.5 for a draw and 0 for a loss."""
    return np.where(np.isclose(own, other, rtol=1e-9, atol=1e-9), 0.5, own > other)


def outcome_counts(outcomes: np.ndarray) -> list[int]:
    """The wins, the draws and the losses."""
    return [int((outcomes == value).sum()) for value in (1, 0.5, 0)]
