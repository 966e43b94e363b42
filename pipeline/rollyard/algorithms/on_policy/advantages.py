"""Generalised advantage estimation (Schulman et al., 2016, arXiv:1506.02438)."""

from collections.abc import Callable

import numpy as np

from rollyard.kernels import kernel_that_allocates

# Adds up an array of sums over the learners that share a batch.
Total = Callable[[np.ndarray], np.ndarray]


@kernel_that_allocates
def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """A[t] = error[t] + gamma * lambda * A[t + 1] within an episode. All arrays are [time, env].

    `next_values[t]` is the value of the observation that step t led to: at a time limit that is
    the episode's final observation, not the reset one. After a termination it counts for nothing.
    """
    steps, envs = rewards.shape
    advantages = np.empty((steps, envs), np.float32)
    for env in range(envs):
        advantage = 0.0
        for t in range(steps - 1, -1, -1):
            if terminated[t, env] or truncated[t, env]:
                advantage = 0.0
            future = 0.0 if terminated[t, env] else next_values[t, env]
            error = rewards[t, env] + gamma * future - values[t, env]
            advantage = error + gamma * gae_lambda * advantage
            advantages[t, env] = advantage
    return advantages


def rewards_to_go(rewards: np.ndarray, ended: np.ndarray, gamma: float) -> np.ndarray:
    """REINFORCE's returns (Williams, 1992): up to the end of the episode, or of the rollout."""
    returns, later = np.empty(rewards.shape, np.float32), np.zeros(rewards.shape[1])
    for t in reversed(range(len(rewards))):
        returns[t] = later = rewards[t] + gamma * later * ~ended[t]
    return returns


def mean_over_envs(returns: np.ndarray, is_transition: np.ndarray, total: Total) -> np.ndarray:
    """REINFORCE's baseline, [time, 1]. It also cancels the bias of returns cut off by a rollout."""
    sums, counts = total(np.stack([(returns * is_transition).sum(1), is_transition.sum(1)]))
    means: np.ndarray = sums / np.maximum(counts, 1)
    return means[:, None].astype(np.float32)


def is_dense(rewards: np.ndarray, is_transition: np.ndarray, total: Total) -> bool:
    """Whether the reward changes from one step to the next at least one time in twenty.

    With sparse rewards, such as -1 per step until a goal, an optimistic initial critic drives
    exploration of unseen states, and correcting its level would stop that exploration.
    """
    changes = (rewards[1:] != rewards[:-1]) & is_transition[1:] & is_transition[:-1]
    changed, steps = total(np.array([np.count_nonzero(changes), np.count_nonzero(is_transition)]))
    return bool(changed > 0.05 * steps)


def level_error(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    total: Total,
) -> float:
    """The constant to add to every value so that the mean TD error is zero.

    Bootstrapping raises a critic's level only by about 1 - gamma of the gap per step looked ahead.
    Until it is right, a reward that every step earns swamps the part that depends on the action.
    The floor keeps noise from being multiplied by more than a hundred when gamma is close to one.
    """
    discounts = gamma * ~terminated
    errors = rewards + discounts * next_values - values
    error, discount, steps = total(np.array([errors.sum(), discounts.sum(), len(errors)]))
    return float(error / steps / max(1 - discount / steps, 0.01))


def explained_variance(error_variance: float, target_variance: float) -> float:
    """1 for a perfect critic, 0 for one no better than a constant; NaN if nothing varies."""
    return 1 - error_variance / target_variance if target_variance > 0 else float("nan")
