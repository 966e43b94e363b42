"""Calling a rule of the user's, such as a heuristic, with the arguments that it asks for."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from rollyard.core.errors import InputError, user_traceback
from rollyard.environment.loading.references import find_callable


class Rule(NamedTuple):
    """A rule of the user's that is played in place of a policy, or a reference to one."""

    given: str | Callable[..., Any]
    sampled: bool = False


class RuleCaller:
    """A function of the observation, or a class whose instance for each episode is one.

    It is also given those of `offered` that it has arguments for. `key` is the setting's name.
    """

    def __init__(self, rule: str | Callable[..., Any], key: str, offered: Collection[str]) -> None:
        self.name = f"{key}: {getattr(rule, '__name__', rule)}"
        self._given = given = find_callable(rule, key) if isinstance(rule, str) else rule
        self.is_class = inspect.isclass(given)
        called = given.__call__ if self.is_class else given  # type: ignore[operator]
        names = list(inspect.signature(called).parameters)
        if self.is_class:
            del names[0]  # self
        self._starts_with_observation = bool(names) and names[0] not in offered
        by_name = {*offered, "observation"}
        self._asked = [name for name in names[self._starts_with_observation :] if name in by_name]

    def asks_for(self, name: str) -> bool:
        return name in self._asked

    def for_an_episode(self) -> Callable[..., Any]:
        return self._tried(self._given) if self.is_class else self._given

    def ask(self, function: Callable[..., Any], **offered: Any) -> Any:
        """`offered` has the `observation` too."""
        first = [offered["observation"]] if self._starts_with_observation else []
        return self._tried(function, *first, **{name: offered[name] for name in self._asked})

    def _tried(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            raise InputError(f"{self.name} failed:\n{user_traceback(error)}") from error
