"""From an EXPERIMENT argument and its overrides to checked, complete settings."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollyard.config import yaml_text
from rollyard.config.agents import anchored_player, packaged_game
from rollyard.config.changes import check_schedule, setting_of, with_fitted_params
from rollyard.config.explanations import explain, place_of
from rollyard.config.layers import (
    Layer,
    algorithm_in,
    file_layer,
    is_override,
    merge,
    starting_layers,
    text_layer,
    undecided_keys,
)
from rollyard.config.places import (
    SERVED_SUFFIX,
    TABLE_SUFFIXES,
    Moves,
    anchored_dataset,
    anchored_path,
    anchored_reference,
    anchored_run,
    default_storage,
    split_file_reference,
    storage_around,
)
from rollyard.config.registry import ALGORITHMS
from rollyard.config.rewards import anchored_model, anchored_reward, is_template_text
from rollyard.config.schema import Experiment
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError
from rollyard.storage import migrations

_MAPPINGS = (
    *("tags", "env_config", "stop", "objective", "params", "schedule", "policy", "evaluation"),
    *("resources", "runtime_env"),
)
# The keys that hold one reference to code of the user's.
REFERENCES = ("policy.custom", "evaluation.baseline", "objective.maximize", "objective.minimize")
_SUBJECTS = "env", "model", "dataset"
_DATASET_SUFFIXES = (*TABLE_SUFFIXES, ".jsonl", ".npz", ".hdf5", ".h5")


@dataclass(frozen=True)
class Resolved:
    experiment: Experiment
    notices: list[str]
    layers: list[Layer] = field(compare=False)  # for errors to say where a key was set


def resolve(
    experiment: str | os.PathLike[str], overrides: Layer | None = None, is_stored: bool = False
) -> Resolved:
    """Stack defaults, the preset, the file (or env name) and `overrides`, and check the result.

    The file of a run that `is_stored` keeps the defaults of its own release.
    """
    layers = [_first_layer(os.fspath(experiment), {} if overrides is None else overrides.values)]
    if is_stored:
        layers[0] = replace(layers[0], values=_stored(layers[0]))
    if overrides is not None:
        layers.append(_anchored(overrides, Path.cwd(), bool(layers[0].values.get("model"))))
    defaults = Layer("defaults", {"storage": default_storage()} | {key: {} for key in _MAPPINGS})
    stack = [defaults, *starting_layers(merge([defaults, *layers])), *layers]
    try:
        settings = Experiment.model_validate(merge(stack))
        if not is_stored:
            keys = {*undecided_keys(settings.spec, stack), *settings.undecided}
            settings = settings.model_copy(update={"undecided": sorted(keys)})
        return _complete(settings, layers)
    except ValidationError as error:
        raise InputError(explain(error, layers)) from None


def to_yaml(experiment: Experiment) -> str:
    return yaml_text.dump(experiment.model_dump())


def from_yaml(text: str | bytes, source: str) -> Experiment:
    """Settings that are already resolved, as `to_yaml` wrote them."""
    layer = text_layer(text, source)
    try:
        return Experiment.model_validate(_stored(layer))
    except ValidationError as error:
        raise InputError(explain(error, [layer])) from None


def _stored(layer: Layer) -> dict[str, Any]:
    if (name := str(layer.values.get("algorithm", "ppo")).lower()) not in ALGORITHMS:
        raise InputError(
            f"{layer.source}: its algorithm {name!r:.80} is not known here. Install the package "
            "that adds it, or upgrade Rollyard."
        )
    return migrations.stored_settings(layer.values)


def _first_layer(argument: str, overrides: dict[str, Any]) -> Layer:
    path = Path(argument).expanduser()
    if _is_table(argument, path) and not overrides.keys() & {"model", "reward"}:
        return _anchored(Layer("command line", {"dataset": argument}), Path.cwd())
    _refuse_what_is_no_experiment(argument, path)
    named_like_yaml = path.suffix.lower() in (".yaml", ".yml", ".json")
    if named_like_yaml or (os.path.isfile(path) and not split_file_reference(argument)):  # noqa: PTH113
        layer = file_layer(path)
        values, notices = migrations.without_deleted_settings(layer.values)
        layer = replace(layer, values=values, notices=notices)
        if (path.parent / "run.json").is_file():  # a run's own file, whose paths are absolute
            moves = Moves.of_storage(layer.values.get("storage"), storage_around(path.parent))
            layer = replace(layer, values=moves.settings(layer.values))
        return _anchored(layer, path.parent, bool(overrides.get("model")))
    key = "model" if "reward" in overrides else ALGORITHMS[algorithm_in(overrides)].task.subject
    key = "model" if "env" in overrides and _looks_like_a_model(argument, path) else key
    key = "env" if "model" in overrides else key
    if key == "env" and "/" in argument and [*path.glob("run.json"), *path.glob("*/run.json")]:
        raise InputError(
            f"{argument} is a stored run. Go on with it by `rollyard resume`, or train anew from "
            "the experiment.yaml in a run's folder."
        )
    return _anchored(Layer("command line", {key: argument}), Path.cwd())


def _looks_like_a_model(argument: str, path: Path) -> bool:
    """An env's id may have a slash too, but it ends in a version."""
    is_on_the_hub = re.fullmatch(r"[\w.-]+/[\w.-]+(?<!\.py)", argument)
    is_named = is_on_the_hub and not re.search(r"-v\d+$", argument)
    return bool(is_named) or os.path.isfile(path / "config.json")  # noqa: PTH113


