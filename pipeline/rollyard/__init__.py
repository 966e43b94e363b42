"""Rollyard: from a Gymnasium environment to a good policy, with the evidence for it."""

import pkgutil
from typing import TYPE_CHECKING, Any

from rollyard.core.errors import InputError, RollyardError, RunError, Stop

if TYPE_CHECKING:
    from rollyard.api.comparing import CompareResult, compare
    from rollyard.api.policies import evaluate, load_policy, make_env, record, trajectories
    from rollyard.api.results import SeedsResult, TrainResult, TuneResult
    from rollyard.api.tables import history, runs
    from rollyard.api.training import resume, train, train_seeds, tune
    from rollyard.core.scores import Score
    from rollyard.environment.compiled import CompiledEnv, CompiledGame, CompiledParallelEnv
    from rollyard.policy.policy import SingleAgentPolicy as Policy
    from rollyard.policy.team import Team
    from rollyard.tasks.recording import Recording

__version__ = "0.3.0"

__all__ = [
    "CompareResult",
    "CompiledEnv",
    "CompiledGame",
    "CompiledParallelEnv",
    "InputError",
    "Policy",
    "Recording",
    "RollyardError",
    "RunError",
    "Score",
    "SeedsResult",
    "Stop",
    "Team",
    "TrainResult",
    "TuneResult",
    "compare",
    "evaluate",
    "history",
    "load_policy",
    "make_env",
    "record",
    "resume",
    "runs",
    "train",
    "train_seeds",
    "trajectories",
    "tune",
]

# Imported on first use, so that `--help` and a mistyped key answer at once.
_HOMES = {
    "CompiledEnv": "environment.compiled:CompiledEnv",
    "CompiledGame": "environment.compiled:CompiledGame",
    "CompiledParallelEnv": "environment.compiled:CompiledParallelEnv",
    "Team": "policy.team:Team",
    "Policy": "policy.policy:SingleAgentPolicy",
    "Recording": "tasks.recording:Recording",
    "Score": "core.scores:Score",
    **{name: f"api.comparing:{name}" for name in ("CompareResult", "compare")},
    **{name: f"api.results:{name}" for name in ("SeedsResult", "TrainResult", "TuneResult")},
    **{name: f"api.policies:{name}" for name in ("evaluate", "load_policy", "make_env", "record")},
    "trajectories": "api.policies:trajectories",
    **{name: f"api.tables:{name}" for name in ("history", "runs")},
    **{name: f"api.training:{name}" for name in ("resume", "train", "train_seeds", "tune")},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollyard' has no attribute {name!r}")
    return pkgutil.resolve_name(f"rollyard.{_HOMES[name]}")


def __dir__() -> list[str]:
    return __all__
