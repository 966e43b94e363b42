"""PPO's checkpoint, in RLlib's layout but written and read without importing RLlib.

`Algorithm.from_checkpoint` therefore opens the checkpoints of any run.
"""

import json
import operator
import pickle
import pkgutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.config.loading import to_yaml
from rollyard.config.schema import Experiment, RuntimeEnv
from rollyard.core.errors import InputError
from rollyard.environment.report import RecentEpisodes

FORMAT_VERSION = 1
METADATA_FILE = "rllib_checkpoint.json"
_ALGORITHM, _RUNNER = "algorithm_state.pkl", "env_runner/state.pkl"
_LEARNER = "learner_group/learner/state.pkl"
_MODULE = "learner_group/learner/rl_module/default_policy/module_state.pkl"
_EMPTY = "learner_group/state.pkl", "learner_group/learner/rl_module/module_state.pkl"
_PREFIX = "network."


@dataclass(frozen=True)
class Checkpoint:
    env_steps: int
    episodes: RecentEpisodes
    masked: bool
    network: dict[str, np.ndarray]
    updater: dict[str, Any]
    collector: dict[str, Any]

    def save(self, folder: Path, experiment: Experiment) -> None:
        # These two may hold secrets, and RLlib's config has no use for them.
        experiment = experiment.model_copy(
            update={"runtime_env": RuntimeEnv(), "tracking_uri": None}
        )
        config = _Call("rollyard.algorithms.ppo.rllib.config:config_from_yaml", to_yaml(experiment))
        files: dict[str, Any] = {name: {} for name in _EMPTY} | {
            _ALGORITHM: progress_state(self.env_steps, self.episodes, self.masked),
            _RUNNER: {"collector": self.collector},
            _LEARNER: {"trainer": self.updater},
            _MODULE: {_PREFIX + name: array for name, array in self.network.items()},
            "class_and_ctor_args.pkl": {
                "class": _Named("rollyard.rllib:PPO"),
                "ctor_args_and_kwargs": ((config,), {}),
            },
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as stream:
                pickle.dump(content, stream)
        metadata = {
            "checkpoint_version": "2.1",  # of RLlib's layout
            "ray_version": version("ray"),
            "rollyard_format_version": FORMAT_VERSION,
        }
        (folder / METADATA_FILE).write_text(json.dumps(metadata))

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        read_metadata(folder)
        algorithm, runner, learner, module = (
            pickle.loads((folder / name).read_bytes())
            for name in (_ALGORITHM, _RUNNER, _LEARNER, _MODULE)
        )
        network = {name.removeprefix(_PREFIX): array for name, array in module.items()}
        return cls(*progress_in(algorithm), network, learner["trainer"], runner["collector"])


def read_metadata(folder: Path) -> dict[str, Any]:
    file = folder / METADATA_FILE
    saved: dict[str, Any] = json.loads(file.read_bytes()) if file.is_file() else {}
    if saved.get("rollyard_format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a newer Rollyard. Upgrade it to restore this.")
    return saved


def progress_state(env_steps: int, episodes: RecentEpisodes, masked: bool) -> dict[str, Any]:
    returns, lengths = ([episode[part] for episode in episodes.latest] for part in (0, 1))
    return {"progress": (env_steps, returns, lengths), "episodes": episodes.count, "masked": masked}


def progress_in(state: dict[str, Any]) -> tuple[int, RecentEpisodes, bool]:
    """The arguments of `progress_state`."""
    env_steps, returns, lengths = state["progress"]
    if "episodes" in state:
        count = state["episodes"]
    else:  # release 0.1.0 counted them only among RLlib's metrics, from the first update on
        total = state["metrics_logger"]["stats"].get("env_runners--num_episodes_lifetime", {})
        count = int(total.get("lifetime_sum", 0))
    latest = list(zip(returns, lengths, strict=True))
    return env_steps, RecentEpisodes(count, latest, max(len(latest), 100)), state["masked"]


@dataclass(frozen=True)
class _Named:
    """It unpickles as the object of that name, which pickling then need not import."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


@dataclass(frozen=True)
class _Call:
    """It unpickles as what the named function returns for the argument."""

    function: str
    argument: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (_Named(self.function), self.argument)
