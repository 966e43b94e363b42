"""The module paths of release 0.1.0 that its checkpoints pickle, or that programs import."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Both without the leading "rollyard.". An entry never leaves this table.
MOVED = {
    "datasets": "data",
    "datasets.reading": "data.reading",
    "environment.actions": "environment.spaces.actions",
    "environment.inputs": "environment.spaces.inputs",
    "environment.observations": "environment.spaces.observations",
    "environment.states": "environment.spaces.states",
    "errors": "core.errors",
    "experiment": "config",
    "experiment.algorithms": "core.registry",
    "experiment.explanations": "config.explanations",
    "policy.mlp": "policy.numpy_networks",
    "policy.score": "core.scores",
    "policy.table": "policy.numpy_networks",
    "policy.world_model": "policy.numpy_networks",
    "rllib.algorithm": "algorithms.ppo.rllib.algorithm",
    "rllib.config": "algorithms.ppo.rllib.config",
    "rllib.env_runner": "algorithms.ppo.rllib.env_runner",
    "rllib.learner": "algorithms.ppo.rllib.learner",
    "rllib.module": "algorithms.ppo.rllib.module",
    "tracking.run_folder": "storage.run_folder",
}


class _Finder:
    """Makes each old module on demand, with the names that the new one defines."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.startswith("rollyard.") and name.removeprefix("rollyard.") in MOVED:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary empty module will do."""

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(
            f"rollyard.{MOVED[module.__name__.removeprefix('rollyard.')]}"
        )
        vars(module).update({k: v for k, v in vars(new).items() if not k.startswith("__")})


def keep_old_paths() -> None:
    sys.meta_path.append(_Finder())
