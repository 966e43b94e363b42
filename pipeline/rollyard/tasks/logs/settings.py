"""The settings of an experiment on logs with no env, and those that it refuses."""

from collections.abc import Mapping
from typing import Any

from rollyard.config.conflicts import given_among
from rollyard.config.fields import ConflictError
from rollyard.config.registry import ALGORITHMS, names_for
from rollyard.config.schema import Experiment
from rollyard.config.spec import TaskKind
from rollyard.tasks.env.settings import OneAgent

LOGS_SETTINGS = frozenset({"dataset", "columns", "evaluation.dataset", "evaluation.baseline"})
# Every algorithm for an env reads these, so they are not among that task's `settings`.
_ONLY_FOR_ENVS = (
    *("agents", "keep_normalizers", "params.num_envs", "policy.huge_bound"),
    *("evaluation.episodes", "evaluation.periodic_episodes", "evaluation.max_steps"),
    *("evaluation.env_config", "evaluation.opponent", "resources.env_copies"),
    "resources.step_timeout",
)
_UNUSED = "logs with no env have no use for this. Leave it out."


class _Logs(TaskKind):
    task_class = "rollyard.tasks.logs.task:LogsTask"
    subject = "dataset"
    default_algorithm = "iql"
    settings = ("columns",)

    def is_chosen(self, asked: Mapping[str, Any]) -> bool:
        """By a dataset in the place of an env, unless the algorithm has a task of another kind."""
        spec = ALGORITHMS.get(str(asked.get("algorithm")).lower())
        given = {
            key for key in ("env", "model", "dataset", "columns") if asked.get(key) is not None
        }
        is_for_an_env = spec is None or isinstance(spec.task, OneAgent)
        return is_for_an_env and bool(given) and not given & {"env", "model"}

    def check_choice(self, experiment: Experiment) -> None:
        if experiment.spec.task is not self:
            raise ConflictError(
                ["algorithm"],
                f"{experiment.algorithm} needs an env. Add one, such as `env: CartPole-v1`, or "
                f"choose one that learns from logs alone: {names_for(self)}.",
            )
        if experiment.dataset is None:
            raise ConflictError(["columns"], "these are of a dataset. Name its file as `dataset`.")
        if unused := given_among(experiment, _ONLY_FOR_ENVS):
            raise ConflictError(unused[:1], _UNUSED)

    def why_unused(self, key: str, algorithm: str) -> str:
        return _UNUSED

    def why_foreign(self, key: str) -> str:
        return (
            "this is for logs with no env. With an env, give the file the names that `rollyard "
            "record` gives, and leave this out."
        )


LOGS = _Logs()
