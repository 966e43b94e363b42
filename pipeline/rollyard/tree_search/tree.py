"""Gumbel tree search in many games at once (Danihelka et al., 2022, "Policy improvement by
planning with Gumbel").

A simulation walks down each game's tree, asks the model for the position that it has reached, and
adds the value there to the nodes above. At the root, a few sampled actions compete in rounds, and
each round drops the worse half. That improves on the network's policy even with two simulations.

A value belongs to the player who moves at its node. So an edge's discount is negative where the
turn passes to the rival, and zero where the game ends.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollyard.kernels import kernel, specialize

# The best action's logit gains (50 + the most visits) / 10 over the worst one's.
_VISIT_OFFSET, _VALUE_SCALE = 50, 0.1
# In units of a typical reward. Where all actions are nearly as good, noise must not rank them.
_LEAST_RANGE = 0.5
# The root's logits shrink by this. Otherwise each generation would sharpen the last one's policy,
# until self-play knew only one line and no search could overrule the network.
PRIOR_WEIGHT = 0.7


class Nodes(NamedTuple):
    """A position in each game, and the edge that led to it. All are float32."""

    logits: np.ndarray  # [games, actions], and -inf for an illegal one
    values: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray


# From a number for the new nodes, and each game's parent node and action. Where the action is -1,
# the parent has ended its game, and that row of the answer is not read.
Expand = Callable[[int, np.ndarray, np.ndarray], Nodes]


class Searched(NamedTuple):
    actions: np.ndarray
    policies: np.ndarray  # [games, actions]: the improved policy, which the network learns
    values: np.ndarray  # of the root, under that policy


class Tree(NamedTuple):
    """Node 0 is the root, and simulation i makes node i."""

    # [games, nodes, actions]
    logits: np.ndarray
    priors: np.ndarray
    children: np.ndarray  # 0 for none
    # [games, nodes]
    parents: np.ndarray
    visits: np.ndarray
    values: np.ndarray  # the network's
    totals: np.ndarray  # of the returns of all visits
    rewards: np.ndarray
    discounts: np.ndarray
    # The rounds at the root.
    gumbel: np.ndarray  # [games, actions]
    contenders: np.ndarray  # [games, actions]
    goals: np.ndarray  # [games]: the visits that each contender has when this round is over
    round_sizes: np.ndarray  # [games]: the simulations in a round
    # Scratch, [actions].
    q: np.ndarray
    improved: np.ndarray

    @classmethod
    def blank(cls, gumbel: np.ndarray, nodes: int) -> "Tree":
        games, actions = gumbel.shape
        edge_shape, node_shape = (games, nodes, actions), (games, nodes)
        return cls(
            logits=np.empty(edge_shape, np.float32),
            priors=np.empty(edge_shape, np.float32),
            children=np.zeros(edge_shape, np.int32),
            parents=np.zeros(node_shape, np.int32),
            visits=np.zeros(node_shape, np.int32),
            values=np.zeros(node_shape, np.float32),
            totals=np.zeros(node_shape, np.float32),
            rewards=np.zeros(node_shape, np.float32),
            discounts=np.zeros(node_shape, np.float32),
            gumbel=np.ascontiguousarray(gumbel, np.float32),
            contenders=np.zeros((games, actions), bool),
            goals=np.zeros(games, np.int32),
            round_sizes=np.zeros(games, np.int32),
            q=np.zeros(actions, np.float32),
            improved=np.zeros(actions, np.float32),
        )


def search(
    logits: np.ndarray,
    values: np.ndarray,
    expand: Expand,
    simulations: int,
    considered: int,
    gumbel: np.ndarray,
) -> Searched:
    """From the roots' `logits` and `values`. With `gumbel` noise of zero, it plays its best."""
    tree, (descend, attach, conclude) = Tree.blank(gumbel, simulations + 1), _kernels()
    parents, actions = np.zeros((2, len(values)), np.int64)
    root = Nodes(PRIOR_WEIGHT * logits, values, np.zeros_like(values), np.ones_like(values))
    attach(tree, 0, parents, actions, *_in_order(root))
    for node in range(1, simulations + 1):
        descend(tree, considered, parents, actions)
        attach(tree, node, parents, actions, *_in_order(expand(node, parents, actions)))
    policies, root_values = np.empty(gumbel.shape, np.float32), np.empty(len(values), np.float32)
    conclude(tree, actions, policies, root_values)
    return Searched(actions, policies, root_values)


def _in_order(nodes: Nodes) -> list[np.ndarray]:
    return [np.ascontiguousarray(part, np.float32) for part in nodes]


@functools.cache
def _kernels() -> tuple[Any, Any, Any]:
    table, floats, ints = np.zeros((1, 1), np.float32), np.zeros(1, np.float32), np.zeros(1, int)
    tree = Tree.blank(table, 1)
    return (
        specialize(_descend, tree, 1, ints, ints),
        specialize(_attach, tree, 1, ints, ints, table, floats, floats, floats),
        specialize(_conclude, tree, ints, table, floats),
    )


@kernel
def _descend(tree: Tree, considered: int, parents: np.ndarray, actions: np.ndarray) -> None:
    """Find the edge that each game's next simulation adds."""
    for game in range(len(parents)):
        node, action = 0, _next_contender(tree, game, considered)
        while action >= 0 and tree.children[game, node, action]:
            node = tree.children[game, node, action]
            action = _least_tried(tree, game, node) if tree.discounts[game, node] else -1
        parents[game], actions[game] = node, action


