"""The compiled search against a plain one, and the games that it looks ahead in."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from pettingzoo.classic import connect_four_v3, tictactoe_v3
from scipy.special import softmax

from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.tree_search.rules import CompiledRules, CopiedRules, compiled_version, read, rules_at
from rollyard.tree_search.tree import PRIOR_WEIGHT, Nodes, search

ACTIONS = 6


def position(game, path):
    """A random game in which a turn may repeat, as a row of `Nodes`."""
    rng = np.random.default_rng([game, len(path), *path])
    logits = np.where(rng.random(ACTIONS) < 0.3, -np.inf, rng.normal(size=ACTIONS))
    logits[rng.integers(ACTIONS)] = 0
    return logits, rng.normal(), rng.normal() / 3, rng.choice([-0.9, -0.9, 0.9, 0])


@dataclass
class Node:
    logits: np.ndarray
    value: float
    reward: float = 0.0
    discount: float = 1.0
    returns: list = field(default_factory=list)
    children: dict = field(default_factory=dict)

    def counts(self):
        return np.array(
            [len(self.children[a].returns) if a in self.children else 0 for a in range(ACTIONS)]
        )

    def improved(self):
        """The logits and the completed action values, as in the paper's appendix D."""
        tried = {a: c.reward + c.discount * np.mean(c.returns) for a, c in self.children.items()}
        mixed, counts = self.value, self.counts()
        if tried:
            mean = np.average(list(tried.values()), weights=softmax(self.logits)[list(tried)])
            mixed = (self.value + counts.sum() * mean) / (1 + counts.sum())
        q = np.array([tried.get(action, mixed) for action in range(ACTIONS)])
        spread = max(np.ptp(q[np.isfinite(self.logits)]), 0.5)
        return self.logits + (50 + counts.max()) * 0.1 * q / spread, q

    def visit(self, game, path, action=None):
        if not self.discount:
            later = 0.0 if self.returns else self.value
        elif not self.returns:
            later = self.value
        else:
            if action is None:
                gaps = softmax(self.improved()[0]) - self.counts() / (1 + self.counts().sum())
                action = int(np.where(np.isfinite(self.logits), gaps, -np.inf).argmax())
            path = (*path, action)
            later = self.children.setdefault(action, Node(*position(game, path))).visit(game, path)
        self.returns.append(later)
        return self.reward + self.discount * later


def plain_search(game, simulations, considered, gumbel):
    logits, value, *_ = position(game, ())
    root = Node(PRIOR_WEIGHT * logits, value, returns=[value])

    def best(actions, count):
        scores = gumbel + root.improved()[0]
        return sorted(sorted(actions, key=lambda action: -scores[action])[:count])

    contenders = best(np.flatnonzero(np.isfinite(logits)).tolist(), min(considered, simulations))
    round_size, left = simulations // max(math.ceil(math.log2(len(contenders))), 1), simulations
    while left:
        for action in (contenders * max(round_size // len(contenders), 1))[:left]:
            root.visit(game, (), action)
            left -= 1
        if left:
            contenders = best(contenders, max(math.ceil(len(contenders) / 2), 2))
    improved, q = root.improved()
    return best(contenders, 1)[0], softmax(improved), softmax(improved) @ q


@pytest.mark.parametrize(("simulations", "considered"), [(0, 4), (2, 16), (7, 3), (40, 16)])
def test_it_finds_what_a_plain_search_finds(simulations, considered):
    games = range(24)
    paths, gumbel = [{0: ()} for _ in games], np.random.default_rng(0).gumbel(size=(24, ACTIONS))

    def nodes_at(node):
        columns = zip(*(position(game, paths[game][node]) for game in games), strict=True)
        return Nodes(*map(np.array, columns))

    def expand(node, parents, actions):
        for game in games:
            paths[game][node] = (*paths[game][parents[game]], max(actions[game], 0))
        return nodes_at(node)

    found = search(*nodes_at(0)[:2], expand, simulations, considered, gumbel)
    if not simulations:
        assert (found.actions == (PRIOR_WEIGHT * nodes_at(0).logits + gumbel).argmax(axis=1)).all()
        return
    for game in games:
        action, policy, value = plain_search(game, simulations, considered, gumbel[game])
        assert found.actions[game] == action
        np.testing.assert_allclose(found.policies[game], policy, atol=1e-3)
        assert found.values[game] == pytest.approx(value, abs=1e-3)


def coders_of(env):
    agent = env.possible_agents[0]
    return ObservationEncoder(env.observation_space(agent)), ActionDecoder(env.action_space(agent))


@pytest.mark.parametrize("module", [tictactoe_v3, connect_four_v3])
def test_a_twin_plays_as_pettingzoos_game_does(module):
    env, rng, results = module.env(), np.random.default_rng(0), set()
    twin = compiled_version(env)
    for _ in range(40):
        env.reset()
        twin.reset()
        while not env.last()[2]:
            theirs, ours = env.last()[0], twin.last()[0]
            assert all(np.array_equal(theirs[key], ours[key]) for key in theirs)
            action = rng.choice(np.flatnonzero(theirs["action_mask"]))
            env.step(action)
            twin.step(action)
        assert twin.last()[1:3] == env.last()[1:3]
        results.add(env.rewards[env.possible_agents[0]])
    assert results >= {-1, 1}


def searched_without_a_network(env, rules, simulations):
    encoder, decoder = coders_of(env)
    read(env, encoder, decoder, (seen := encoder.blank(1, decoder.num_options)).at(0))

    def expand(node, parents, actions):
        inputs, rewards, signs = rules.move(node, parents, actions)
        return Nodes(np.where(inputs.masks, 0, -np.inf), np.zeros(1), rewards, signs)

    logits = np.where(seen.masks, 0, -np.inf)
    return search(logits, np.zeros(1), expand, simulations, 16, np.zeros(logits.shape))


@pytest.mark.parametrize(
    ("moves", "best", "value"),
    [([0, 6, 0, 6, 0, 6], 0, 1), ([3, 0, 3, 0, 3], 3, 0)],
    ids=["it wins", "it blocks"],
)
def test_the_twin_and_copies_find_the_move_and_leave_the_env_alone(moves, best, value):
    (env := connect_four_v3.env()).reset()
    for move in moves:
        env.step(move)
    board, compiled = list(env.unwrapped.board), rules_at([env], *coders_of(env))
    assert isinstance(compiled, CompiledRules)
    ours, copied = (
        searched_without_a_network(env, rules, 200)
        for rules in (compiled, CopiedRules([env], *coders_of(env)))
    )
    assert ours.actions[0] == copied.actions[0] == best
    assert ours.values[0] == pytest.approx(value, abs=0.2)
    np.testing.assert_allclose(ours.policies, copied.policies, atol=1e-6)
    assert env.unwrapped.board == board
