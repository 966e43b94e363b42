"""From the `search` block as it was written to a complete one that can be run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from rollyard.config.changes import can_change_in_training, changed, live_keys_text
from rollyard.config.explanations import explain, place_of
from rollyard.config.fields import Section
from rollyard.config.layers import Layer, merge, starting_layers, undecided_keys
from rollyard.config.loading import Resolved
from rollyard.config.schema import MAX_TRIALS, Experiment, Search
from rollyard.config.space import Space
from rollyard.config.space_entries import read_entries
from rollyard.core.errors import InputError

_TRIALS, _POPULATION = 40, 8
# Each round may add an entry to the winner's schedule, which has to fit in a file.
_MAX_ROUNDS = 100
# These params, like `policy`, say what the env or the data needs, whatever learns from it.
_OF_THE_TASK = "num_envs", "max_new_tokens", "temperature", "max_length", "too_long"


class _Block(Section):
    search: Search


def search_of(experiment: Experiment) -> tuple[Search, Space]:
    """The search of an experiment that `with_search` has completed."""
    search = Search.model_validate(experiment.search)
    return search, Space(experiment, search.space)


def with_search(resolved: Resolved) -> Resolved:
    experiment, layers = resolved.experiment, resolved.layers
    try:
        search = _Block.model_validate({"search": (experiment.search or {}) | {"space": {}}}).search
    except ValidationError as error:
        raise InputError(explain(error, layers)) from None
    if search.is_population and experiment.evaluation.every is None:
        every = math.ceil(experiment.steps / _MAX_ROUNDS)
        if every > experiment.milestone_spacing:
            experiment = changed(experiment, {"evaluation.every": every}, "search")
    entries = read_entries(layers, experiment) or _default_entries(experiment, search)
    search, space = search.model_copy(update={"space": entries}), Space(experiment, entries)
    if problem := _problem(experiment, search, space):
        raise InputError(f"{place_of(('search',), layers) or layers[0].source}: {problem}")

    usual = _POPULATION if search.is_population else MAX_TRIALS if search.minutes else _TRIALS
    trials, notices = search.trials or usual, list(resolved.notices)
    if search.method == "grid":
        trials = int(min(search.trials or math.inf, space.size))
        if trials < space.size:
            notices.append(
                f"search.trials: the grid has {space.size:,} points, and {trials:,} are drawn from "
                "it. Leave this key out to run them all."
            )
    elif trials > space.size and not search.is_population:
        notices.append(
            f"search.space has only {space.size:,} points, so trials will repeat each other. "
            "search.method=grid runs each once."
        )
    starts, undecided = _other_algorithms(resolved, search)
    completed: dict[str, Any] = {
        "search": search.model_dump() | {"trials": trials, "per_algorithm": starts},
        "undecided": sorted({*experiment.undecided, *undecided}),
    }
    evaluation = experiment.evaluation
    if evaluation.env_config is None and any(key.startswith("env_config.") for key in entries):
        completed["evaluation"] = evaluation.model_copy(
            update={"env_config": experiment.scored_env_config}
        )
    return replace(resolved, experiment=experiment.model_copy(update=completed), notices=notices)


def _other_algorithms(
    resolved: Resolved, search: Search
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Where each searched algorithm starts, and which keys of that are left to follow the env.

    PPO's learning rate, say, means nothing to DQN.
    """
    experiment, layers = resolved.experiment, resolved.layers
    names = search.space.get("algorithm", {}).get("choice", [])
    if unused := search.per_algorithm.keys() - (set(names) - {experiment.algorithm}):
        name = min(unused)
        raise InputError(
            f"{place_of(('search', 'per_algorithm', name), layers)}: search.per_algorithm.{name}: "
            f"this is for the choices of search.space.algorithm other than {experiment.algorithm}, "
            "which takes the file's own params and policy."
        )
    asked = merge([Layer("", {"params": {}, "policy": {}}), *layers])
    of_task = {key: value for key, value in asked["params"].items() if key in _OF_THE_TASK}
    shared = Layer("", {"params": of_task, "policy": asked["policy"]})
    starts, undecided = {}, []
    for name in [name for name in names if name != experiment.algorithm]:
        own = Layer("", {str(k): v for k, v in search.per_algorithm.get(name, {}).items()})
        its_own = {"algorithm": name, "params": own.values.get("params")}
        values = merge(stack := [*starting_layers(asked | its_own), shared, own])
        settings = {"algorithm": name, "params": values["params"], "policy": values["policy"]}
        where = place_of(("search", "space", "algorithm"), layers)
        start = changed(experiment, settings, f"{where}: search.space.algorithm")
        if start.spec.measure != experiment.spec.measure:
            raise InputError(
                f"{where}: search.space.algorithm: the score of {name} is {start.spec.measure}, "
                f"and that of {experiment.algorithm} is {experiment.spec.measure}. Tune them apart."
            )
        starts[name] = start.model_dump(include={"params", "policy"})
        own_keys = (key for key in undecided_keys(start.spec, stack) if key != "steps")
        undecided += [f"search.per_algorithm.{name}.{key}" for key in own_keys]
    return starts, undecided


