"""A batch of envs as a Gymnasium vector env with plain spaces, which RLlib's own runner takes."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollyard.environment.actions import ActionDecoder
from rollyard.environment.batch import EnvBatch
from rollyard.environment.episodes import Episode, EpisodeSums
from rollyard.environment.observations import ObservationEncoder
from rollyard.environment.report import EnvReport
from rollyard.environment.scales import Scales
from rollyard.environment.source import EnvSource
from rollyard.environment.vector_batch import VectorBatch
from rollyard.errors import RunError


def flat_spaces(
    encoder: ObservationEncoder, decoder: ActionDecoder
) -> tuple[Space[Any], Space[Any]]:
    """Of features, and of decisions."""
    parts: list[Space[Any]] = []
    if len(choices := decoder.choices):
        is_one = len(choices) == 1
        parts.append(spaces.Discrete(int(choices[0])) if is_one else spaces.MultiDiscrete(choices))
    if decoder.num_continuous:
        parts.append(spaces.Box(-1, 1, (decoder.num_continuous,)))
    features = spaces.Box(-np.inf, np.inf, (encoder.num_features,))
    return features, parts[0] if len(parts) == 1 else spaces.Tuple(parts)


def flat_actions(decoder: ActionDecoder, decisions: np.ndarray) -> Any:
    """[rows, actions] decisions as a batch of the flat action space."""
    count = len(decoder.choices)
    picked, amounts = decisions[:, :count].astype(np.int64), decisions[:, count:].astype(np.float32)
    picked = picked[:, 0] if count == 1 else picked
    return (picked, amounts) if count and amounts.size else picked if count else amounts


def can_wait(envs: EnvBatch) -> bool:
    """Whether one env can spend a step on its reset, while the others go on."""
    return not isinstance(envs, VectorBatch) or envs.mode is AutoresetMode.NEXT_STEP


def waiting_batch(source: EnvSource, size: int) -> EnvBatch:
    """The fastest that `can_wait`, of an env whose plain version does."""
    if can_wait(envs := source.fastest_batch(size)):
        return envs
    envs.close()
    return source.plain_batch(size)


class FlatEnvs(VectorEnv[Any, Any, Any]):
    """It gives scaled observations and rewards, and keeps the true returns for `take_progress`."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, envs: EnvBatch, scales: Scales, seeds: list[int]) -> None:
        self.envs, self.num_envs, self._scales, self._seeds = envs, envs.size, scales, seeds
        both = flat_spaces(envs.encoder, envs.decoder)
        self.single_observation_space, self.single_action_space = both
        self.observation_space, self.action_space = (batch_space(one, envs.size) for one in both)
        self._steps, self._finished = 0, list[Episode]()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Its own seeds are used, since RLlib's overlap from one runner to the next."""
        self.envs.reset(self._seeds)
        self._seeds = [each + 2**20 for each in self._seeds]
        self._sums, self._ended = EpisodeSums(self.num_envs), np.zeros(self.num_envs, bool)
        return self._scales.standardize(self.envs.inputs.features), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        envs, real = self.envs, ~self._ended
        decisions = np.column_stack(actions if isinstance(actions, tuple) else [actions])
        envs.step(envs.decoder.to_values(decisions), real)
        if envs.mask_source is not None:
            raise RunError(
                "The env began to give action masks, which this algorithm cannot keep to."
            )
        terminated, truncated = envs.terminated & real, envs.truncated & real
        self._ended = ended = terminated | truncated
        self._steps += int(real.sum())
        self._finished += self._sums.add(envs.rewards, real, ended)
        features = np.where(ended[:, None], envs.final_inputs.features, envs.inputs.features)
        rewards = envs.rewards * real / self._scales.reward
        return self._scales.standardize(features), rewards, terminated, truncated, {}

    def take_progress(self) -> tuple[int, list[Episode], EnvReport]:
        """The steps, the finished episodes and the findings since the last call."""
        progress = self._steps, self._finished, self.envs.take_report()
        self._steps, self._finished = 0, []
        return progress

    def close_extras(self, **kwargs: Any) -> None:
        self.envs.close()
