"""Fixed scales for observations and rewards, for algorithms that keep no running statistics.

They are measured once, so that what a replay buffer holds never goes stale.
"""

from typing import NamedTuple

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.observations import ObservationEncoder
from rollyard.environment.seeds import Draws, Episodes, episode_seeds, generator


class Scales(NamedTuple):
    mean: np.ndarray  # [features], float32
    std: np.ndarray
    reward: float

    def standardize(self, features: np.ndarray) -> np.ndarray:
        standardized: np.ndarray = (features - self.mean) / self.std
        return standardized

    def only(self, observations: bool, rewards: bool) -> "Scales":
        mean, std = self[:2] if observations else (np.zeros_like(self.mean), np.ones_like(self.std))
        return Scales(mean, std, self.reward if rewards else 1.0)


def scales_of(
    encoder: ObservationEncoder,
    features: np.ndarray,
    rewards: np.ndarray,
    ended: np.ndarray,
    gamma: float,
) -> Scales:
    """Of steps in order. As for PPO, the reward's is the root mean square of discounted sums."""
    mean, std = features.mean(0, np.float64), features.std(0, np.float64)
    measured = encoder.measured()
    varies = measured & (std > np.maximum(1e-7 * np.abs(mean), 1e-30))
    squares = total = 0.0
    for reward, is_last in zip(rewards.tolist(), ended.tolist(), strict=True):
        total = gamma * total + reward
        squares += total * total
        total *= not is_last
    return Scales(
        np.where(measured, mean, 0).astype(np.float32),
        np.where(varies, std, 1).astype(np.float32),
        (squares / len(rewards)) ** 0.5 or 1.0,
    )


def scales_at_random(envs: EnvBatch, seed: int, steps: int, gamma: float) -> Scales:
    """From `steps` random steps of each env."""
    envs.reset(episode_seeds(seed, Episodes.TRAINING, range(-envs.size, 0)))
    rng, seen = generator(seed, Draws.SCALES), []
    for _ in range(steps):
        features = envs.inputs.features.copy()
        envs.step(envs.random_values(rng))
        seen.append((features, envs.rewards.copy(), envs.terminated | envs.truncated))
    features, rewards, ended = (np.stack(column, axis=1) for column in zip(*seen, strict=True))
    ended[:, -1] = True
    return scales_of(envs.encoder, np.concatenate(features), rewards.ravel(), ended.ravel(), gamma)
