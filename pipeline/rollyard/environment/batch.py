"""Many copies of an env, stepped together over arrays."""

import abc
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rollyard.environment.actions import ActionDecoder
from rollyard.environment.observations import ObservationEncoder, ObservationError
from rollyard.errors import RunError

_LIBRARIES = (Path(__file__).parents[1], Path(gymnasium.__file__).parent)


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` from the first frame that is the user's own code."""
    frames = error.__traceback__
    while frames is not None:
        file = frames.tb_frame.f_code.co_filename
        if not file.startswith("<frozen") and not any(map(Path(file).is_relative_to, _LIBRARIES)):
            break
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


class EnvBatch(abc.ABC):
    """`size` envs whose latest step is held in arrays that the next step overwrites.

    An env whose episode ends is reset in the same step: `observations` then starts the next
    episode, and `final_observations` holds the last one of a truncated episode. So every step is
    a real transition. `truncated` is set only where `terminated` is not.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], size: int) -> None:
        self.size = size
        self.encoder = ObservationEncoder(env.observation_space)
        self.decoder = ActionDecoder(env.action_space)
        self.time_limit = time_limit_of(env)
        self.observations = np.zeros((size, self.encoder.size), np.float32)
        self.final_observations = np.zeros_like(self.observations)
        self.rewards = np.zeros(size)
        self.terminated = np.zeros(size, bool)
        self.truncated = np.zeros(size, bool)
        self.everyone = np.ones(size, bool)
        self.steps_taken = 0

    def reset(self, seeds: Sequence[int]) -> None:
        """Start an episode in the first `len(seeds)` envs."""
        self._guarded(self._reset, seeds)

    def step(self, values: np.ndarray, active: np.ndarray | None = None) -> None:
        """Apply [size, actions] float64 `values` to the `active` envs, or to all."""
        self.steps_taken += 1
        self._guarded(self._step, values, self.everyone if active is None else active)

    def require_finite(self, observations: np.ndarray, rewards: np.ndarray, step: int) -> None:
        if np.isfinite(observations).all() and np.isfinite(rewards).all():
            return
        if np.isfinite(rewards).all():
            env, column = np.argwhere(~np.isfinite(observations))[0]
            field, value = self.encoder.feature_name(column), observations[env, column]
        else:
            field, value = "the reward", rewards[~np.isfinite(rewards)][0]
        raise RunError(
            f"The env returned {value} for {field} at its step {step:,}. Nothing can be learned "
            "from that: look for a division by zero or an overflow in the env."
        )

    def get_state(self) -> dict[str, Any] | None:
        """What it takes to continue the episodes in flight, where that can be known."""
        return None

    def set_state(self, state: dict[str, Any]) -> bool:
        """Continue the episodes of `get_state`. False if that is not possible."""
        return False

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _reset(self, seeds: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def _step(self, values: np.ndarray, active: np.ndarray) -> None: ...

    def _guarded(self, call: Any, *arguments: Any) -> None:
        try:
            call(*arguments)
        except ObservationError as error:
            raise RunError(f"At the env's step {self.steps_taken:,}, {error}.") from None
        except RunError:
            raise
        except Exception as error:
            raise RunError(
                f"The env failed at its step {self.steps_taken:,}:\n{user_traceback(error)}"
            ) from error
        self.require_finite(self.observations, self.rewards, self.steps_taken)


class PythonBatch(EnvBatch):
    """Ordinary Gymnasium envs, stepped one after another."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        super().__init__(envs[0], len(envs))
        self.envs = envs
        self._rows = list(self.observations)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _reset(self, seeds: Sequence[int]) -> None:
        for env, seed, row in zip(self.envs, seeds, self._rows, strict=False):
            observation, _ = env.reset(seed=seed)
            self.encoder.write(observation, row)

    def _step(self, values: np.ndarray, active: np.ndarray) -> None:
        actions, write = self.decoder.to_actions(values), self.encoder.write
        self.terminated[:] = self.truncated[:] = False
        for index in active.nonzero()[0].tolist():
            env = self.envs[index]
            observation, reward, terminated, truncated, _ = env.step(actions[index])
            self.rewards[index] = reward.item() if type(reward) is np.ndarray else reward
            if terminated:
                self.terminated[index] = True
                observation, _ = env.reset()
            elif truncated:
                self.truncated[index] = True
                write(observation, self.final_observations[index])
                self.require_finite(self.final_observations, self.rewards, self.steps_taken)
                observation, _ = env.reset()
            write(observation, self._rows[index])


def time_limit_of(env: gymnasium.Env[Any, Any]) -> int | None:
    """The tightest among its TimeLimit wrappers and, for a CompiledEnv, its own."""
    limits: list[int | None] = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            # The wrapper's public `spec` is None for an env that was not made from an id.
            limits.append(env._max_episode_steps)
        env = env.env
    limits.append(getattr(env, "_own_time_limit", None))
    return min(filter(None, limits), default=None)
