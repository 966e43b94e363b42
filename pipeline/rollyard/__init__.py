"""Rollyard: from a Gymnasium environment to a good policy, with the evidence for it."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:  # `as` tells a type checker that the name is public
    from rollyard.api.comparing import CompareResult as CompareResult
    from rollyard.api.comparing import compare as compare
    from rollyard.api.policies import evaluate as evaluate
    from rollyard.api.policies import load_policy as load_policy
    from rollyard.api.policies import make_env as make_env
    from rollyard.api.policies import record as record
    from rollyard.api.policies import trajectories as trajectories
    from rollyard.api.results import SeedsResult as SeedsResult
    from rollyard.api.results import TrainResult as TrainResult
    from rollyard.api.results import TuneResult as TuneResult
    from rollyard.api.scores import Score as Score
    from rollyard.api.tables import history as history
    from rollyard.api.tables import runs as runs
    from rollyard.api.training import resume as resume
    from rollyard.api.training import train as train
    from rollyard.api.training import train_seeds as train_seeds
    from rollyard.api.training import tune as tune
    from rollyard.core.errors import InputError as InputError
    from rollyard.core.errors import RollyardError as RollyardError
    from rollyard.core.errors import RunError as RunError
    from rollyard.core.errors import Stop as Stop
    from rollyard.environment.compiled import CompiledEnv as CompiledEnv
    from rollyard.environment.compiled import CompiledGame as CompiledGame
    from rollyard.environment.compiled import CompiledParallelEnv as CompiledParallelEnv
    from rollyard.policy.policy import Policy as Policy
    from rollyard.policy.team import Team as Team
    from rollyard.tasks.env.recording import Recording as Recording

__version__ = "0.3.0"

# Imported on first use, so that `--help` and a mistyped key answer at once. `attach_stub` is not
# used, since it cannot read a stub in the zip file that an MLflow model imports Rollyard from.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "api.comparing": ["CompareResult", "compare"],
        "api.policies": ["evaluate", "load_policy", "make_env", "record", "trajectories"],
        "api.results": ["SeedsResult", "TrainResult", "TuneResult"],
        "api.scores": ["Score"],
        "api.tables": ["history", "runs"],
        "api.training": ["resume", "train", "train_seeds", "tune"],
        "core.errors": ["InputError", "RollyardError", "RunError", "Stop"],
        "environment.compiled": ["CompiledEnv", "CompiledGame", "CompiledParallelEnv"],
        "policy.policy": ["Policy"],
        "policy.team": ["Team"],
        "tasks.env.recording": ["Recording"],
    },
)
