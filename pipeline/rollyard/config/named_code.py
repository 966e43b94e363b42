"""The code that settings name, which runs when they are used."""

import json
import re
from pathlib import Path
from typing import Any

from rollyard.config.agents import packaged_game
from rollyard.config.layers import text_layer
from rollyard.config.places import split_file_reference
from rollyard.config.schema import Experiment, wrapper_parts
from rollyard.core.trust import digest_of_values

# An id finds only what is registered. The two that are left out import a module that they are told.
_REGISTERED_ID = re.compile(r"(?!GymV2\dEnvironment)[\w/-]+")
_OURS = re.compile(r"rollyard\.environment\.classic\.\w+:[A-Z]\w+")
_GYMNASIUMS_WRAPPER = re.compile(r"gymnasium\.wrappers(\.\w+)?:[A-Z]\w+")
_GAME_FACTORIES = "", "env", "parallel_env", "raw_env"
_NAMING_NO_CODE = "name", "tags", "storage", "tracking_uri", "resources"


def references_in(experiment: Experiment) -> list[str]:
    """Those that could lead to any function at all, such as os:system."""
    env = experiment.env
    wrappers = [wrapper_parts(wrapper)[0] for wrapper in experiment.wrappers]
    named = [] if env is None or _is_a_known_env(env) else [env]
    named += [name for name in wrappers if not _GYMNASIUMS_WRAPPER.fullmatch(name)]
    searched = re.findall(r'"([^"]+:\w+)"', json.dumps(experiment.search))
    return named + experiment.own_code + searched


def pickles_in(experiment: Experiment) -> list[Path]:
    files = (parts[0] for parts in map(split_file_reference, references_in(experiment)) if parts)
    return [file for file in files if file.suffix == ".pkl" and file.is_file()]


def digest_of_settings(file: Path) -> str:
    """It stays the same when a number or a label is edited, since those name no code."""
    values = text_layer(file.read_bytes(), str(file)).values
    kept = {key: value for key, value in values.items() if key not in _NAMING_NO_CODE}
    return digest_of_values(["settings", _texts_of(kept), values.get("trust_remote_code")])


def _texts_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _texts_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_texts_of, value))
    return None if isinstance(value, int | float) else value


def _is_a_known_env(env: str) -> bool:
    if game := packaged_game(env):
        return game.partition(":")[2] in _GAME_FACTORIES
    return bool(_REGISTERED_ID.fullmatch(env) or _OURS.fullmatch(env))
