"""Rollyard: from a Gymnasium environment to a good policy, with the evidence for it."""

import importlib
from typing import TYPE_CHECKING, Any

from rollyard.errors import InputError, RollyardError, RunError

if TYPE_CHECKING:
    from rollyard.api.comparing import CompareResult, compare
    from rollyard.api.policies import evaluate, load_policy, make_env, record
    from rollyard.api.training import resume, train, train_seeds, tune
    from rollyard.datasets.recording import Recording
    from rollyard.environment.compiled import CompiledEnv
    from rollyard.policy.policy import Policy
    from rollyard.policy.score import Score
    from rollyard.sweep.outcomes import SeedsResult, TrainResult, TuneResult

__version__ = "0.2.0"

__all__ = [
    "CompareResult",
    "CompiledEnv",
    "InputError",
    "Policy",
    "Recording",
    "RollyardError",
    "RunError",
    "Score",
    "SeedsResult",
    "TrainResult",
    "TuneResult",
    "compare",
    "evaluate",
    "load_policy",
    "make_env",
    "record",
    "resume",
    "train",
    "train_seeds",
    "tune",
]

# Imported on first use, so that `--help` and a mistyped key answer at once.
_HOMES = {
    "CompareResult": "api.comparing",
    "CompiledEnv": "environment.compiled",
    "Policy": "policy.policy",
    "Recording": "datasets.recording",
    "Score": "policy.score",
    "SeedsResult": "sweep.outcomes",
    "TrainResult": "sweep.outcomes",
    "TuneResult": "sweep.outcomes",
    "compare": "api.comparing",
    "evaluate": "api.policies",
    "load_policy": "api.policies",
    "make_env": "api.policies",
    "record": "api.policies",
    "resume": "api.training",
    "train": "api.training",
    "train_seeds": "api.training",
    "tune": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollyard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rollyard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
