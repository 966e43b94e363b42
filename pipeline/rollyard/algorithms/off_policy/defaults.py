"""The off-policy defaults that follow from the env's spaces, its time limit and the budget.

docs/performance.md has the measurements behind them.
"""

from typing import TYPE_CHECKING, Any

from rollyard.algorithms.off_policy.params import DQNParams, ReplayParams, SACParams
from rollyard.config.schema import Experiment
from rollyard.tasks.env.single.spec import observation_bytes
from rollyard.training.spec import FEW_CONTROLS, starts_from_nothing

if TYPE_CHECKING:
    from rollyard.environment.batch.base import EnvBatch

# The keys that follow the env, for each spec.
_KEYS = "steps", "policy.hidden", "params.buffer_size", "params.exploration", "params.gamma"
DQN_KEYS = (*_KEYS, "params.lr")
_CONTROL_KEYS = (*_KEYS, "params.action_noise", "params.atoms")
TD3_KEYS = (*_CONTROL_KEYS, "params.saturation_cost")
SAC_KEYS = (*_CONTROL_KEYS, "params.target_entropy", "params.n_step")

_SMALL_ENV = 10  # observed numbers and outputs together
_LARGE_BUDGET, _LARGE_WIDTH = 300_000, 128
_MOST_ROWS, _MOST_BYTES = 10**6, 2**29  # of the buffer, which each checkpoint holds
_SHORT_EPISODE, _LONG_EPISODE = 100, 500
_MANY_CONTROLS = 7
_TRIED_EPISODES = 5
_GOAL_STEPS = 20  # for an env with no time limit


def replay_defaults(experiment: Experiment, envs: "EnvBatch") -> dict[str, Any]:
    from rollyard.environment.checks.quick import own_time_limit, terminates_soon  # needs numpy

    params, controls = experiment.params, envs.decoder.num_continuous
    assert isinstance(params, ReplayParams)
    chosen = {} if envs.encoder.images else _sizes(experiment, params, envs)
    if starts_from_nothing(experiment) and not (
        params.her or envs.encoder.images or envs.encoder.sets
    ):
        chosen["params.exploration"] = "auto"
    if controls > FEW_CONTROLS:
        is_sac = isinstance(params, SACParams)
        if is_sac and not terminates_soon(envs, _TRIED_EPISODES, _SHORT_EPISODE):
            chosen["params.n_step"] = 1  # more steps would count long pushes against the policy
        else:  # long pushes on many joints only throw a body over
            chosen["params.action_noise"] = "white"
    if controls >= _MANY_CONTROLS:
        chosen["params.saturation_cost"] = 0.01
    if controls and isinstance(params, SACParams):
        chosen["params.target_entropy"] = -controls / 2
    limit = experiment.max_episode_steps or envs.time_limit or own_time_limit(envs, _LONG_EPISODE)
    # A value looks past a time limit. Past a short one it is so large, beside what an action
    # changes, that a categorical critic learns slowly.
    if controls and limit and limit < _SHORT_EPISODE:
        chosen["params.atoms"] = 1
    if params.her:  # a goal is never further away than an episode is long
        chosen["params.gamma"] = round(min(max(1 - 1 / (limit or _GOAL_STEPS), 0.9), 0.99), 4)
    elif limit and limit >= _LONG_EPISODE and isinstance(params, DQNParams):
        chosen["params.gamma"] = 0.995
    return chosen


def _sizes(experiment: Experiment, params: ReplayParams, envs: "EnvBatch") -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    numbers = experiment.policy.frames * envs.encoder.num_features + envs.decoder.num_outputs
    if numbers > _SMALL_ENV and not envs.encoder.sets:  # which pay for the width once for each item
        chosen["policy.hidden"] = [_LARGE_WIDTH, _LARGE_WIDTH]
        if "policy.hidden" in experiment.undecided and isinstance(params, DQNParams):
            chosen["params.lr"] = params.lr / 2  # for layers that are twice as wide
        if "steps" in experiment.undecided and not experiment.schedule:
            chosen["steps"] = _LARGE_BUDGET
    affordable = min(_MOST_ROWS, _MOST_BYTES // observation_bytes(envs))
    rows = min(chosen.get("steps", experiment.steps), affordable)
    return chosen | {"params.buffer_size": max(rows, params.buffer_size)}
