"""The user's own heuristic, played in the same envs as a policy."""

import inspect
from typing import Any

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.references import find_callable
from rollyard.errors import InputError
from rollyard.tracebacks import user_traceback

_KEY = "evaluation.baseline"


class Baseline:
    """A function of the observation, or a class whose instance for each episode is one.

    It is also given `action_mask`, `info` and `env` if it has arguments of those names.
    """

    def __init__(self, reference: str, envs: EnvBatch) -> None:
        self._reference, self._envs = reference, envs
        self._given = given = find_callable(reference, _KEY)
        self._is_class = inspect.isclass(given)
        called = given.__call__ if self._is_class else given  # type: ignore[operator]
        self._takes = inspect.signature(called).parameters.keys()
        first, *_ = *list(self._takes)[self._is_class :], None
        self._takes_observation = first not in (None, "action_mask", "info", "env")
        self._functions: list[Any] = []

    def __call__(self, is_first_step: bool, running: np.ndarray) -> np.ndarray:
        envs = self._envs
        # A vector env also steps the envs whose episodes are over, and they need legal actions.
        rows = np.zeros((envs.size, envs.decoder.num_outputs))
        values = envs.decoder.to_values(envs.decoder.best_decisions(rows, envs.inputs.masks))
        try:
            if is_first_step:
                self._functions = [self._given() if self._is_class else self._given for _ in rows]
            actions = {env: self._ask(env) for env in running.nonzero()[0].tolist()}
        except Exception as error:
            raise InputError(
                f"{_KEY}: {self._reference} failed:\n{user_traceback(error)}"
            ) from error
        try:
            for env, action in actions.items():
                values[env] = envs.decoder.values_of(action)
        except ValueError as error:
            raise InputError(f"{_KEY}: {self._reference} must return an action: {error}.") from None
        return values

    def _ask(self, env: int) -> Any:
        raw = self._envs.raw(env)
        mask = self._envs.inputs.masks[env].copy()
        offered = {"action_mask": mask, "info": raw.info, "env": raw.env.unwrapped}
        asked = {name: value for name, value in offered.items() if name in self._takes}
        return self._functions[env](*[raw.observation] * self._takes_observation, **asked)
