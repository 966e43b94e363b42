"""Goal envs: they observe a desired and an achieved goal, and can compute any goal's reward."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollyard.core.errors import RunError, is_users_failure, user_traceback
from rollyard.environment.spaces.observations import ObservationEncoder

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_METHOD = "compute_reward"


def why_it_is_no_goal_env(env: Any, encoder: ObservationEncoder) -> str | None:
    fields = {field.path: field for field in encoder.others}
    if not isinstance(encoder.space, spaces.Dict) or not {(ACHIEVED,), (DESIRED,)} <= fields.keys():
        return f"its observation must be a Dict whose {ACHIEVED} and {DESIRED} are numbers"
    achieved, desired = (fields[name,].columns for name in (ACHIEVED, DESIRED))
    if achieved.stop - achieved.start != desired.stop - desired.start:
        return f"its {ACHIEVED} and {DESIRED} must have the same shape"
    if not (isinstance(env, gymnasium.Env) and env.has_wrapper_attr(_METHOD)):
        return f"it must be a single env with a method {_METHOD}({ACHIEVED}, {DESIRED}, info)"
    return None


class GoalRewards:
    """An env's `compute_reward`, on rows of features. The `info` that it gets is empty.

    By convention that method takes a batch, but many are written for one goal. So it is called
    for each row, until it has shown that it gives the same for a batch.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], encoder: ObservationEncoder) -> None:
        self._compute = env.get_wrapper_attr(_METHOD)
        fields = {field.path: field for field in encoder.others}
        self.achieved, self.desired = fields[ACHIEVED,], fields[DESIRED,]
        self._takes_batches: bool | None = None

    def __call__(self, features: np.ndarray) -> np.ndarray:
        goals = [
            field.values_in(features).astype(field.space.dtype).reshape(len(features), *field.shape)
            for field in (self.achieved, self.desired)
        ]
        try:
            rewards = self._for_batch(goals) if self._takes_batches else self._for_each(goals)
        except BaseException as error:
            if not is_users_failure(error):
                raise
            raise RunError(
                f"The env's {_METHOD} failed. It is given goals that no step had together, so its "
                f"info is empty.\n{user_traceback(error)}"
            ) from error
        if not np.isfinite(rewards).all():
            raise RunError(f"The env's {_METHOD} returned {rewards[~np.isfinite(rewards)][0]}.")
        if self._takes_batches is None and np.ptp(rewards):  # equal rewards would prove nothing
            try:
                self._takes_batches = np.array_equal(self._for_batch(goals), rewards)
            except Exception:
                self._takes_batches = False
        return rewards

    def _for_each(self, goals: list[np.ndarray]) -> np.ndarray:
        each = [self._compute(one, other, {}) for one, other in zip(*goals, strict=True)]
        return np.array(each, np.float32).reshape(len(each))

    def _for_batch(self, goals: list[np.ndarray]) -> np.ndarray:
        infos = np.full(len(goals[0]), {})
        return np.array(self._compute(*goals, infos), np.float32).reshape(len(infos))