def _is_table(argument: str, path: Path) -> bool:
    """Whether it names logs: a file, or a folder that has some and is no run and no model."""
    if is_override(argument):
        return False
    if not os.path.isdir(path):  # noqa: PTH112  (`Path.is_dir` raises for a name that is too long)
        return path.suffix.lower() in TABLE_SUFFIXES or argument.startswith("minari:")
    names = [file.name.lower() for file in path.iterdir()]
    has_logs = any(name.endswith((*TABLE_SUFFIXES, SERVED_SUFFIX)) for name in names)
    return has_logs and not {"run.json", "config.json", "__init__.py"} & set(names)


def _refuse_what_is_no_experiment(argument: str, path: Path) -> None:
    """Each of these would be taken for an env's name or for YAML, and fail as that."""
    key, _, value = argument.partition("=")
    if is_override(argument):
        fix = f"{value} without `{key}=`" if key in _SUBJECTS else f"CartPole-v1 {argument}"
        raise InputError(
            f"{scrub(argument)} is a setting, and the experiment is missing. Put an experiment "
            f"file, an env, logs or a language model first, such as {scrub(fix)}."
        )
    if path.suffix.lower() in _DATASET_SUFFIXES or argument.startswith("minari:"):
        raise InputError(
            f"{argument} is a dataset. Name the env that it was logged in, or a language model, "
            f"and then the dataset, such as CartPole-v1 algorithm=bc dataset={argument}."
        )
    if path.suffix.lower() == ".zip":
        raise InputError(
            f"{argument} is an archive, and no experiment. A Stable-Baselines3 model becomes a "
            "policy with `rollyard import`."
        )


def _anchored(layer: Layer, folder: Path, has_model: bool = False) -> Layer:
    """`layer` with the files that it names made absolute, so that every process finds the same."""

    def reference(given: Any) -> Any:
        """A wrapper's or a constraint's reference is a key."""
        if isinstance(given, dict):
            return {anchored_reference(name, folder): item for name, item in given.items()}
        return anchored_reference(given, folder)

    def path(given: Any, anchored: Callable[[str, Path], str] = anchored_path) -> Any:
        is_local = isinstance(given, str) and given and not re.match(r"\w{2,}:/|minari:", given)
        return anchored(given, folder) if is_local else given

    values, has_model = layer.values, has_model or bool(layer.values.get("model"))
    model, player = partial(anchored_model, folder=folder), partial(anchored_player, folder=folder)
    dataset = partial(path, anchored=anchored_dataset if has_model else anchored_path)
    anchors: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("env", "tools", "callbacks", "wrappers", *REFERENCES), reference),
        **dict.fromkeys(("init_from", "reward_from"), partial(path, anchored=anchored_run)),
        **dict.fromkeys(("dataset", "evaluation.dataset"), dataset),
        **dict.fromkeys(("evaluation.opponent", "agents.fixed.*", "options.*"), player),
        "objective.subject_to": reference,
        "params.rllib.*": partial(anchored_reference, folder=folder),
        "evaluation.baseline": model if has_model else reference,
        "model": model,
        "reward": partial(anchored_reward, folder=folder),
        "chat_template": lambda given: given if is_template_text(str(given)) else path(given),
    }
    for key, anchor in anchors.items():
        values = _applied(anchor, values, key.split("."))
    return replace(layer, values=values, folder=folder)


