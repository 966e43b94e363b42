"""The settings of an experiment on a language model, and those that it refuses."""

from rollyard.config.conflicts import given_among
from rollyard.config.fields import ConflictError
from rollyard.config.registry import names_for
from rollyard.config.schema import Experiment
from rollyard.config.spec import TaskKind

MODEL_SETTINGS = frozenset(
    {"model", "model_revision", "reward", "evaluation.dataset"}
    | {"chat_template", "chat_template_kwargs", "tools"}
)
# Every algorithm for an env reads these, so they are not among that task's `settings`.
_ONLY_FOR_ENVS = (
    *("agents", "keep_normalizers", "evaluation.max_steps", "evaluation.env_config"),
    *("evaluation.opponent", "resources.env_copies", "resources.step_timeout"),
)
_UNUSED = "a language model has no use for this. Leave it out."


class _LanguageModel(TaskKind):
    task_class = "rollyard.tasks.language.task:LanguageTask"
    subject = chosen_by = "model"
    settings = tuple(sorted(MODEL_SETTINGS))

    def check_choice(self, experiment: Experiment) -> None:
        if experiment.model is None:
            raise ConflictError(
                ["algorithm"],
                f"{experiment.algorithm} trains a language model. In place of an env, add a line "
                "such as `model: HuggingFaceTB/SmolLM2-135M-Instruct`.",
            )
        if experiment.env is not None:
            raise ConflictError(["env", "model"], "an experiment has one of these, never both.")
        if experiment.spec.task is not self:
            raise ConflictError(
                ["algorithm", "model"],
                f"{experiment.algorithm} does not train a language model. These do: "
                f"{names_for(self)}.",
            )
        if unused := given_among(experiment, _ONLY_FOR_ENVS):
            raise ConflictError(unused[:1], _UNUSED)

    def why_unused(self, key: str, algorithm: str) -> str:
        return _UNUSED

    def why_foreign(self, key: str) -> str:
        if key == "evaluation.dataset":
            return "this is for logs with no env, or for a language model. Leave it out."
        return "this is for a language model. Name one as `model`, or leave this out."


LANGUAGE = _LanguageModel()
