"""An experiment with some of its settings changed, as a trial or a schedule changes them."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rollyard.errors import InputError
from rollyard.experiment.algorithms import names_with
from rollyard.experiment.explanations import explain
from rollyard.experiment.layers import Layer, algorithm_in
from rollyard.experiment.params import PPOParams, RllibPPOParams
from rollyard.experiment.schema import Experiment

# Dotted keys and their values.
Settings = dict[str, Any]

UNSET: Any = object()

# The others fix the shape of the network, the batch or what a checkpoint holds.
LIVE_PARAMS = (
    "lr",
    "clip",
    "entropy_coef",
    "value_coef",
    "gamma",
    "gae_lambda",
    "epochs",
    "minibatch_size",
    "max_grad_norm",
    "target_kl",
    "tau",
    "epsilon",
    "updates_per_step",
)


LIVE_KEYS_TEXT = ", ".join(["env_config.NAME", *(f"params.{name}" for name in LIVE_PARAMS)])


def can_change_in_training(key: str) -> bool:
    section, _, name = key.partition(".")
    return bool(name) and (section == "env_config" or (section == "params" and name in LIVE_PARAMS))


def setting_of(experiment: Experiment, key: str) -> Any:
    """`UNSET` for a key of the env's that is left to its constructor."""
    value: Any = experiment.model_dump(include={key.partition(".")[0]})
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
        raise InputError(explain(error, [Layer(source, {})], algorithm_in(values))) from None
    return with_minibatch_cut(result)


def searched(experiment: Experiment, settings: Mapping[str, Any], source: str) -> Experiment:
    """One trial of a search. Where `settings` name its algorithm, it takes those that it has."""
    bare = experiment.model_copy(update={"search": None})
    if (name := settings.get("algorithm")) is None:
        return changed(bare, settings, source)
    starts = (experiment.search or {})["per_algorithm"]
    own = {key: value for key, value in settings.items() if has_key(name, key)}
    return changed(bare, starts.get(name, {}) | own, source)


def has_key(algorithm: str, key: str) -> bool:
    section, _, rest = key.partition(".")
    return section != "params" or algorithm in names_with(rest.partition(".")[0])


def with_minibatch_cut(experiment: Experiment) -> Experiment:
    params = experiment.params
    if not isinstance(params, PPOParams | RllibPPOParams):  # the others draw theirs, or have none
        return experiment
    size = min(params.minibatch_size, params.batch_size)
    return experiment.model_copy(
        update={"params": params.model_copy(update={"minibatch_size": size})}
    )


def scheduled_settings(experiment: Experiment, env_steps: int) -> Settings:
    """All that the experiment's `schedule` has changed by then."""
    due = (step for step in sorted(experiment.schedule) if step <= env_steps)
    return {key: value for step in due for key, value in experiment.schedule[step].items()}


def check_schedule(experiment: Experiment, source: str) -> None:
    bare = experiment.model_copy(update={"schedule": {}})
    for step, settings in experiment.schedule.items():
        where = f"{source}: schedule.{step}"
        for key in settings:
            if not can_change_in_training(key):
                raise InputError(
                    f"{where}: {key} cannot change during training. These can: {LIVE_KEYS_TEXT}."
                )
        changed(bare, settings, where)
