"""Finding out from random play which agents compete, since no env's API says so.

Two agents are allies if their rewards tend to rise and fall together, and rivals if one's rises
when the other's falls. That is counted from round to round, and from episode to episode.
"""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.policy.team import stem_of
from rollyard.tasks.multi_agent.players import RandomPlayer

# In a round each agent acts at most once.
_ROUNDS_AT_ONCE, _MOST_ROUNDS, _MOST_SECONDS = 500, 5000, 10
_BLOCK = 20  # rounds, after which rewards are taken to have forgotten their course


class Relations(NamedTuple):
    """[agents, agents] flags."""

    allies: np.ndarray
    rivals: np.ndarray
    same: np.ndarray  # their rewards were equal in every round


@dataclass(frozen=True)
class Evidence:
    agents: list[str]
    relations: Relations
    has_seen_rewards: bool  # any that varied
    takes_turns: bool

    def have_a_common_reward(self, agents: list[str]) -> bool:
        places = [self.agents.index(agent) for agent in agents]
        allies, _, same = self.relations
        return bool((allies | same)[np.ix_(places, places)].all())

    def sides(self, is_known_to_compete: bool) -> list[list[str]]:
        """With nothing to go by, those who take turns are rivals, as in most board games."""
        allies, rivals, same = self.relations
        is_board_game = self.takes_turns and not self.has_seen_rewards
        if not (rivals.any() or is_known_to_compete or is_board_game):
            return [self.agents]
        together = allies | (same & self.has_seen_rewards)
        stems = np.array(list(map(stem_of, self.agents)))
        if len(set(stems)) > 1:
            together |= (stems[:, None] == stems) & ~rivals
        from scipy.sparse.csgraph import connected_components  # slow to import

        _, labels = connected_components(together, directed=False)
        if (rivals & (labels[:, None] == labels)).any():  # alliances that shift are no sides
            labels = np.arange(len(labels))
        return [np.array(self.agents)[labels == each].tolist() for each in dict.fromkeys(labels)]


def as_patterns(sides: list[list[str]]) -> list[list[str]]:
    """For `agents.sides`, in a form that still holds with more or fewer agents of each kind."""
    if len(sides) == 1:
        return [["*"]]
    agents, patterns = [agent for side in sides for agent in side], []
    for side in [each for each in sides if len(each) > 1]:
        prefix = side[0].rstrip("0123456789")
        has_all = [agent for agent in agents if agent.startswith(prefix)] == side
        patterns.append([f"{prefix}*"] if has_all and prefix.isidentifier() else side)
    return patterns


def watch_random_play(envs: GameBatch, agents: list[str]) -> Evidence:
    """`envs` is a batch of one, and `agents` are in the env's order."""
    rng, deadline = np.random.default_rng(0), time.monotonic() + _MOST_SECONDS
    players, order = (
        [RandomPlayer(envs, agent) for agent in agents],
        [envs.places[a] for a in agents],
    )
    rounds, returns = [np.zeros(len(agents))], []
    has_acted, most_at_once = np.zeros(len(agents), bool), 0
    envs.reset([0])
    for count in range(1, _MOST_ROUNDS + 1):
        has_acted[:] = False
        while not (has_acted & envs.acting[:, 0]).any():
            has_acted |= envs.acting[:, 0]
            most_at_once = max(most_at_once, int(envs.acting.sum()))
            for player in players:
                player.decide(envs.everyone, rng)
            envs.step()
            rounds[-1] += envs.rewards[order, 0]
            returns += [np.nan_to_num(each.returns[order]) for each in envs.finished]
            if envs.finished or not has_acted.any():
                break
        is_late = time.monotonic() > deadline
        if is_late or count % _ROUNDS_AT_ONCE == 0:
            rewards = np.array(rounds)
            relations = relations_in(rewards, np.reshape(returns, (-1, len(agents))))
            has_seen_rewards = bool(np.ptp(rewards, axis=0).any())
            is_clear = relations.allies | relations.rivals | (relations.same & has_seen_rewards)
            if is_late or is_clear.all():
                break
        rounds.append(np.zeros(len(agents)))
    is_parallel = getattr(envs.env, "metadata", {}).get("is_parallelizable", False)
    takes_turns = most_at_once == 1 and len(agents) > 1 and not is_parallel
    return Evidence(agents, relations, has_seen_rewards, takes_turns)


def relations_in(rewards: np.ndarray, returns: np.ndarray) -> Relations:
    """From [rounds, agents] and [episodes, agents]."""
    agents = rewards.shape[1]
    # Three and a half standard errors, and more where many pairs give luck many tries.
    needed = math.sqrt(3.5**2 + 2 * math.log(max(agents * (agents - 1) // 2, 1)))
    by_round, by_episode = _agreement(rewards, _BLOCK), _agreement(returns, 2)
    rivals = np.minimum(by_round, by_episode) < -needed
    allies = (np.maximum(by_round, by_episode) > needed) & ~rivals
    _, kinds = np.unique(rewards.round(9) + 0.0, axis=1, return_inverse=True)
    return Relations(allies, rivals, kinds.ravel()[:, None] == kinds.ravel())


def _agreement(series: np.ndarray, block: int) -> np.ndarray:
    """For each pair, how much more often they change the same way than not, in standard errors."""
    changes = np.sign(np.diff(series, axis=0).round(9))
    total, squares = np.zeros((2, series.shape[1], series.shape[1]))
    for first in range(0, len(changes), block):
        agreed = changes[first : first + block].T @ changes[first : first + block]
        total += agreed
        squares += agreed**2
    scores: np.ndarray = total / np.sqrt(np.maximum(squares, 1))
    return scores