def _applied(function: Callable[[Any], Any], value: Any, path: list[str]) -> Any:
    """Apply `function` to what lies at `path`, or to each item of a list there. * is any key."""
    if not path:
        return list(map(function, value)) if isinstance(value, list) else function(value)
    if not isinstance(value, dict):
        return value
    keys = [key for key in value if path[0] in (key, "*")]
    return value | {key: _applied(function, value[key], path[1:]) for key in keys}


def _complete(experiment: Experiment, layers: list[Layer]) -> Resolved:
    """Fill in what follows from other settings, so that the stored file says what really ran."""
    check_schedule(experiment, place_of(("schedule",), layers) or "")
    notices = [text for layer in layers for text in layer.notices]
    notices += experiment.params.fitted()[1] + experiment.params.about_budget(experiment.steps)
    if experiment.evaluation.env_config not in (None, experiment.env_config):
        notices.append("Scores are on evaluation.env_config, which differs from env_config.")
    notices += _unused_settings(experiment, layers) + experiment.spec.notices(experiment)
    notices += _untaught_bounds(experiment)
    resources = experiment.resources
    if resources.learners == 1:
        notices.append("resources.learners: a single learner runs in the trial's own process.")
        resources = resources.model_copy(update={"learners": 0})
    completed = {
        "resources": resources,
        "name": experiment.name or _name_of(experiment),
    }
    experiment = with_fitted_params(experiment.model_copy(update=completed))
    # With room for the paths that are made absolute when the run is stored.
    if len(to_yaml(experiment).encode()) > yaml_text.MAX_BYTES - 4096:
        raise yaml_text.too_large("The settings in full")
    return Resolved(experiment, notices, layers)


def _name_of(experiment: Experiment) -> str:
    if experiment.spec.task.subject == "dataset" and experiment.datasets:
        return Path(experiment.datasets[0]).stem[:200] or "logs"
    env = experiment.env or experiment.algorithm
    if game := packaged_game(env):
        return game.partition(":")[0].rpartition(".")[2]
    file, name = split_file_reference(env) or (Path(), env.rpartition(":")[2])
    return (name or file.stem or "env")[:200]


def _unused_settings(experiment: Experiment, layers: list[Layer]) -> list[str]:
    """A stored experiment gives every key, so one at its default is never remarked on."""
    notices = []
    changing = {key for stage in experiment.schedule.values() for key in stage}
    memory = ("policy.memory_size", "policy.memory", "none")
    for key, needed, off in (memory, *experiment.params.dependencies):
        section, _, name = key.partition(".")
        default = type(getattr(experiment, section)).model_fields[name].default
        is_set = place_of((section, name), layers) and setting_of(experiment, key) != default
        may_change = needed in changing or experiment.search is not None
        if is_set and setting_of(experiment, needed) == off and not may_change:
            notices.append(f"{key} does nothing while {needed} is {off}.")
    for step in experiment.schedule:
        if step >= experiment.steps:
            notices.append(
                f"schedule.{step} does nothing: training ends at step {experiment.steps:,}."
            )
    return notices


def _untaught_bounds(experiment: Experiment) -> list[str]:
    taught, objective = experiment.taught_bounds, experiment.objective
    if not (objective.teach and (labels := [b.label for b in objective.bounds if b not in taught])):
        return []
    reason = experiment.spec.why_bounds_only_choose(experiment)
    return [
        f"objective.subject_to: training does not learn to keep {', '.join(labels)} within bounds, "
        f"since {reason or 'a function is known only after an episode'}. Such a bound only chooses "
        "among policies."
    ]
