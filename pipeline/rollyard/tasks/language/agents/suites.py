"""The envs of gem-llm and the tasks of reasoning-gym, by their names."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

from rollyard.core.errors import InputError, did_you_mean


class Gem:
    """gem-llm keeps a part of each observation in `info`, such as a game's board."""

    def __init__(self, name: str, /, **settings: Any) -> None:
        self._env = importlib.import_module("gem").make(name, **settings)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        text, info = self._env.reset(seed)
        return self._whole(text, info), info

    def step(self, reply: str) -> tuple[Any, ...]:
        text, reward, terminated, truncated, info = self._env.step(reply)
        return self._whole(text, info), reward, terminated, truncated, info

    def _whole(self, text: str, info: dict[str, Any]) -> str:
        return "\n".join(filter(None, [info.get("prefix"), text, info.get("suffix")]))


class ReasoningGym:
    """Each seed makes a question. The answer is the reply, or its part in <answer> tags."""

    def __init__(self, name: str, /, **settings: Any) -> None:
        self._library = importlib.import_module("reasoning_gym")
        _, config = self._library.factory.DATASETS[name]
        known = {each.name for each in dataclasses.fields(config)} - {"seed", "size"}
        if unknown := settings.keys() - known:
            takes = ", ".join(sorted(known))
            raise InputError(f"env_config.{min(unknown)}: {name} has no such key. It has {takes}.")
        self._create = functools.partial(self._library.create_dataset, name, size=1, **settings)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._task = self._create(seed=seed)
        self._entry = self._task[0]
        return self._entry["question"], {}

    def step(self, reply: str) -> tuple[Any, ...]:
        answer = self._library.utils.extract_answer(reply) or reply.strip()
        reward = self._task.score_answer(answer, self._entry)
        return "", reward, True, False, {"is_success": reward == 1}


# By the module that begins a name: the adapter, the package, and where its names are listed.
_SUITES: dict[str, tuple[Any, str, str, str]] = {
    "gem": (Gem, "gem-llm", "gem.envs.registration", "ENV_REGISTRY"),
    "reasoning_gym": (ReasoningGym, "reasoning-gym", "reasoning_gym.factory", "DATASETS"),
}


def factory_in_suite(reference: str) -> Callable[..., Any] | None:
    """None for a reference to anything else."""
    suite, _, name = reference.partition(":")
    if suite not in _SUITES:
        return None
    adapter, package, module, listing = _SUITES[suite]
    try:
        names = getattr(importlib.import_module(module), listing)
    except ImportError as error:
        raise InputError(f"env: {reference} needs the package {package}: {error}.") from None
    if name not in names:
        raise InputError(f"env: {package} has no {name}.{did_you_mean(name, list(names))}")
    return functools.partial(adapter, name)
