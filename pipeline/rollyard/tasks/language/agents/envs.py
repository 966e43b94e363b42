"""A text env of the user's behind one interface, whether it has Gymnasium's form or TRL's."""

import contextlib
import copy
import functools
import inspect
import math
import numbers
import pickle
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium

from rollyard.core.conversation import Conversation, Text
from rollyard.core.errors import InputError
from rollyard.core.messages import read_text
from rollyard.environment.loading.constructors import EnvConfig, Factory, construct
from rollyard.environment.loading.references import find_factory
from rollyard.tasks.language.agents.suites import factory_in_suite
from rollyard.tasks.language.agents.tools import Function

_NO_TOOLS = "reset", "get_reward", "close"
_FORMS = (
    "A text env has reset(seed) and step(reply), as in Gymnasium, or reset(**row) and public "
    "methods as its tools, as in TRL."
)


class Outcome(NamedTuple):
    """Of one step. `said` is None if the env has no new text."""

    said: Conversation | None
    reward: float
    is_over: bool
    is_success: bool | None


class TextEnv:
    """A call of the env may give an awaitable, so its result is read in a second step."""

    def __init__(self, factory: Factory, config: dict[str, Any]) -> None:
        self.inner = inner = construct(factory, EnvConfig(copy.deepcopy(config)))
        self.has_gymnasiums_form = _has_gymnasiums_form(inner)
        if not (
            callable(getattr(inner, "reset", None)) and (self.has_gymnasiums_form or self.tools)
        ):
            raise InputError(f"env: {type(inner).__name__} is no text env. {_FORMS}")
        space = getattr(inner, "action_space", None)
        if isinstance(space, gymnasium.Space) and not isinstance(space, gymnasium.spaces.Text):
            raise InputError(
                f"env: its actions are {space!s:.80}, and a language model's are text. Leave "
                "`model` out, or name a text env."
            )

    @property
    def tools(self) -> list[Function]:
        methods = (
            []
            if self.has_gymnasiums_form
            else inspect.getmembers(type(self.inner), inspect.isfunction)
        )
        names = (name for name, _ in methods if not name.startswith("_") and name not in _NO_TOOLS)
        return [getattr(self.inner, name) for name in names]

    @property
    def gives_rewards(self) -> bool:
        return self.has_gymnasiums_form or hasattr(self.inner, "get_reward")

    def reset(self, seed: int, row: dict[str, Any] | None) -> Any:
        parameters, row = inspect.signature(self.inner.reset).parameters, copy.deepcopy(row)
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        if not self.has_gymnasiums_form:
            given = ({"seed": seed} if "seed" in parameters else {}) | (row or {})
        elif row is None:
            given = {"seed": seed}
        elif takes_any or "options" in parameters:
            given = {"seed": seed, "options": row}
        else:
            raise InputError(
                "dataset: the env's reset takes no `options`, so no row would reach it. Add that "
                "argument, or leave the dataset out."
            )
        return self.inner.reset(**{k: v for k, v in given.items() if takes_any or k in parameters})

    def read_reset(self, returned: Any, prompt: Conversation | None) -> Conversation:
        """The opening of the conversation. `prompt` is the row's, if that has one."""
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        said = _read_observation(returned[0] if is_pair else returned, "reset")
        if not (opening := said or prompt):
            raise InputError(
                "env: reset gave no text, and there is no row with a prompt. Return the first "
                "message, or add a dataset."
            )
        if self.has_gymnasiums_form or not (said and prompt):
            return opening
        if said.roles != ["user"] or prompt.roles[-1] != "user":
            return prompt + said
        *earlier, last = prompt.messages  # TRL adds the text to the user's last message
        content = last["content"] + said.messages[0]["content"]
        return replace(prompt, messages=[*earlier, last | {"content": content}])

    def read_step(self, returned: Any) -> Outcome:
        if not (isinstance(returned, tuple | list) and len(returned) == 5):
            raise InputError(
                "env: step must return (text, reward, terminated, truncated, info), and returned "
                f"{returned!r:.200}."
            )
        observation, reward, terminated, truncated, info = returned
        is_over = bool(terminated or truncated)
        if (said := _read_observation(observation, "step")) is None and not is_over:
            said = Conversation.of_turn("user", "")  # the roles have to alternate
        success = info.get("is_success") if isinstance(info, dict) else None
        is_success = None if success is None else bool(success)
        return Outcome(said, read_reward(reward, "step"), is_over, is_success)

    def snapshot(self) -> SimpleNamespace:
        """Its public attributes, for a reward function, which may run in another process."""
        env, values = getattr(self.inner, "unwrapped", self.inner), {}
        for name in dir(env):
            with contextlib.suppress(Exception):  # a property that fails, or an open file
                if not (name.startswith("_") or callable(value := getattr(env, name))):
                    values[name] = pickle.loads(pickle.dumps(value))
        return SimpleNamespace(**values)


def factory_of(reference: str) -> Factory:
    found = factory_in_suite(reference) or find_factory(reference)
    if callable(found):
        return found
    # Gymnasium's checker would refuse a reply with a space, which its default Text space lacks.
    return functools.partial(_registered, found or reference)


def read_reward(value: Any, method: str) -> float:
    number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    if not (isinstance(number, numbers.Real) and math.isfinite(number)):
        raise InputError(f"env: {method} gave the reward {value!r:.80}. Return a finite number.")
    return float(number)


def as_conversation(text: Text) -> Conversation:
    return Conversation.of_turn("user", text) if isinstance(text, str) else text.as_context()


def _has_gymnasiums_form(env: Any) -> bool:
    """In TRL's form, a tool may be named `step` too."""
    if not (hasattr(env, "step") and hasattr(env, "reset")):
        return False
    if inspect.signature(env.step).return_annotation in (str, "str"):
        return False
    return not hasattr(env, "get_reward") or "seed" in inspect.signature(env.reset).parameters


def _registered(name: Any, /, **settings: Any) -> Any:
    return gymnasium.make(name, disable_env_checker=True, **settings)


def _read_observation(observation: Any, method: str) -> Conversation | None:
    if observation is None or (isinstance(observation, str | list) and not observation):
        return None
    return as_conversation(read_text(observation, f"env: the observation of {method}"))
