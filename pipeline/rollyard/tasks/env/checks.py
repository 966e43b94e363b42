"""The checks before a run that are the same for one agent and for several."""

from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from rollyard.config.changes import UNSET, changed, scheduled_settings, with_values
from rollyard.config.conflicts import given_among
from rollyard.config.layers import overlay
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.core.errors import InputError
from rollyard.core.variables import RAY_NO_TELEMETRY, variables_set
from rollyard.environment.batch.base import close_env
from rollyard.environment.randomized import extremes_of
from rollyard.environment.recipe import EnvRecipe
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.tasks.env.settings import SET_SETTINGS

Source = TypeVar("Source", bound=EnvRecipe)


def other_configs(experiment: Experiment, source: Source) -> dict[str, Source]:
    """The env with each other `env_config` that the run makes it with, by the key that sets it."""
    others = {
        f"curriculum.{index}": replace(source, config=experiment.with_env_changes(stage.env_config))
        for index, stage in enumerate(experiment.curriculum)
    }
    for step in experiment.schedule:
        later = changed(experiment, scheduled_settings(experiment, step), "schedule")
        others[f"schedule.{step}"] = replace(source, config=later.env_config)
    scored = others["evaluation.env_config"] = source.beside_training(experiment)
    for name, changes in experiment.evaluation.all_scenarios.items():
        is_named = name in experiment.evaluation.scenarios
        key = f"evaluation.scenarios.{name}" if is_named else f"evaluation.grid, at {name}"
        others[key] = replace(scored, config=overlay(scored.config, changes))
    for key, distribution in experiment.randomize.items():
        for value in extremes_of(distribution):
            config = with_values(source.config, {key: value})
            others[f"randomize.{key}, at {value!r:.40}"] = replace(source, config=config)
    distinct: dict[str, Source] = {}
    for key, other in others.items():
        if all(other.config != each.config for each in (source, *distinct.values())):
            distinct[key] = other
    return distinct


def check_searched_arguments(experiment: Experiment, source: EnvRecipe) -> None:
    """A misspelt name would fail every trial. A value that the env refuses fails only its own."""
    unset = {
        dimension.key.removeprefix("env_config."): dimension
        for dimension in search_of(experiment)[1].axes.values()
        if dimension.key.startswith("env_config.") and dimension.start is UNSET
    }

    def type_error_across_range(keys: Collection[str]) -> InputError | None:
        refusal = None
        for place in (0.0, 1.0, 0.5):
            values = {key: unset[key].value_at(place) for key in keys}
            try:
                close_env(replace(source, config=with_values(source.config, values)).make())
                return None
            except InputError as error:
                if not isinstance(error.__cause__ or error, TypeError):
                    return None
                refusal = error
        return refusal

    # One argument may need another, so they are first tried together.
    error = type_error_across_range(unset) if unset else None
    if error is not None and any(type_error_across_range([key]) for key in unset):
        raise InputError(f"search.space: {error}")


def check_network(
    experiment: Experiment, encoder: ObservationEncoder, decoder: ActionDecoder
) -> None:
    policy = experiment.policy
    if encoder.sets:
        _require_readers_of_sets(experiment, encoder, decoder)
    elif experiment.agents is None and (given := given_among(experiment, sorted(SET_SETTINGS))):
        raise InputError(
            f"{given[0]}: this is for sets, and the observation has none. Give it a Sequence or a "
            "Graph, name its padded rows in policy.sets, or leave this out."
        )
    if policy.convolutions is not None and (policy.custom or not encoder.images):
        raise InputError(
            "policy.convolutions: these are for uint8 images of at least 16 x 16, without a "
            "policy.custom. Nothing here would use them, so leave them out."
        )
    if policy.custom or policy.convolutions:  # the others cannot fail, and torch is slow to import
        with variables_set(RAY_NO_TELEMETRY):  # an RLModule imports Ray
            from rollyard.nn.building import build_network
            from rollyard.policy.exporting import export_actor

            network = build_network(encoder.space, decoder.space, policy, experiment.seed)
            export_actor(network, 0, masked=False)


def _require_readers_of_sets(
    experiment: Experiment, encoder: ObservationEncoder, decoder: ActionDecoder
) -> None:
    params, name = dict(experiment.params), encoder.sets[0].name
    unfit = given_among(experiment, ["policy.custom", "dataset", "reward_from", "options", "meta"])
    unfit += ["params.her"] * bool(params.get("her"))
    unfit += ["params.exploration"] * (params.get("exploration", "none") != "none")
    unfit += ["params.atoms"] * (decoder.pick is not None and params.get("atoms", 1) > 1)
    if unfit:
        raise InputError(f"{unfit[0]}: this does not work with a set such as {name}. Leave it out.")
