"""What a user's RLlib callbacks log through `metrics_logger`, as metrics under custom/."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_tuple
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

_GROUP = "custom"


class _CopyingLogger:
    """Logs each value where it was asked to, and again where it is told from RLlib's own."""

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
    """Of one iteration. Hooks run both in the algorithm and in its env runners."""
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
