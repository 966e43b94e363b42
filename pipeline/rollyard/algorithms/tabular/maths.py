"""The updates of Sutton and Barto (2018), chapters 4 and 6. Tables are [states, actions]."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from rollyard.kernels import kernel_that_allocates


class Model(NamedTuple):
    """`going_on` is [states * actions, states]: the probability of each next state, unless it ends.

    `rewards` is the table of expected ones, with minus infinity for an action that is not there.
    """

    going_on: sparse.csr_array
    rewards: np.ndarray


def action_values(model: Model, state_values: np.ndarray, gamma: float) -> np.ndarray:
    """One Bellman backup. Value iteration repeats it on the best action's values."""
    later = (model.going_on @ state_values).reshape(model.rewards.shape)
    values: np.ndarray = model.rewards + gamma * later
    return values


def policy_values(model: Model, actions: np.ndarray, gamma: float) -> np.ndarray:
    """Exactly what each state is worth under `actions`: the solution of v = r + gamma P v."""
    states, options = model.rewards.shape
    rows = np.arange(states) * options + actions
    system = sparse.eye_array(states) - gamma * model.going_on[rows]
    return np.atleast_1d(spsolve(system.tocsc(), model.rewards.ravel()[rows]))


def epsilon_greedy(
    values: np.ndarray, masks: np.ndarray, epsilon: float, rng: np.random.Generator
) -> np.ndarray:
    """One allowed action for each row of `values`. Ties are broken at random."""
    allowed = np.where(masks, values, -np.inf)
    explores = rng.random((len(values), 1)) < epsilon
    candidates = np.where(explores, masks, allowed == allowed.max(axis=1, keepdims=True))
    actions: np.ndarray = (candidates * (1 + rng.random(values.shape))).argmax(axis=1)
    return actions


@kernel_that_allocates
def learn_from_steps(
    table: np.ndarray,
    lr: float,
    states: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    next_states: np.ndarray,
    next_actions: np.ndarray,
) -> float:
    """Update one step at a time, since two envs may share a state. Returns the squared TD error.

    SARSA's `next_actions` are those that will be taken, and Q-learning's the best ones.
    """
    squares = 0.0
    for step in range(len(states)):
        target = rewards[step] + discounts[step] * table[next_states[step], next_actions[step]]
        error = target - table[states[step], actions[step]]
        table[states[step], actions[step]] += lr * error
        squares += error * error
    return squares
