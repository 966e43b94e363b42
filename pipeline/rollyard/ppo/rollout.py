"""The experience of one round of sampling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollyard.environment.batch import EnvBatch


class Rollout(NamedTuple):
    """[time, env, ...] arrays. Every row is a real transition."""

    observations: np.ndarray  # [time + 1, env, features]: the last row is for bootstrapping
    decisions: np.ndarray  # [time, env, actions]
    log_probs: np.ndarray
    rewards: np.ndarray  # as the env gave them
    terminated: np.ndarray
    truncated: np.ndarray  # never set together with `terminated`
    # Sums over the episode so far, this step included. They outlast a rollout.
    returns: np.ndarray
    discounted_returns: np.ndarray
    lengths: np.ndarray
    final_observations: np.ndarray  # [truncations, features], in the order of `truncated`

    @classmethod
    def blank(cls, envs: EnvBatch, steps: int) -> "Rollout":
        """With room for a truncation at every step; memory that is not written is not used."""
        shape, features = (steps, envs.size), envs.encoder.size
        return cls(
            np.empty((steps + 1, envs.size, features), np.float32),
            np.empty((*shape, envs.decoder.size), np.float32),
            np.empty(shape, np.float32),
            np.empty(shape),
            np.empty(shape, bool),
            np.empty(shape, bool),
            np.empty(shape),
            np.empty(shape),
            np.empty(shape, np.int64),
            np.empty((steps * envs.size, features), np.float32),
        )

    @classmethod
    def side_by_side(cls, parts: Sequence["Rollout"]) -> "Rollout":
        """The rollouts of several env runners as one."""
        if len(parts) == 1:
            return parts[0]
        *dense, finals = zip(*parts, strict=True)
        times = np.concatenate([part.truncated.nonzero()[0] for part in parts])
        in_order = np.concatenate(finals)[np.argsort(times, kind="stable")]
        return cls._make([*(np.concatenate(arrays, axis=1) for arrays in dense), in_order])

    @property
    def env_steps(self) -> int:
        return self.rewards.size

    def finished_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Their returns and lengths, in the order that they ended."""
        ended = self.terminated | self.truncated
        return self.returns[ended], self.lengths[ended]
