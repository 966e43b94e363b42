"""The updates of Sutton and Barto (2018), chapters 4 and 6. Tables are [states, actions]."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from rollyard.kernels import kernel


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


class Step(NamedTuple):
    """The latest step of each env. The last two are read only where it was truncated."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_transition: np.ndarray
    states: np.ndarray  # after any reset
    masks: np.ndarray
    final_states: np.ndarray
    final_masks: np.ndarray


@kernel
def epsilon_greedy(values: np.ndarray, mask: np.ndarray, epsilon: float, uniform: float) -> int:
    """One allowed action, for a number between 0 and 1. Ties are broken at random."""
    best = highest(values, mask)
    allowed = ties = choice = 0
    for action in range(len(values)):
        allowed += mask[action]
        ties += mask[action] and values[action] == best
    below = 0.0
    for action in range(len(values)):
        if mask[action] and below <= uniform:
            choice = action
            below += epsilon / allowed + ((1 - epsilon) / ties if values[action] == best else 0.0)
    return choice


@kernel
def highest(values: np.ndarray, mask: np.ndarray) -> float:
    best = -np.inf
    for action in range(len(values)):
        if mask[action]:
            best = max(best, values[action])
    return best


@kernel
def learn_and_choose(
    table: np.ndarray,
    states: np.ndarray,
    actions: np.ndarray,
    step: Step,
    uniforms: np.ndarray,
    lr: float,
    gamma: float,
    epsilon: float,
    is_sarsa: bool,
) -> float:
    """Learn from what `actions` did in `states`, and replace both with the next ones.

    SARSA bootstraps from the action that it takes next, and Q-learning from the best one.
    `uniforms` is [envs, 2]. Returns the sum of the squared TD errors.
    """
    squares = 0.0
    for env in range(len(states)):
        values, mask = table[step.states[env]], step.masks[env]
        following = chosen = epsilon_greedy(values, mask, epsilon, uniforms[env, 0])
        if step.truncated[env]:  # a time limit is no termination, so the final state has its value
            values, mask = table[step.final_states[env]], step.final_masks[env]
            following = epsilon_greedy(values, mask, epsilon, uniforms[env, 1])
        if step.is_transition[env]:
            later = values[following] if is_sarsa else highest(values, mask)
            target = step.rewards[env] + (0.0 if step.terminated[env] else gamma * later)
            error = target - table[states[env], actions[env]]
            table[states[env], actions[env]] += lr * error
            squares += error * error
        states[env], actions[env] = step.states[env], chosen
    return squares
