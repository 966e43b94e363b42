"""Finding out from random play which agents compete, since no env's API says so.

Each seed is played twice, so that what differs is the actions and not the env's luck. Two agents
are allies if the one tends to get more where the other does, and rivals if it then gets less.
That is counted for each round, and for each episode's return.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.policy.team import stem_of
from rollyard.seeds import Draws, generator
from rollyard.tasks.multi_agent.players import RandomPlayer

# In a round each agent acts at most once.
_ROUNDS_AT_ONCE, _MOST_ROUNDS, _MOST_SECONDS = 500, 6000, 30
_LONGEST_EPISODE = 1000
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
    ran_out_of_time: bool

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
        stems = np.array(list(map(stem_of, self.agents)))
        together = same & self.has_seen_rewards
        if rivals.any():  # without any, what looks like allies is a reward that rivals share
            together |= allies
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
    # The envs are seeded 0, 1, 2 and so on, and the players must not draw what they draw.
    rng, deadline = generator(0, Draws.OPPONENTS), time.monotonic() + _MOST_SECONDS
    stems = np.array(list(map(stem_of, agents)))
    are_namesakes = (stems[:, None] == stems) & (len(set(stems)) > 1)
    pairs: list[np.ndarray] = []
    rounds = judged = most_at_once = 0
    while True:
        (first, one), (second, other) = (
            _random_episode(envs, agents, len(pairs), rng, deadline) for _ in range(2)
        )
        pairs.append(pair := np.zeros((2, max(len(first), len(second)), len(agents))))
        pair[0, : len(first)], pair[1, : len(second)] = first, second
        rounds, most_at_once = rounds + len(first) + len(second), max(most_at_once, one, other)
        is_late = time.monotonic() > deadline
        if not (is_late or rounds >= judged + _ROUNDS_AT_ONCE):
            continue
        judged, relations = rounds, relations_in(pairs)
        has_seen_rewards = bool(np.ptp(np.concatenate(pairs, axis=1), axis=(0, 1)).any())
        is_clear = relations.allies | relations.rivals | (relations.same & has_seen_rewards)
        is_done = (is_clear | are_namesakes).all() or rounds >= _MOST_ROUNDS
        if is_done or is_late:
            break
    is_parallel = getattr(envs.env, "metadata", {}).get("is_parallelizable", False)
    takes_turns = most_at_once == 1 and len(agents) > 1 and not is_parallel
    return Evidence(agents, relations, has_seen_rewards, takes_turns, not is_done)


def _random_episode(
    envs: GameBatch, agents: list[str], seed: int, rng: np.random.Generator, deadline: float
) -> tuple[np.ndarray, int]:
    """Its [rounds, agents] rewards, and the most agents that acted in one step."""
    players = [RandomPlayer(envs, agent) for agent in agents]
    rounds, has_acted, most_at_once = [np.zeros(len(agents))], np.zeros(len(agents), bool), 0
    envs.reset([seed])
    while len(rounds) <= _LONGEST_EPISODE:
        acting = envs.acting[:, 0]
        if (has_acted & acting).any() or not acting.any():
            rounds.append(np.zeros(len(agents)))
            has_acted[:] = False
        has_acted |= acting
        most_at_once = max(most_at_once, int(acting.sum()))
        for player in players:
            player.decide(envs.everyone, rng)
        envs.step()
        rounds[-1] += envs.rewards[:, 0]
        if envs.finished or time.monotonic() > deadline:
            break
    return np.array(rounds)[:, [envs.places[agent] for agent in agents]], most_at_once


def relations_in(pairs: list[np.ndarray]) -> Relations:
    """Each of `pairs` is the [2, rounds, agents] rewards of two episodes with one seed."""
    agents, differences = pairs[0].shape[2], [(pair[0] - pair[1]).round(9) for pair in pairs]
    blocks = [each[at : at + _BLOCK] for each in differences for at in range(0, len(each), _BLOCK)]
    returns = [each.sum(axis=0, keepdims=True).round(9) for each in differences]
    # Signs show a small effect that is always there, and sizes a large one that is rare.
    scores = [_agreement(map(np.sign, blocks)), _agreement(blocks), _agreement(returns)]
    # Four standard errors, since this is asked many times, and more among many agents.
    needed = math.sqrt(4**2 + 2 * math.log(max(agents * (agents - 1) // 2, 1)))
    rivals = np.min(scores, axis=0) < -needed
    allies = (np.max(scores, axis=0) > needed) & ~rivals
    rewards = np.concatenate(pairs, axis=1).reshape(-1, agents).round(9) + 0.0
    kinds = np.unique(rewards, axis=1, return_inverse=True)[1].ravel()
    return Relations(allies, rivals, kinds[:, None] == kinds)


def _agreement(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """For each pair of agents, the sum of their products in all blocks, in standard errors."""
    total = squares = np.zeros(())
    for block in blocks:
        products = block.T @ block
        total, squares = total + products, squares + products**2
    scores: np.ndarray = total / np.sqrt(np.where(squares > 0, squares, 1))
    return scores
