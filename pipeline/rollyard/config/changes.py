"""An experiment with some of its settings changed, as a trial or a schedule changes them."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rollyard.config.explanations import explain
from rollyard.config.layers import Layer
from rollyard.config.registry import algorithms_with_param
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError

# Dotted keys and their values.
Settings = dict[str, Any]

UNSET: Any = object()


def can_change_in_training(experiment: Experiment, key: str) -> bool:
    section, _, name = key.partition(".")
    if section == "params":
        return name in experiment.spec.live_params
    return section == "env_config" and bool(name)


def live_keys_text(experiment: Experiment) -> str:
    """The keys that can change during training, for an error."""
    params = [name for name in experiment.spec.live_params if name in dict(experiment.params)]
    env_keys = ["env_config.NAME"] if "env_config" in experiment.spec.uses else []
    return ", ".join([*env_keys, *(f"params.{name}" for name in params)])


def setting_of(experiment: Experiment, key: str) -> Any:
    """`UNSET` for a key of the env's that is left to its constructor."""
    return value_in(experiment.model_dump(include={key.partition(".")[0]}), key)


def value_in(value: Any, key: str) -> Any:
    """What nested values hold under a dotted key, or `UNSET`."""
    for name in key.split("."):
        value = value.get(name, UNSET) if isinstance(value, dict) else UNSET
    return value


def with_values(values: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Nested `values` with each of `settings` put whole in its place."""
    result = dict(values) if isinstance(values, dict) else {}
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        result[name] = with_values(result.get(name), {rest: value}) if rest else value
    return result


def changed(experiment: Experiment, settings: Mapping[str, Any], source: str) -> Experiment:
    """`source` names the settings in an error."""
    values = with_values(experiment.model_dump(), settings)
    try:
        result = Experiment.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, [Layer(source, {})], values)) from None
    # With several agents or another algorithm, a key may no longer follow the env.
    follows = (*result.spec.follow_the_env, "search.")
    undecided = [key for key in result.undecided if key not in settings and key.startswith(follows)]
    return with_fitted_params(result.model_copy(update={"undecided": undecided}))


def searched(experiment: Experiment, settings: Mapping[str, Any], source: str) -> Experiment:
    """One trial of a search. Where `settings` name its algorithm, it takes those that it has."""
    bare = experiment.model_copy(update={"search": None})
    settings = experiment.params.following(settings) | dict(settings)
    if (name := settings.get("algorithm")) is None:
        return changed(bare, settings, source)
    starts = (experiment.search or {})["per_algorithm"]
    own = {key: value for key, value in settings.items() if has_key(experiment, name, key)}
    return changed(bare, starts.get(name, {}) | own, source)


def has_key(experiment: Experiment, algorithm: str, key: str) -> bool:
    """Whether it would have the key with that algorithm in place of its own."""
    section, _, rest = key.partition(".")
    owners = algorithms_with_param(rest.partition(".")[0], experiment.spec.task)
    return section != "params" or algorithm in owners


def with_fitted_params(experiment: Experiment) -> Experiment:
    return experiment.model_copy(update={"params": experiment.params.fitted()[0]})


def scheduled_settings(experiment: Experiment, env_steps: int) -> Settings:
    """All that the experiment's `schedule` has changed by then."""
    due = (step for step in sorted(experiment.schedule) if step <= env_steps)
    return {key: value for step in due for key, value in experiment.schedule[step].items()}


def training_settings(experiment: Experiment, env_steps: int, stage: int) -> Settings:
    """What that stage of the curriculum changes, and on top of it the schedule."""
    scheduled = scheduled_settings(experiment, env_steps)
    if not experiment.curriculum:
        return scheduled
    env_config = experiment.with_env_changes(experiment.curriculum[stage].env_config)
    return {"env_config": env_config} | scheduled


def check_schedule(experiment: Experiment, source: str) -> None:
    bare = experiment.model_copy(update={"schedule": {}})
    for step, settings in experiment.schedule.items():
        where = f"{source}: schedule.{step}"
        for key in settings:
            if not can_change_in_training(experiment, key):
                raise InputError(
                    f"{where}: {key} cannot change during training. These can: "
                    f"{live_keys_text(experiment)}."
                )
        changed(bare, settings, where)


def trial_at(experiment: Experiment, settings: Settings) -> tuple[Experiment, Settings]:
    """One trial of a search, and its `settings` as they are really used."""
    trial = searched(experiment, settings, "this trial")
    used = {key: setting_of(trial, key) for key in settings}
    return trial, {key: value for key, value in used.items() if value is not UNSET}
