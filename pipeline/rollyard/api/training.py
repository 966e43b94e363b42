"""`rollyard.train`."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rollyard.api.progress import Progress
from rollyard.errors import InputError
from rollyard.experiment.layers import Layer, keyword_layer
from rollyard.experiment.loading import resolve

if TYPE_CHECKING:
    from rollyard.sweep.launch import TrainResult

ExperimentArgument = str | os.PathLike[str] | Callable[..., Any]


def train(
    experiment: ExperimentArgument, *, progress: bool = True, **settings: Any
) -> "TrainResult":
    """Train one policy, score it, and record the run in MLflow.

    Args:
        experiment: an experiment file, an env's name, or an env class or factory.
        progress: whether to show progress on standard error. Notices are shown either way.
        settings: keys of the experiment file, such as `steps=100_000` or `params={"lr": 1e-3}`.

    Raises:
        InputError: the settings, the env or a store cannot be used.
        RunError: the run failed. Its folder keeps the best policy so far.
    """
    result = train_with(experiment, keyword_layer(_named(settings)), progress)
    for text in result.warnings if progress else []:
        print(f"Warning: {text}", file=sys.stderr)
    return result


def _named(value: Any, key: str = "") -> Any:
    """With each wrapper, network and baseline as the reference that a file would hold."""
    if key in ("", "policy", "evaluation") and isinstance(value, dict):
        return {name: _named(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if key == "wrappers" and isinstance(value, list | tuple):
        return [_named(item, key) for item in value]
    if key == "wrappers" and isinstance(value, dict):
        return {_named(name, key): settings for name, settings in value.items()}
    if key in ("wrappers", "policy.custom", "evaluation.baseline") and callable(value):
        from rollyard.environment.references import importable_name

        return importable_name(value, key)
    return value


def train_with(argument: ExperimentArgument, overrides: Layer, show: bool) -> "TrainResult":
    if not (callable(argument) or isinstance(argument, str | os.PathLike)):
        raise InputError(
            f"Expected an experiment file, an env's name, class or factory, not a "
            f"{type(argument).__name__}. Training makes many envs: pass `lambda: ...` to build one."
        )
    name = getattr(getattr(argument, "func", argument), "__name__", "env").strip("<>")
    resolved = resolve(f"python:{name}" if callable(argument) else argument, overrides)

    # Only now that the settings are known to be good is anything slow imported.
    from rollyard.environment.references import portable
    from rollyard.sweep.launch import launch

    experiment = resolved.experiment
    env = portable(argument if callable(argument) else experiment.env)
    if isinstance(env, str):
        experiment = experiment.model_copy(update={"env": env})
    with Progress(experiment, show) as display:
        for text in resolved.notices:
            display.listen({"kind": "notice", "text": text})
        return launch(experiment, None if isinstance(env, str) else env, display.listen)
