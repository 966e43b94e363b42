"""The sources of settings (a preset, a file, overrides), and how they stack."""

import copy
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollyard.config import yaml_text
from rollyard.config.registry import ALGORITHMS, chosen_task, spec_for
from rollyard.config.rewards import names_another_kind
from rollyard.config.spec import AlgorithmSpec, TaskKind
from rollyard.config.yaml_text import KeyPath
from rollyard.core.errors import InputError

# No default or preset sets these, so a null for one can only mean "without it".
_CLEARED_BY_NULL = (
    ("objective", "subject_to"),
    ("objective",),
    ("stop",),
    ("evaluation", "scenarios"),
    ("evaluation", "grid"),
    ("randomize",),
)


@dataclass(frozen=True)
class Layer:
    source: str
    values: dict[str, Any]
    lines: dict[KeyPath, int] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    folder: Path = Path()  # where the files that it names are looked for

    def locate(self, path: KeyPath) -> str | None:
        """Where this layer sets `path`, if it does."""
        value: Any = self.values
        for key in path:
            if not isinstance(value, dict):
                break
            by_name = {str(name): item for name, item in value.items()}
            if key not in by_name:
                return None
            value = by_name[key]
        return f"{self.source}:{self.lines[path]}" if path in self.lines else self.source


def file_layer(path: Path) -> Layer:
    try:
        with path.open("rb") as stream:
            text = stream.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read this experiment file: {error.strerror}.") from None
    return text_layer(text, str(path), is_typed=True)


def text_layer(text: str | bytes, source: str, is_typed: bool = False) -> Layer:
    document = yaml_text.parse(text, source, is_typed)
    if not isinstance(document.value, dict):
        raise InputError(
            f"{source}: expected lines of `key: value`, such as `env: CartPole-v1`, "
            "with a space after each colon."
        )
    return Layer(source, document.value, document.lines)


def algorithm_in(asked: Mapping[str, Any]) -> str:
    """The algorithm that some unchecked settings name, or else the default one."""
    name = str(asked.get("algorithm")).lower()
    return name if name in ALGORITHMS else (chosen_task(asked) or TaskKind).default_algorithm


def starting_layers(asked: Mapping[str, Any]) -> list[Layer]:
    """What lies under the `asked` settings: their algorithm's defaults, and any preset."""
    name, tasks = algorithm_in(asked), ALGORITHMS.tasks
    layers = [Layer("defaults", task.implied_settings(asked, ALGORITHMS[name])) for task in tasks]
    spec = spec_for(name, merge([*layers, Layer("", dict(asked))]))
    layers.append(Layer("defaults", {"algorithm": name}))
    layers += [Layer("defaults", spec.defaults), Layer("defaults", spec.task.defaults(asked, spec))]
    if str(asked.get("preset", "auto")).lower() == "auto":
        layers.append(_preset_layer(asked, spec.presets))
    runners, fields = section_in(asked, ["resources"]).get("env_runners"), spec.params.model_fields
    if type(runners) is int and "num_envs" in fields:
        usual = section_in(merge(layers), ["params"]).get("num_envs", fields["num_envs"].default)
        if usual < runners:
            layers.append(Layer("resources.env_runners", {"params": {"num_envs": runners}}))
    return layers


def undecided_keys(spec: AlgorithmSpec, layers: Iterable[Layer]) -> list[str]:
    """Those that would follow the env, and that neither a preset nor the user has set."""
    values = merge(layer for layer in layers if layer.source != "defaults")

    def is_set(key: str) -> bool:
        *sections, name = key.split(".")
        return name in section_in(values, sections)

    # A notice says that such a key does nothing, which a default must not make untrue.
    held = {needed for key, needed, _ in spec.params.dependencies if is_set(key)}
    return [key for key in spec.follow_the_env if not is_set(key) and key not in held]


def _preset_layer(asked: Mapping[str, Any], path: Path | None) -> Layer:
    """The first preset whose pattern fits the env of the `asked` settings."""
    env, algorithm = str(asked.get("env")), algorithm_in(asked)
    is_atari_without_screen = section_in(asked, ["env_config"]).get("obs_type") == "ram"
    if path is None or is_atari_without_screen:
        return Layer("no preset", {})
    presets = yaml_text.parse(path.read_bytes(), path.name).value
    by_pattern = presets.get(algorithm, {})
    fitting = (values for ids, values in by_pattern.items() if re.fullmatch(ids, env))
    return Layer(f"the preset for {env}", next(fitting, {}))


