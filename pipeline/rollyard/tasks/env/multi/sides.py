"""Finding out from random play which agents compete, since no env's API says so.

Each seed is played twice, so that what differs is the actions and not the env's luck. Two agents
are allies if the one tends to get more where the other does, and rivals if it then gets less.
That is counted for each round, and for each episode's return.

If that shows no rivals, each agent then keeps to its choice for a while. That reaches rewards
which take the same action many times, and which fresh random choices almost never meet.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.policy.team import stem_of
from rollyard.seeds import Draws, generator

# In a round each agent acts at most once. The rounds are for each of the two ways to play.
_ROUNDS_AT_ONCE, _MOST_ROUNDS = 500, 6000
_MOST_SECONDS, _MOST_WAITING_SECONDS = 45, 120
_LEAST_STEADY_ROUNDS = 1500  # where the sides are still unclear, and every reward has been seen
_LONGEST_EPISODE = 1000
_BLOCK = 20  # rounds, after which rewards are taken to have forgotten their course
# An agent that keeps to its choices makes a new one at a step with one of these probabilities.
_CHANGE_RATES = 0.2, 0.05, 0.0
# A reward that varied in this many blocks would have shown a rival who loses what it gains.
_ENOUGH_BLOCKS = 32


class Relations(NamedTuple):
    """[agents, agents] flags."""

    allies: np.ndarray
    rivals: np.ndarray
    same: np.ndarray  # their rewards were equal in every round
    varied: np.ndarray  # [agents]: in how many blocks the actions changed its reward


@dataclass(frozen=True)
class Evidence:
    agents: list[str]
    relations: Relations
    rounds_played: np.ndarray  # by each agent
    is_too_short: bool = False  # the time ran out before the rounds of fresh choices did

    @property
    def has_seen_rewards(self) -> bool:
        """Any that depended on the actions."""
        return bool(self.relations.varied.any())

    def have_a_common_reward(self, agents: list[str]) -> bool:
        places = [self.agents.index(agent) for agent in agents]
        return bool((self.relations.allies | self.relations.same)[np.ix_(places, places)].all())

    def in_doubt(self, agents: list[str]) -> list[str]:
        """Those of `agents` whose rewards have not shown that they have no rival."""
        if self.is_too_short:
            return agents
        allies, _, same, varied = self.relations
        others = ~np.eye(len(varied), dtype=bool)
        has_allies = ((allies | same) & others).any(axis=1) & (varied > 0)
        is_known = varied >= _ENOUGH_BLOCKS
        is_known |= has_allies & (allies | same)[:, varied > 0].all(axis=1)
        if is_known.any():  # one that seldom joins the game would never show it
            is_known |= self.rounds_played < self.rounds_played.max() / 4
        return [agent for agent in agents if not is_known[self.agents.index(agent)]]

    def sides(self, is_known_to_compete: bool) -> list[list[str]]:
        allies, rivals, same, _ = self.relations
        if not (rivals.any() or is_known_to_compete):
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
    rng, is_late = generator(0, Draws.OPPONENTS), _timer()
    stems = np.array(list(map(stem_of, agents)))
    are_namesakes = (stems[:, None] == stems) & (len(set(stems)) > 1)
    places, acted = [envs.places[agent] for agent in agents], np.zeros(len(agents), np.int64)
    fresh, steady = list[np.ndarray](), list[np.ndarray]()
    for pairs, rates in ((fresh, (1.0,)), (steady, _CHANGE_RATES)):
        rounds = judged = 0
        while judged < _MOST_ROUNDS:
            rate, seed = rates[len(pairs) % len(rates)], len(fresh) + len(steady)
            both = [_random_episode(envs, seed, rate, rng, is_late, acted) for _ in range(2)]
            pairs.append(pair := np.zeros((2, max(map(len, both)), len(agents))))
            for row, rewards in zip(pair, both, strict=True):
                row[: len(rewards)] = rewards[:, places]
            rounds += sum(map(len, both))
            if rounds < judged + _ROUNDS_AT_ONCE and not is_late():
                continue
            judged, relations = rounds, relations_in(fresh, steady)
            evidence = Evidence(agents, relations, acted[places])
            is_same = relations.same & evidence.has_seen_rewards
            if (relations.allies | relations.rivals | is_same | are_namesakes).all():
                return evidence
            if is_late():
                return replace(evidence, is_too_short=not steady and rounds < _MOST_ROUNDS)
            if steady and rounds >= _LEAST_STEADY_ROUNDS and not evidence.in_doubt(agents):
                return evidence
        if relations.rivals.any():
            break
    return evidence


def _timer() -> Callable[[], bool]:
    """The timer counts processor time, so that a busy machine finds what an idle one does."""
    worked, waited = time.thread_time() + _MOST_SECONDS, time.monotonic() + _MOST_WAITING_SECONDS
    return lambda: time.thread_time() > worked or time.monotonic() > waited


def _random_episode(
    envs: GameBatch,
    seed: int,
    change_rate: float,
    rng: np.random.Generator,
    is_late: Callable[[], bool],
    acted: np.ndarray,
) -> np.ndarray:
    """The episode's [rounds, agents] rewards. Each agent's decisions are added to `acted`."""
    rounds, has_acted = [np.zeros(len(acted))], np.zeros(len(acted), bool)
    # Each agent takes the legal option that it likes best.
    likings = [rng.uniform(-1, 1, (g.num_agents, g.decoder.num_outputs)) for g in envs.groups]
    envs.reset([seed])
    while len(rounds) <= _LONGEST_EPISODE:
        acting = envs.acting[:, 0]
        if (has_acted & acting).any() or not acting.any():
            rounds.append(np.zeros(len(acted)))
            has_acted[:] = False
        has_acted |= acting
        acted += acting
        for (places, _, decoder, inputs, _, values), own in zip(envs.groups, likings, strict=True):
            changes = acting[places] & (rng.random(len(own)) < change_rate)
            own[changes] = rng.uniform(-1, 1, own[changes].shape)
            values[:] = decoder.to_values(decoder.best_decisions(own, inputs.masks))
        envs.step()
        rounds[-1] += envs.rewards[:, 0]
        if envs.finished or is_late():
            break
    return np.array(rounds)


def relations_in(fresh: list[np.ndarray], steady: list[np.ndarray]) -> Relations:
    """Each array is the [2, rounds, agents] rewards of two episodes with one seed.

    In the `steady` ones the agents kept to their choices, so each is a single block.
    """
    agents, varied, scores = fresh[0].shape[2], np.zeros(fresh[0].shape[2], np.int64), []
    for pairs, size in ((fresh, _BLOCK), (steady, _LONGEST_EPISODE + 1)):
        if not pairs:
            continue
        differences = [(pair[0] - pair[1]).round(9) for pair in pairs]
        blocks = [each[at : at + size] for each in differences for at in range(0, len(each), size)]
        returns = [each.sum(axis=0, keepdims=True).round(9) for each in differences]
        # Signs show a small effect that is always there, and sizes a large one that is rare.
        scores += [_agreement(map(np.sign, blocks)), _agreement(blocks), _agreement(returns)]
        varied += np.sum([block.any(axis=0) for block in blocks], axis=0)
    # Four standard errors, since this is asked many times, and more among many agents.
    needed = math.sqrt(4**2 + 2 * math.log(max(agents * (agents - 1) // 2, 1)))
    rivals = np.min(scores, axis=0) < -needed
    allies = (np.max(scores, axis=0) > needed) & ~rivals
    rewards = np.concatenate(fresh + steady, axis=1).reshape(-1, agents).round(9) + 0.0
    kinds = np.unique(rewards, axis=1, return_inverse=True)[1].ravel()
    return Relations(allies, rivals, kinds[:, None] == kinds, varied)


def _agreement(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """For each pair of agents, the sum of their products in all blocks, in standard errors."""
    total = squares = np.zeros(())
    for block in blocks:
        products = block.T @ block
        total, squares = total + products, squares + products**2
    scores: np.ndarray = total / np.sqrt(np.where(squares > 0, squares, 1))
    return scores
