"""The user's RLlib callbacks and connectors: their metrics, and what a policy can export."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_tuple
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS
from ray.rllib.utils.numpy import SMALL_NUMBER

from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch
from rollyard.rllib.builtin.flat_envs import Scales, flat_spaces

_GROUP = "custom"

_KEY = "params.rllib.env_to_module_connector"


class _CopyingLogger:
    """Logs each value under its own key, and again under a key kept apart from RLlib's metrics."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def log_value(self, key: Any, value: Any, **options: Any) -> None:
        for place in (key, (_GROUP, *force_tuple(key))):
            self._logger.log_value(place, value, **options)

    def log_dict(self, value_dict: Any, *, key: Any = None, **options: Any) -> None:
        for place in (key, (_GROUP, *force_tuple(key))):
            self._logger.log_dict(value_dict, key=place, **options)


def with_recorded_metrics(callback: Any) -> Any:
    """`callback` is a function for one hook, or a class of hooks."""
    if not isinstance(callback, type):
        return _recording(callback)
    hooks = {
        name: _recording(getattr(callback, name))
        for name, default in vars(RLlibCallback).items()
        if name.startswith("on_") and getattr(callback, name, default) is not default
    }
    return type(callback.__name__, (callback,), hooks)


def custom_metrics(result: dict[str, Any]) -> dict[str, float]:
    """What the hooks logged in one iteration, both in the algorithm and in its env runners."""
    metrics = {}
    holders = result, result.get(ENV_RUNNER_RESULTS, {})
    pending = [(_GROUP, holder.get(_GROUP, {})) for holder in holders]
    for name, value in pending:
        if isinstance(value, dict):
            pending += [(f"{name}/{key}", item) for key, item in value.items()]
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            metrics[name] = float(value)
    return metrics


def _recording(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("metrics_logger") is not None:
            keywords["metrics_logger"] = _CopyingLogger(keywords["metrics_logger"])
        return hook(*arguments, **keywords)

    return call


def require_exportable(config: Any, envs: EnvBatch) -> None:
    """A policy acts without RLlib. It can do what one MeanStdFilter does, and no other change."""
    spaces = flat_spaces(envs.encoder, envs.decoder)
    config = config.copy(copy_frozen=False)
    config.add_default_connectors_to_env_to_module_pipeline = False
    names = INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES, DEFAULT_MODULE_ID
    pipeline = config.build_env_to_module_connector(None, dict.fromkeys(names, spaces), None)
    connectors = list(pipeline.connectors)
    if filters := pipeline[MeanStdFilter]:
        connectors.remove(filters[0])
    rng = np.random.default_rng(0)
    episode = SingleAgentEpisode(observation_space=spaces[0], action_space=spaces[1])
    for step in range(3):
        given = (rng.standard_normal(spaces[0].shape) * 10**step).astype(np.float32)
        if step:
            episode.add_env_step(given.copy(), spaces[1].sample(), 1.0)
        else:
            episode.add_env_reset(given.copy())
        for connector in connectors:
            batch = connector(rl_module=None, batch={}, episodes=[episode], shared_data={})
            if Columns.OBS in batch or not np.array_equal(episode.get_observations(-1), given):
                raise InputError(
                    f"{_KEY}: {type(connector).__name__} changes observations, which an exported "
                    "policy could not do. Of such connectors it takes one MeanStdFilter. Put "
                    "other changes under `wrappers`."
                )


def with_filter(scales: Scales, runner: Any) -> tuple[Scales, float | None]:
    """`scales` followed by the runner's MeanStdFilter if it has one, and where that clips."""
    for connector in runner._env_to_module[MeanStdFilter]:
        for each in (connector._filters or {}).values():
            stats = each.running_stats
            mean = scales.mean + scales.std * stats.mean if each.demean else scales.mean
            std = scales.std * (stats.std + SMALL_NUMBER if each.destd else 1)
            joined = Scales(mean.astype(np.float32), std.astype(np.float32), scales.reward)
            return joined, each.clip or None
    return scales, None
