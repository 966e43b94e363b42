"""The settings of an experiment on a language model, and those that it refuses."""

from collections.abc import Mapping
from typing import Any

from rollyard.config.conflicts import given_among
from rollyard.config.fields import ConflictError
from rollyard.config.registry import names_for
from rollyard.config.schema import Experiment
from rollyard.config.spec import AlgorithmSpec, TaskKind

MODEL_SETTINGS = frozenset(
    {"model", "model_revision", "reward", "evaluation.dataset"}
    | {"chat_template", "chat_template_kwargs", "tools"}
)
# Every algorithm for an env reads these, so they are not among that task's `settings`.
_ONLY_FOR_ENVS = (
    *("agents", "keep_normalizers", "evaluation.max_steps"),
    *("evaluation.opponent", "resources.env_copies"),
)
EPISODE_SETTINGS = frozenset({"env", "env_config", "max_episode_steps"})
# A tool call alone takes dozens of tokens. Without a KL penalty, a group that ties costs no update.
_EPISODE_DEFAULTS = {"max_new_tokens": 256, "kl_coef": 0.0, "resamples": 2}
_UNUSED = "a language model has no use for this. Leave it out."


class _LanguageModel(TaskKind):
    task_class = "rollyard.tasks.language.task:LanguageTask"
    subject = chosen_by = "model"
    settings = tuple(sorted(MODEL_SETTINGS))

    def defaults(self, asked: Mapping[str, Any], spec: AlgorithmSpec) -> dict[str, Any]:
        if "env" not in spec.uses or not (asked.get("env") or asked.get("tools")):
            return {}
        known = spec.params.model_fields
        return {"params": {key: value for key, value in _EPISODE_DEFAULTS.items() if key in known}}

    def check_choice(self, experiment: Experiment) -> None:
        if experiment.model is None:
            raise ConflictError(
                ["algorithm"],
                f"{experiment.algorithm} trains a language model. In place of an env, add a line "
                "such as `model: HuggingFaceTB/SmolLM2-135M-Instruct`.",
            )
        if experiment.spec.task is not self:
            raise ConflictError(
                ["algorithm", "model"],
                f"{experiment.algorithm} does not train a language model. These do: "
                f"{names_for(self)}.",
            )
        if unused := given_among(experiment, _ONLY_FOR_ENVS):
            raise ConflictError(unused[:1], _UNUSED)
        if experiment.env is None:
            if unused := given_among(experiment, ["env_config", "evaluation.env_config"]):
                raise ConflictError(unused[:1], "this is for an `env`. Name one, or leave it out.")
            limits = given_among(experiment, ["max_episode_steps", "resources.step_timeout"])
            if limits and not experiment.tools:
                raise ConflictError(
                    limits[:1], "this is for an `env` or for `tools`. Name some, or leave it out."
                )
        elif experiment.evaluation.dataset is not None and experiment.dataset is None:
            raise ConflictError(
                ["evaluation.dataset"], "the env would get no rows in training. Add a `dataset`."
            )

    def why_unused(self, key: str, algorithm: str) -> str:
        if key in EPISODE_SETTINGS:
            return f"{algorithm} plays no episodes. Leave this out, or use grpo, rloo or ppo."
        return _UNUSED

    def why_foreign(self, key: str) -> str:
        if key == "evaluation.dataset":
            return "this is for logs with no env, or for a language model. Leave it out."
        return "this is for a language model. Name one as `model`, or leave this out."


LANGUAGE = _LanguageModel()