@kernel
def _attach(
    tree: Tree,
    new: int,
    parents: np.ndarray,
    actions: np.ndarray,
    logits: np.ndarray,
    values: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
) -> None:
    """Add each game's node, and back its value up to the root."""
    for game in range(len(parents)):
        node, value = parents[game], np.float32(0)
        if actions[game] >= 0:
            if new:
                tree.children[game, node, actions[game]] = new
            tree.parents[game, new], node, value = node, new, values[game]
            tree.values[game, new] = value
            tree.rewards[game, new], tree.discounts[game, new] = rewards[game], discounts[game]
            for action in range(logits.shape[1]):
                tree.logits[game, new, action] = tree.priors[game, new, action] = logits[
                    game, action
                ]
            _softmax(tree.priors[game, new])
        while True:
            tree.visits[game, node] += 1
            tree.totals[game, node] += value
            if node == 0:
                break
            value = tree.rewards[game, node] + tree.discounts[game, node] * value
            node = tree.parents[game, node]


@kernel
def _conclude(tree: Tree, actions: np.ndarray, policies: np.ndarray, values: np.ndarray) -> None:
    for game in range(len(actions)):
        _improve(tree, game, 0)
        best, highest = 0, -math.inf
        for action in range(policies.shape[1]):
            score = tree.gumbel[game, action] + tree.improved[action]
            if (tree.contenders[game, action] or not tree.goals[game]) and score > highest:
                best, highest = action, score
        _softmax(tree.improved)
        actions[game], values[game] = best, 0
        for action in range(policies.shape[1]):
            policies[game, action] = tree.improved[action]
            values[game] += tree.improved[action] * tree.q[action]


@kernel
def _next_contender(tree: Tree, game: int, considered: int) -> int:
    """Sequential halving: the contenders take turns, and each round drops the worse half."""
    contenders, simulations = tree.contenders[game], tree.visits.shape[1] - 1
    if tree.goals[game] == 0:
        for action in range(len(contenders)):
            contenders[action] = tree.logits[game, 0, action] > -math.inf
        count = _keep_best(tree, game, min(considered, simulations))
        tree.round_sizes[game] = simulations // max(math.ceil(math.log2(count)), 1)
        tree.goals[game] = max(tree.round_sizes[game] // count, 1)
    while True:
        count, chosen, fewest = 0, -1, tree.goals[game]
        for action in range(len(contenders)):
            count += contenders[action]
            visits = _visits(tree, game, 0, action)
            if contenders[action] and visits < fewest:
                chosen, fewest = action, visits
        if chosen >= 0:
            return chosen
        count = _keep_best(tree, game, max((count + 1) // 2, 2))
        tree.goals[game] += max(tree.round_sizes[game] // count, 1)


@kernel
def _keep_best(tree: Tree, game: int, most: int) -> int:
    """Drop all but that many contenders. Returns how many are left."""
    contenders, scores, count = tree.contenders[game], tree.improved, 0
    _improve(tree, game, 0)
    for action in range(len(scores)):
        scores[action] = (
            scores[action] + tree.gumbel[game, action] if contenders[action] else -np.inf
        )
        contenders[action] = False
    while count < most:
        best = 0
        for action in range(len(scores)):
            if scores[action] > scores[best]:
                best = action
        if count and scores[best] == -np.inf:
            break
        contenders[best], scores[best], count = True, -np.inf, count + 1
    return count


@kernel
def _least_tried(tree: Tree, game: int, node: int) -> int:
    """Below the root: the action whose share of visits is furthest under the improved policy."""
    _improve(tree, game, node)
    _softmax(tree.improved)
    best, widest = 0, -math.inf
    for action in range(len(tree.improved)):
        gap = tree.improved[action] - _visits(tree, game, node, action) / tree.visits[game, node]
        if gap > widest and tree.logits[game, node, action] > -math.inf:
            best, widest = action, gap
    return best


@kernel
def _improve(tree: Tree, game: int, node: int) -> None:
    """Fill `q` with the action values, and `improved` with the logits that they raise.

    An action that has not been tried is worth a mix of the network's value and the tried ones'.
    """
    q, logits = tree.q, tree.logits[game, node]
    weighted, weight, most_visits = 0.0, 0.0, 0
    low, high = math.inf, -math.inf
    for action in range(len(q)):
        child = tree.children[game, node, action]
        if child:
            mean = tree.totals[game, child] / tree.visits[game, child]
            q[action] = tree.rewards[game, child] + tree.discounts[game, child] * mean
            prior = max(tree.priors[game, node, action], 1e-20)
            weighted, weight = weighted + prior * q[action], weight + prior
            most_visits = max(most_visits, tree.visits[game, child])
    mixed, visits = tree.values[game, node], tree.visits[game, node]
    if most_visits:
        mixed = (mixed + (visits - 1) * weighted / weight) / visits
    for action in range(len(q)):
        if not tree.children[game, node, action]:
            q[action] = mixed
        if logits[action] > -math.inf:
            low, high = min(low, q[action]), max(high, q[action])
    gain = (_VISIT_OFFSET + most_visits) * _VALUE_SCALE / max(high - low, _LEAST_RANGE)
    for action in range(len(q)):
        tree.improved[action] = logits[action] + gain * (q[action] - low)


@kernel
def _visits(tree: Tree, game: int, node: int, action: int) -> int:
    child = tree.children[game, node, action]
    return int(tree.visits[game, child]) if child else 0


@kernel
def _softmax(scores: np.ndarray) -> None:
    highest, total = scores[0], np.float32(0)
    for score in scores:
        highest = max(highest, score)
    for i in range(len(scores)):
        scores[i] = np.exp(scores[i] - highest)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total
