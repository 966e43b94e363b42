"""Where a language model is, and its `reward`, which docs/language-rewards.md explains."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_serializer, model_validator

from rollyard.config.agents import is_rule
from rollyard.config.fields import AnyCase, NotNegative, Number, Section, Switch, Text
from rollyard.config.places import anchored_path, anchored_reference, is_job, lasting_path

Check = Literal["exact_answer", "number", "json"]
# Each kind of reward, and the further keys that it reads.
_KINDS = {
    "function": (),
    "check": ("column", "tolerance"),
    "regex": (),
    "model": (),
    "classifier": ("label", "with_prompt"),
    "judge": ("principles",),
}
_NAMING_A_MODEL = "model", "classifier", "judge"


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


def _spelled_out(reward: Any) -> Any:
    """A reward may be written as one word: a check, a function's reference or a reward model."""
    if not isinstance(reward, str):
        return reward
    if reward.lower() in get_args(Check):
        return {"check": reward}
    return {"function" if is_rule(reward) else "model": reward}


class Reward(Section):
    function: Text | None = None
    check: Annotated[Check, AnyCase] | None = None
    regex: Text | None = None
    model: Text | None = None
    classifier: Text | None = None
    judge: Text | None = None
    revision: Text | None = None
    column: Text = "answer"
    tolerance: NotNegative = 0.0
    label: Text | None = None
    with_prompt: Switch = False
    principles: Annotated[list[Text], BeforeValidator(_as_list), Field(max_length=100)] = []
    must_finish: Switch | None = None  # by default a check fails a cut completion
    weight: Number = 1.0
    name: Annotated[Text, Field(max_length=60)] | None = None

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def model_name(self) -> str | None:
        return self.model or self.classifier or self.judge

    @property
    def fails_if_cut(self) -> bool:
        return self.check is not None if self.must_finish is None else self.must_finish

    @property
    def title(self) -> str:
        """What its metrics are named after."""
        function = self.function and self.function.rpartition(":")[2]
        return self.name or function or self.check or self.kind

    @model_serializer(mode="wrap")
    def _without_other_kinds(self, as_usual: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        unread = {key for kind, keys in _KINDS.items() if kind != self.kind for key in keys}
        return {k: v for k, v in as_usual(self).items() if v is not None and k not in unread}

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"expected a regular expression ({error})") from None
        return pattern

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"expected exactly one of {', '.join(_KINDS)}")
        for kind, keys in _KINDS.items():
            for key in keys:
                if kind != self.kind and getattr(self, key) != Reward.model_fields[key].default:
                    raise ValueError(f"{key} is for a {kind}; expected a {self.kind} without it")
        if self.tolerance and self.check != "number":
            raise ValueError("tolerance is for the check `number`; expected this one without it")
        if self.revision and self.model_name is None:
            raise ValueError(f"revision is for a model; expected a {self.kind} without it")
        if self.judge and not self.principles:
            raise ValueError("expected the judge's principles, as a list of sentences")
        return self


Rewards = Annotated[
    list[Annotated[Reward, BeforeValidator(_spelled_out)]],
    BeforeValidator(_as_list),
    Field(max_length=32),
]


def names_another_kind(later: Any, earlier: Any) -> bool:
    """Whether both are single, unchecked rewards, and the later one is of a kind of its own."""
    if not (isinstance(later, dict) and isinstance(earlier, dict)):
        return False
    asked, before = ({k for k in _KINDS if each.get(k) is not None} for each in (later, earlier))
    return bool(asked and before and asked != before)


def anchored_model(name: Any, folder: Path) -> Any:
    """A folder by a path that every process finds. A name on the Hugging Face Hub stays as it is.

    Runs and large models are not sent to a cluster, so only a job's own folder moves with it.
    """
    if not isinstance(name, str) or not name or re.match(r"\w{2,}:/|\$PWD", name):
        return name
    path = (folder / Path(name.replace("\\", "/")).expanduser()).resolve()
    if is_job() and path.exists():
        return anchored_path(path, folder)
    if is_job():
        path = lasting_path(name)
    return name if could_be_on_the_hub(name) and not path.exists() else str(path)


def could_be_on_the_hub(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model))


def is_folder(model: str) -> bool:
    """Whether an `anchored_model` names one."""
    return model.startswith(("/", "$PWD"))


def is_template_text(chat_template: str) -> bool:
    """Otherwise it names a file."""
    return "{{" in chat_template


def anchored_reward(given: Any, folder: Path) -> Any:
    """One unchecked reward, with its files and folders made absolute."""
    if not isinstance(given := _spelled_out(given), dict):
        return given
    models = {key: anchored_model(given[key], folder) for key in _NAMING_A_MODEL if key in given}
    if "function" in given:
        models["function"] = anchored_reference(given["function"], folder)
    return given | models