def command_line_layer(overrides: Iterable[str]) -> Layer:
    source = "command line"
    pairs = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not text.strip():
            raise InputError(
                f"{source}: {override!r} is not KEY=VALUE. Write it like params.lr=1e-3, "
                "with no spaces around the equals sign."
            )
        # Nobody writes a comment inside an argument: `name="run #2"` means all of it.
        is_text = "#" in text and text.lstrip()[0] not in "'\"[{"
        value = text if is_text else yaml_text.parse(text, f"{source}: {key}").value
        pairs.append((key.strip(), value))
    return _dotted_layer(source, pairs)


def is_override(argument: str) -> bool:
    """A path may hold an equals sign too."""
    return bool(re.match(r"[\w.]+=", argument)) and not os.path.exists(argument)  # noqa: PTH110


def without_overrides(arguments: Iterable[str]) -> tuple[list[str], Layer]:
    """The arguments that name runs, and the layer of the others."""
    names, overrides = list[str](), list[str]()
    for argument in arguments:
        (overrides if is_override(argument) else names).append(argument)
    return names, command_line_layer(overrides)


def keyword_layer(settings: Mapping[str, Any]) -> Layer:
    notices: list[str] = []
    pairs = [(key, _plain(value, key, notices)) for key, value in settings.items()]
    return replace(_dotted_layer("arguments", pairs), notices=list(dict.fromkeys(notices)))


def merge(layers: Iterable[Layer]) -> dict[str, Any]:
    """Later layers win, key by key. A list is replaced whole, and so is another kind of reward."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if names_another_kind(layer.values.get("reward"), merged.get("reward")):
            del merged["reward"]
        merged = overlay(merged, copy.deepcopy(layer.values))
        for *sections, name in _CLEARED_BY_NULL:
            given, kept = section_in(layer.values, sections), section_in(merged, sections)
            if name in given and given[name] is None:
                del kept[name]
    return merged


def section_in(values: Any, path: list[str]) -> dict[str, Any]:
    for name in path:
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def overlay(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: overlay(below.get(key), value) for key, value in above.items()}
    # A section whose lines are all commented out reads as null, and changes nothing.
    return below if above is None and isinstance(below, dict) else above


def _dotted_layer(source: str, pairs: list[tuple[str, Any]]) -> Layer:
    values: dict[str, Any] = {}
    for key, value in pairs:
        names = key.split(".")
        if not all(names) or len(names) > yaml_text.MAX_DEPTH:
            raise InputError(f"{source}: {key!r} is not a dotted path, such as params.lr.")
        for name in reversed(names):
            value = {name: value}
        values = _join(values, value, source, ())
    return Layer(source, values)


def _join(first: Any, second: Any, source: str, path: KeyPath) -> dict[str, Any]:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise InputError(f"{source}: {'.'.join(path)} is set twice. Keep one of the two.")
    return first | {
        key: _join(first[key], value, source, (*path, str(key))) if key in first else value
        for key, value in second.items()
    }


def _plain(value: Any, key: str, notices: list[str]) -> Any:
    """`value` as it would read from a file, since the run is stored as one."""
    is_array = bool(getattr(value, "shape", ()))
    if (is_array or isinstance(value, tuple | os.PathLike)) and key.startswith("env_config"):
        notices.append(
            f"{key} is a {type(value).__name__}, and reaches the env as a file would give it: a "
            "list or text. To keep its type, pass a function that builds the env with it."
        )
    if is_array and math.prod(value.shape) > yaml_text.MAX_VALUES:
        raise yaml_text.too_large(f"arguments: {key}")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {
            _plain(name, key, notices): _plain(item, f"{key}.{name}", notices)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, key, notices) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise InputError(
        f"arguments: {key} is a {type(value).__name__}, which an experiment file cannot hold. "
        "Pass a function that builds the env with it instead."
    )
