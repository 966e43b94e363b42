"""The searched positions that the networks learn from."""

from typing import Any, NamedTuple

import numpy as np

from rollyard.kernels import kernel


class Steps(NamedTuple):
    """Positions, what the search made of each, and the move that followed."""

    features: np.ndarray
    policies: np.ndarray
    values: np.ndarray  # the search's
    actions: np.ndarray
    rewards: np.ndarray
    signs: np.ndarray  # as in `Moved`
    is_cut: np.ndarray  # the episode stopped after this move without having ended
    is_random: np.ndarray  # the move was not the search's
    is_transition: np.ndarray  # false where a vector env spent the step on a reset


class ReplaySample(NamedTuple):
    """Consecutive steps of some games. Arrays are [steps, games, ...]."""

    steps: Steps
    returns: np.ndarray
    exists: np.ndarray  # false from where the episode or the buffer has ended


class Replay:
    """A ring of [time, env, ...] arrays."""

    def __init__(self, length: int, envs: int, features: int, actions: int) -> None:
        shape = length, envs
        self._steps = Steps(
            np.zeros((*shape, features), np.float32),
            np.zeros((*shape, actions), np.float32),
            np.zeros(shape, np.float32),
            np.zeros(shape, np.int64),
            *np.zeros((2, *shape), np.float32),
            *np.zeros((3, *shape), bool),
        )
        self._returns = np.zeros(shape, np.float32)
        self._length, self._added = length, 0
        self._usable = np.zeros(0, np.int64)

    def add(self, step: Steps) -> None:
        """One step of each env."""
        for column, part in zip(self._steps, step, strict=True):
            column[self._added % self._length] = part
        self._added += 1

    def cut_episodes(self) -> None:
        """The next steps will be of new episodes."""
        newest = (self._added - 1) % self._length
        self._steps.is_cut[newest] = self._steps.signs[newest] != 0

    def prepare(self, gamma: float, td_lambda: float) -> bool:
        """Call this between adding and sampling. Returns whether there is anything to sample."""
        steps = self._steps
        trusted = ~steps.is_cut & ~steps.is_random
        arrays = steps.rewards, steps.signs, steps.values, trusted, self._returns
        lambda_returns(*arrays, self._added, gamma, td_lambda)
        self._usable = np.flatnonzero(steps.is_transition)
        return len(self._usable) > 0

    def sample(self, rng: np.random.Generator, size: int, length: int) -> ReplaySample:
        places, envs = np.divmod(rng.choice(self._usable, size), self._returns.shape[1])
        ahead = np.arange(length)[:, None]
        rows = (places + ahead) % self._length, envs
        steps = Steps._make(column[rows] for column in self._steps)
        exists = ahead <= (self._added - 1 - places) % self._length
        exists[1:] &= np.logical_and.accumulate((steps.signs != 0) & ~steps.is_cut)[:-1]
        return ReplaySample(steps, self._returns[rows], exists)

    def get_state(self) -> dict[str, Any]:
        return {"added": self._added, "steps": [column[: self._added] for column in self._steps]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        for column, saved in zip(self._steps, state["steps"], strict=True):
            column[: len(saved)] = saved


@kernel
def lambda_returns(
    rewards: np.ndarray,
    signs: np.ndarray,
    values: np.ndarray,
    trusted: np.ndarray,
    returns: np.ndarray,
    added: int,
    gamma: float,
    td_lambda: float,
) -> None:
    """Fill `returns`: G[t] = r[t] + gamma * sign[t] * mix of the next value and G[t + 1].

    Where the move is not `trusted` or what follows it is unknown, G is the search's own value.
    """
    length, envs = rewards.shape
    for time in range(added - 1, max(added - length, 0) - 1, -1):
        now, then = time % length, (time + 1) % length
        for env in range(envs):
            if not trusted[now, env] or (time == added - 1 and signs[now, env]):
                returns[now, env] = values[now, env]
            else:
                later = (1 - td_lambda) * values[then, env] + td_lambda * returns[then, env]
                returns[now, env] = rewards[now, env] + gamma * signs[now, env] * later
