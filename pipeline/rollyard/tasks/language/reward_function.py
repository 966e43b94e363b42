"""Calling a reward function of the user's, as TRL or verl calls it."""

import copy
import inspect
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from rollyard.core.conversation import as_given, as_one_kind
from rollyard.core.errors import InputError, RunError, is_users_failure, user_traceback
from rollyard.data.language.layouts import Example
from rollyard.environment.loading.references import find_callable
from rollyard.nn.language.packing import Ids, Tokens
from rollyard.tasks.language.agents.calling import on_event_loop
from rollyard.tasks.language.agents.episode import Episode

_GIVEN = (
    *("prompts", "completions", "completion_ids", "environments"),
    *("trainer_state", "log_metric", "log_extra"),
)
_OWN_ROLES = "assistant", "tool"
# What verl gives a function for one completion, and the column that each comes from.
_OF_VERL = {
    "data_source": "data_source",
    "ground_truth": "reward_model.ground_truth",
    "extra_info": "extra_info",
}


class Answer(NamedTuple):
    """A completion to be rewarded, or an episode with its last reply. `rows` are as sampled."""

    example: Example
    text: str
    ids: Ids
    is_finished: bool = True
    rows: tuple[Tokens, ...] = ()
    episode: Episode | None = None

    def as_given(self) -> tuple[Any, Any]:
        """The prompt and the completion for a function. An episode's is all that followed."""
        if self.episode is None:
            prompt = self.example.prompt
            return as_given(prompt), as_given(as_one_kind(prompt, self.text)[1])
        messages, opening = self.episode.conversation.messages, self.episode.opening
        roles = self.episode.conversation.roles
        # Functions take the last message for the reply, so the env's closing words are left out.
        end = max((at + 1 for at, role in enumerate(roles) if role in _OWN_ROLES), default=0)
        return messages[:opening], messages[opening:end]

    def __str__(self) -> str:
        return f"the completion {self.text!r:.300} of the prompt in {self.example.place}"


@dataclass
class Remarks:
    """What rewards are told of the run, and what they have to say beside their numbers."""

    update: int = 0
    updates: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)


class RewardFunction:
    def __init__(self, reference: str, columns: Sequence[str]) -> None:
        self._reference, self._columns = reference, columns
        self._function = find_callable(reference, "reward")
        parameters = inspect.signature(self._function).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        self._taken = None if takes_any else set(parameters)
        self._is_verls = "solution_str" in parameters
        self.columns_read = self._taken or set(columns)
        given = [*_GIVEN, *columns]
        if self._is_verls:
            given = ["solution_str", *_OF_VERL]
            self.columns_read = {*_OF_VERL, "reward_model", "answer"}
        for name, each in parameters.items():
            is_variable = each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if each.default is each.empty and not is_variable and name not in given:
                raise InputError(
                    f"reward: {reference} takes `{name}`, which is neither a column nor one of "
                    f"the arguments that it gets. It may take {', '.join(given):.400}."
                )

    def __call__(self, answers: Sequence[Answer], remarks: Remarks) -> list[float]:
        """NaN stands for the function's None: it does not apply to that completion."""
        try:
            returned = self._call(answers, remarks)
        except BaseException as error:
            if not is_users_failure(error):
                raise
            culprit = next((each for each in answers if self._fails_on(each)), None)
            subject = culprit or f"a batch that starts with {answers[0]}"
            text = f"reward: {self._reference} failed on {subject}:\n{user_traceback(error)}"
            raise RunError(text) from error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not (isinstance(values, list | tuple) and len(values) == len(answers)):
            raise RunError(
                f"reward: {self._reference} must return a list with a number for each of its "
                f"{len(answers)} completions, and returned {values!r:.200}."
            )
        return [self._number(*both) for both in zip(values, answers, strict=True)]

    def _call(self, answers: Sequence[Answer], remarks: Remarks) -> Any:
        if self._is_verls:
            return list(map(self._call_for_one, answers))
        examples = [answer.example for answer in answers]
        names = {*self._columns, *(name for example in examples for name in example.columns)}
        given: dict[str, Any] = {name: [e.columns.get(name) for e in examples] for name in names}
        prompts, completions = zip(*map(Answer.as_given, answers), strict=True)
        given |= {
            "prompts": list(prompts),
            "completions": list(completions),
            "environments": [answer.episode and answer.episode.env for answer in answers],
            "completion_ids": [list(answer.ids) for answer in answers],
        }
        given = copy.deepcopy(given) | {  # it may change them
            "trainer_state": SimpleNamespace(global_step=remarks.update, max_steps=remarks.updates),
            "log_metric": lambda name, value: remarks.metrics.update({str(name): float(value)}),
            "log_extra": lambda name, values: remarks.columns.update({str(name): list(values)}),
        }
        return self._returned_for(given)

    def _call_for_one(self, answer: Answer) -> Any:
        columns = answer.example.columns
        given = {name: value_at(columns, column) for name, column in _OF_VERL.items()}
        if given["ground_truth"] is None:
            given["ground_truth"] = columns.get("ground_truth", columns.get("answer"))
        returned = self._returned_for(copy.deepcopy(given) | {"solution_str": answer.text})
        return returned["score"] if isinstance(returned, dict) else returned

    def _returned_for(self, given: dict[str, Any]) -> Any:
        returned = self._function(**{k: v for k, v in given.items() if k in (self._taken or given)})
        return on_event_loop(returned).result() if inspect.isawaitable(returned) else returned

    def _fails_on(self, answer: Answer) -> bool:
        try:
            self._call([answer], Remarks())
        except (Exception, SystemExit):
            return True
        return False

    def _number(self, value: Any, answer: Answer) -> float:
        if value is None:
            return math.nan
        number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
        if not (isinstance(number, numbers.Real) and abs(float(number)) < 1e30):
            raise RunError(
                f"reward: {self._reference} gave {value!r:.80} for {answer}. Return a finite "
                "number, or None where the reward does not apply."
            )
        return float(number)


def value_at(columns: dict[str, Any], name: str) -> Any:
    """A dotted name reaches into a struct. None where there is nothing."""
    value: Any = columns
    for key in [name] if name in columns else name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
