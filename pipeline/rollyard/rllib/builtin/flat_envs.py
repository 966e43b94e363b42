"""A batch of envs as RLlib's own runner takes it: a vector env with flat, scaled spaces.

The scales are measured once, so that what a replay buffer holds never goes stale.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollyard.core.errors import RunError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.batch.vector import VectorBatch
from rollyard.environment.report import EnvReport, Episode, EpisodeSums
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.pictures import CHANNELS, SIDE, square_pictures
from rollyard.nn.normalizers import RunningMoments
from rollyard.seeds import Draws, Episodes, episode_seeds, generator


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
    """The steps are in order. As in PPO, the discounted return sets the reward's scale."""
    mean, std = RunningMoments.of(features).normalizer(encoder.measured())
    squares = total = 0.0
    for reward, is_last in zip(rewards.tolist(), ended.tolist(), strict=True):
        total = gamma * total + reward
        squares += total * total
        if is_last:
            total = 0.0
    return Scales(mean, std, (squares / len(rewards)) ** 0.5 or 1.0)


def scales_at_random(envs: EnvBatch, seed: int, steps: int, gamma: float) -> Scales:
    """Measure the scales on `steps` random steps of each env."""
    envs.reset(episode_seeds(seed, Episodes.TRAINING, range(-envs.size, 0)))
    rng, seen = generator(seed, Draws.SCALES), []
    for _ in range(steps):
        features = envs.inputs.features.copy()
        envs.step(envs.random_values(rng))
        seen.append((features, envs.rewards.copy(), envs.terminated | envs.truncated))
    features, rewards, ended = (np.stack(column, axis=1) for column in zip(*seen, strict=True))
    ended[:, -1] = True
    return scales_of(envs.encoder, np.concatenate(features), rewards.ravel(), ended.ravel(), gamma)


def flat_spaces(
    encoder: ObservationEncoder, decoder: ActionDecoder
) -> tuple[Space[Any], Space[Any]]:
    """The spaces of the features, or of DreamerV3's one picture, and of the decisions."""
    parts: list[Space[Any]] = []
    if len(choices := decoder.choices):
        is_one = len(choices) == 1
        parts.append(spaces.Discrete(int(choices[0])) if is_one else spaces.MultiDiscrete(choices))
    if decoder.num_continuous:
        parts.append(spaces.Box(-1, 1, (decoder.num_continuous,)))
    shape = (SIDE, SIDE, CHANNELS) if encoder.images else (encoder.num_features,)
    return spaces.Box(-np.inf, np.inf, shape), parts[0] if len(parts) == 1 else spaces.Tuple(parts)


def can_wait(envs: EnvBatch) -> bool:
    """Whether one env can spend a step on its reset, while the others go on."""
    return not isinstance(envs, VectorBatch) or envs.mode is AutoresetMode.NEXT_STEP


def waiting_batch(source: EnvSource, size: int) -> EnvBatch:
    """The fastest batch for which `can_wait` holds. It must hold for the plain batch."""
    if can_wait(envs := source.spread_batch(size)):
        return envs
    envs.close()
    return source.plain_batch(size)


class FlatEnvs(VectorEnv[Any, Any, Any]):
    """Gives scaled observations and rewards, and keeps the true returns for `take_progress`."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, envs: EnvBatch, scales: Scales, seeds: list[int]) -> None:
        self.envs, self.num_envs, self._scales, self._seeds = envs, envs.size, scales, seeds
        both = flat_spaces(envs.encoder, envs.decoder)
        self.single_observation_space, self.single_action_space = both
        self.observation_space, self.action_space = (batch_space(one, envs.size) for one in both)
        self._steps, self._finished = 0, list[Episode]()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Our own seeds are used, since RLlib's overlap from one runner to the next."""
        self.envs.reset(self._seeds)
        self._seeds = [each + 2**20 for each in self._seeds]
        self._sums, self._ended = EpisodeSums(self.num_envs), np.zeros(self.num_envs, bool)
        return self._observations(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        envs, is_transition = self.envs, ~self._ended
        raw_actions = np.column_stack(actions if isinstance(actions, tuple) else [actions])
        envs.step(envs.decoder.to_values(raw_actions), is_transition)
        if envs.mask_source is not None:
            raise RunError(
                "The env began to give action masks, which this algorithm cannot keep to."
            )
        terminated, truncated = envs.terminated & is_transition, envs.truncated & is_transition
        self._ended = ended = terminated | truncated
        self._steps += int(is_transition.sum())
        self._finished += self._sums.add(envs.rewards, is_transition, ended)
        if len(rewards := envs.rewards[is_transition]):
            envs.report.count_rewards(float(rewards.min()), float(rewards.max()))
        rewards = envs.rewards * is_transition / self._scales.reward
        return self._observations(), rewards, terminated, truncated, {}

    def take_progress(self) -> tuple[int, list[Episode], EnvReport]:
        """The steps, the finished episodes and the findings since the last call."""
        progress = self._steps, self._finished, self.envs.take_report()
        self._steps, self._finished = 0, []
        return progress

    def close_extras(self, **kwargs: Any) -> None:
        self.envs.close()

    def _observations(self) -> np.ndarray:
        envs, ended = self.envs, self._ended[:, None]
        if layout := envs.encoder.fields[0].image:
            pixels = np.where(ended, envs.final_inputs.pixels, envs.inputs.pixels)
            return square_pictures(pixels, layout)
        features = np.where(ended, envs.final_inputs.features, envs.inputs.features)
        return self._scales.standardize(features)
