"""Settings that are given from Python, where classes and functions may stand for references."""

from dataclasses import replace
from typing import Any

from rollyard.config.layers import Layer, keyword_layer
from rollyard.config.loading import REFERENCES
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy

_SECTIONS = "", "policy", "evaluation", "objective", "agents", "agents.fixed", "reward"
_NAMING_CODE = (
    *("wrappers", "objective.subject_to", "evaluation.opponent", "reward", "reward.function"),
    *("tools", *REFERENCES),
)


def settings_layer(settings: dict[str, Any]) -> Layer:
    notices: list[str] = []
    layer = keyword_layer(_named(settings, notices))
    return replace(layer, notices=notices + layer.notices)


def _named(value: Any, notices: list[str], key: str = "") -> Any:
    """Replace each class and function by the reference that a file would hold."""
    if key in _SECTIONS and isinstance(value, dict):
        return {
            name: _named(item, notices, f"{key}.{name}".lstrip(".")) for name, item in value.items()
        }
    if key in ("wrappers", "callbacks", "reward", "tools") and isinstance(value, list | tuple):
        return [_named(item, notices, key) for item in value]
    if key in ("wrappers", "objective.subject_to") and isinstance(value, dict):
        return {_named(name, notices, key): settings for name, settings in value.items()}
    if isinstance(value, Policy):
        raise InputError(f"{key}: name a run or a policy's folder, which `policy.save` writes.")
    is_callback = key == "callbacks" and not isinstance(value, str | None)
    names_code = key in _NAMING_CODE or key.startswith("agents.fixed.")
    if is_callback or (names_code and callable(value)):
        from rollyard.environment.loading.passed_objects import as_named

        reference, remarks = as_named(value, key)
        notices += remarks
        return reference
    return value
