"""How a rollout is cut into minibatches. Row t * envs + e is env e's step t."""

import numpy as np


def minibatch_bounds(rows: int, minibatch_size: int, rows_in_all: int | None = None) -> np.ndarray:
    """The bounds of near-equal minibatches of at most `minibatch_size`, with no small remainder.

    With several learners, each has its `rows` and takes a part of every minibatch.
    """
    count = -(-(rows_in_all or rows) // minibatch_size)
    return np.arange(count + 1) * rows // count


def sequence_starts(lengths: np.ndarray, longest: int) -> np.ndarray:
    """[time, env]: true at the rollout's first step and every `longest` steps of an episode."""
    starts: np.ndarray = (lengths - 1) % longest == 0
    starts[0] = True
    return starts


def shuffled_rows(
    rng: np.random.Generator, is_transition: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """The rows of [time, env] that are transitions, shuffled with each sequence kept whole."""
    if starts.all() or not is_transition.any():
        return rng.permutation(np.flatnonzero(is_transition))
    env, time = is_transition.T.nonzero()
    sequence = starts[time, env].cumsum()
    ranks = rng.permutation(sequence[-1] + 1)[sequence]
    rows: np.ndarray = (time * is_transition.shape[1] + env)[np.argsort(ranks, kind="stable")]
    return rows
