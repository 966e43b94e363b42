"""From the arguments of `train` or `tune` to a launch."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.api.progress import Display
from rollyard.errors import InputError, require_supported_platform
from rollyard.experiment.changes import changed, setting_of
from rollyard.experiment.layers import Layer, keyword_layer
from rollyard.experiment.loading import Resolved, resolve
from rollyard.experiment.places import anchored_reference, local_path

if TYPE_CHECKING:
    from rollyard.policy.policy import Policy
    from rollyard.tracking.run_folder import RunFolder

ExperimentArgument = str | os.PathLike[str] | Callable[..., Any]


def settings_layer(settings: dict[str, Any]) -> Layer:
    notices: list[str] = []
    layer = keyword_layer(_named(settings, notices))
    return replace(layer, notices=notices + layer.notices)


def resolve_argument(argument: ExperimentArgument, overrides: Layer) -> Resolved:
    if not (callable(argument) or isinstance(argument, str | os.PathLike)):
        raise InputError(
            f"Expected an experiment file, an env's name, class or factory, not a "
            f"{type(argument).__name__}. Training makes many envs: pass `lambda: ...` to build one."
        )
    name = getattr(getattr(argument, "func", argument), "__name__", "env").strip("<>")
    return resolve(f"python:{name}" if callable(argument) else argument, overrides)


def start(
    argument: ExperimentArgument, resolved: Resolved, display: Display, **facts: Any
) -> "RunFolder":
    """Run it to its end. `facts` say what kind of run it is."""
    require_supported_platform()
    # Only now that the settings are known to be good is anything slow imported.
    from rollyard.environment.passed_objects import as_passed
    from rollyard.sweep.launch import launch

    resolved, initial = with_initial_policy(resolved)
    experiment = resolved.experiment
    env, notices = as_passed(argument if callable(argument) else experiment.env)
    if isinstance(env, str):
        experiment = experiment.model_copy(update={"env": anchored_reference(env, Path.cwd())})
    with display:
        for text in resolved.notices + notices:
            display.listen({"kind": "notice", "text": text})
        factory = None if isinstance(env, str) else env
        return launch(experiment, factory, initial, display.listen, **facts)


def with_initial_policy(resolved: Resolved) -> tuple[Resolved, "Policy | None"]:
    """The policy that `init_from` names, and the settings with the shape of its network."""
    from rollyard.api.policies import load_starting_policy
    from rollyard.policy.to_ppo import is_normalized, settings_to_fit

    experiment, notices = resolved.experiment, list(resolved.notices)
    if (named := experiment.init_from) is None:
        return resolved, None
    try:
        initial, kept_normalizers = load_starting_policy(
            named if ":/" in named else local_path(named)
        )
    except InputError as error:
        raise InputError(f"init_from: {error}") from None
    fitting = {f"policy.{k}": value for k, value in settings_to_fit(initial, experiment.policy)}
    fitting["params.normalize_observations"] = is_normalized(initial)
    if others := [f"{k} is {v}" for k, v in fitting.items() if v != setting_of(experiment, k)]:
        notices.append(f"init_from: as in that policy, {' and '.join(others)}.")
    fitting["keep_normalizers"] = experiment.keep_normalizers or kept_normalizers
    experiment = changed(experiment, fitting, "init_from")
    return replace(resolved, experiment=experiment, notices=notices), initial


def _named(value: Any, notices: list[str], key: str = "") -> Any:
    """With each wrapper, network and baseline as the reference that a file would hold."""
    if key in ("", "policy", "evaluation") and isinstance(value, dict):
        return {
            name: _named(item, notices, f"{key}.{name}".lstrip(".")) for name, item in value.items()
        }
    if key == "wrappers" and isinstance(value, list | tuple):
        return [_named(item, notices, key) for item in value]
    if key == "wrappers" and isinstance(value, dict):
        return {_named(name, notices, key): settings for name, settings in value.items()}
    if key in ("wrappers", "policy.custom", "evaluation.baseline") and callable(value):
        from rollyard.environment.passed_objects import as_named

        reference, found = as_named(value, key)
        notices += found
        return reference
    return value
