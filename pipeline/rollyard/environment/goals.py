"""Goal envs: they observe a desired and an achieved goal, and can compute any goal's reward."""

import math
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollyard.core.errors import RunError, is_users_failure, user_traceback
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.spaces.observations import ObservationEncoder

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_METHOD = "compute_reward"
_TRIED_STEPS, _TRIED_SECONDS = 200, 1.0
_LEAST_MISSES = 20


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


def why_rewards_differ(envs: EnvBatch, has_dataset: bool) -> str | None:
    """Whether random steps of one env get other rewards than hindsight would compute for them."""
    rng, rewards_of = np.random.default_rng(0), GoalRewards(envs.env, envs.encoder)
    deadline = time.monotonic() + _TRIED_SECONDS
    missed = rewarded = 0  # steps that missed their goal, and those that would gain by reaching it
    envs.reset([0])
    for _ in range(_TRIED_STEPS):
        has_ended = envs.step_at_random(rng)[0]
        reached = envs.final_inputs if has_ended else envs.inputs
        (computed,) = rewards_of(reached.features, np.array(envs.whole_infos()))
        if not math.isclose(computed, envs.rewards[0], rel_tol=1e-3, abs_tol=1e-4):
            return (
                f"a step's reward was {envs.rewards[0]:g}, where {_METHOD} gives {computed:g}. "
                "Steps with a new goal would learn from the second, so make the two agree. Put "
                "any part of the reward that does not depend on the goal into info."
            )
        if has_dataset and rewards_of(reached.features, np.array([{}])) != computed:
            return f"{_METHOD} reads info, which a dataset's steps lack. Leave the dataset out."
        as_if_reached, achieved = reached.features.copy(), rewards_of.achieved.columns
        as_if_reached[:, rewards_of.desired.columns] = as_if_reached[:, achieved]
        if not np.array_equal(as_if_reached, reached.features):
            missed += 1
            rewarded += bool(rewards_of(as_if_reached, np.array(envs.whole_infos())) != computed)
        if time.monotonic() > deadline:
            break
    if missed >= _LEAST_MISSES and not rewarded:
        return (
            f"{_METHOD} gives the same whether the goal is reached or not, so a new goal would "
            "teach nothing. Judge success by the two goals that it is given, and not by info."
        )
    return None


class GoalRewards:
    """An env's `compute_reward`, on rows of features and the `info` of each row's step.

    By convention that method takes a batch, but many are written for one goal. So it is called
    for each row, until it has shown that it gives the same for a batch.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], encoder: ObservationEncoder) -> None:
        self._compute = env.get_wrapper_attr(_METHOD)
        fields = {field.path: field for field in encoder.others}
        self.achieved, self.desired = fields[ACHIEVED,], fields[DESIRED,]
        self._takes_batches: bool | None = None

    def __call__(self, features: np.ndarray, infos: np.ndarray) -> np.ndarray:
        """`infos` is an array of dicts, which is what a batch gets by convention."""
        goals = [
            field.values_in(features).astype(field.space.dtype).reshape(len(features), *field.shape)
            for field in (self.achieved, self.desired)
        ]
        try:
            rewards = (self._for_batch if self._takes_batches else self._for_each)(goals, infos)
        except BaseException as error:
            if not is_users_failure(error):
                raise
            raise RunError(
                f"The env's {_METHOD} failed. Its info has the step's numbers, text and arrays of "
                f"up to 64 values, and is empty for a dataset's steps.\n{user_traceback(error)}"
            ) from error
        if not np.isfinite(rewards).all():
            raise RunError(f"The env's {_METHOD} returned {rewards[~np.isfinite(rewards)][0]}.")
        if self._takes_batches is None and np.ptp(rewards):  # equal rewards would prove nothing
            try:
                self._takes_batches = np.array_equal(self._for_batch(goals, infos), rewards)
            except Exception:
                self._takes_batches = False
        return rewards

    def _for_each(self, goals: list[np.ndarray], infos: np.ndarray) -> np.ndarray:
        each = [self._compute(*row) for row in zip(*goals, infos, strict=True)]
        return np.array(each, np.float32).reshape(len(each))

    def _for_batch(self, goals: list[np.ndarray], infos: np.ndarray) -> np.ndarray:
        return np.array(self._compute(*goals, infos), np.float32).reshape(len(infos))