def _problem(experiment: Experiment, search: Search, space: Space) -> str | None:
    scheduled = {key for settings in experiment.schedule.values() for key in settings}
    replaces_all = search.is_population or "algorithm" in search.space
    if scheduled & search.space.keys() or (scheduled and replaces_all):
        return "schedule: it would undo what the search sets. Take it out of the file."
    staged = {f"env_config.{key}" for stage in experiment.curriculum for key in stage.env_config}
    if both := staged & search.space.keys():
        return f"search.space.{min(both)}: the curriculum would undo it. Take it out of one."
    if search.method == "pb2" and experiment.objective.subject_to:
        return "search.method: pb2 cannot model a score under constraints. Use pbt or optuna."
    if search.method == "grid":
        for dimension in space.axes.values():
            if dimension.size is None:
                return f"search.space.{dimension.key}: a grid needs a choice or an int_uniform."
        if space.size > MAX_TRIALS:
            return (
                f"search.space: a grid of {space.size:,} points is past the limit of "
                f"{MAX_TRIALS:,}. Give fewer values, or use search.method=optuna."
            )
    if not search.is_population:
        return None
    if "algorithm" in search.space:
        return f"search.space.algorithm: {search.method} copies weights between trials. Use optuna."
    if search.trials == 1:
        return f"search.trials: {search.method} needs a population of at least 2."
    if not any(can_change_in_training(experiment, key) for key in search.space):
        return (
            f"search.space: {search.method} needs a key that can change during training: "
            f"{live_keys_text(experiment)}."
        )
    rounds = math.ceil(experiment.steps / experiment.milestone_spacing)
    if not 2 <= rounds <= _MAX_ROUNDS:
        return (
            f"evaluation.every: {search.method} needs from 2 to {_MAX_ROUNDS} rounds, and this "
            f"gives {rounds:,}. Set it to about a tenth of steps."
        )
    return None


def _default_entries(experiment: Experiment, search: Search) -> dict[str, dict[str, list[Any]]]:
    """The params that matter most, around the starting ones where their scale is the env's."""
    spec, start = experiment.spec, experiment.params.model_dump()

    def lr_times(*factors: float) -> list[float]:
        return [min(float(f"{start['lr'] * factor:.6g}"), spec.largest_lr) for factor in factors]

    def choices(usual: Mapping[str, Sequence[float]]) -> dict[str, dict[str, list[Any]]]:
        return {
            f"params.{name}": {"choice": sorted({*values, start[name]})}
            for name, values in usual.items()
            if name in start
        }

    has_lr = "lr" in start
    if search.method == "grid":
        rates = {"lr": lr_times(0.3, 3)} if has_lr else {}
        return choices(rates | {"gamma": [0.95, 0.99, 0.999], "entropy_coef": [0.0, 0.01]})
    if search.is_population:  # a new discount would spoil the copied critic
        live = set(spec.live_params) - {"gamma"}
        entries = choices({name: usual for name, usual in spec.search.items() if name in live})
    else:
        entries = choices(spec.default_search(experiment.params))
    if has_lr:
        entries = {"params.lr": {"log_uniform": lr_times(0.1, 10)}} | entries
    return entries
