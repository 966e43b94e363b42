"""Rollyard: from a Gymnasium environment to a good policy, with the evidence for it."""

import importlib
from typing import TYPE_CHECKING, Any

from rollyard.errors import InputError, RollyardError, RunError

if TYPE_CHECKING:
    from rollyard.api.policies import evaluate, load_policy, make_env
    from rollyard.api.training import train
    from rollyard.environment.compiled import CompiledEnv
    from rollyard.policy.policy import Policy
    from rollyard.policy.score import Score
    from rollyard.sweep.launch import TrainResult

__all__ = [
    "CompiledEnv",
    "InputError",
    "Policy",
    "RollyardError",
    "RunError",
    "Score",
    "TrainResult",
    "evaluate",
    "load_policy",
    "make_env",
    "train",
]

# Imported on first use, so that `--help` and a mistyped key answer at once.
_HOMES = {
    "CompiledEnv": "environment.compiled",
    "Policy": "policy.policy",
    "Score": "policy.score",
    "TrainResult": "sweep.launch",
    "evaluate": "api.policies",
    "load_policy": "api.policies",
    "make_env": "api.policies",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollyard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rollyard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
