"""A wrapper that notes each way in which an env departs from Gymnasium's contract."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollyard.environment.bounds import declared_bounds, past_bound
from rollyard.environment.observations import Field, ObservationEncoder, ObservationError


@dataclass
class Breach:
    """The first of its kind in its field, and how often it was met. `fatal` stops training."""

    field: str
    kind: str
    step: int
    text: str
    fatal: bool
    index: list[int] | None = None
    value: str | None = None
    count: int = 1


class Inspector(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.breaches: dict[tuple[str, str], Breach] = {}
        self.last_fatal_step: int | None = None
        self._fields = ObservationEncoder(env.observation_space).fields
        self._bounds = {f.name: declared_bounds(f) for f in self._fields if not f.one_hot}
        self._step = 0
        self.seconds = 0.0  # in the env's own `step`

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._note(self._in_observation(observation, is_used=True))
        return observation, info

    def step(self, action: Any) -> Any:
        self._step += 1
        before = time.perf_counter()
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.seconds += time.perf_counter() - before
        self._note(self._in_observation(observation, is_used=not np.all(terminated)))
        self._note(self._in_outcome(reward, terminated, truncated, info))
        return observation, reward, terminated, truncated, info

    def _note(self, breaches: Iterator[Breach]) -> None:
        for breach in breaches:
            first = self.breaches.setdefault((breach.field, breach.kind), breach)
            first.count += first is not breach
            first.fatal |= breach.fatal
            self.last_fatal_step = self._step if breach.fatal else self.last_fatal_step

    def _in_observation(self, observation: Any, is_used: bool) -> Iterator[Breach]:
        space = self.observation_space
        if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
            for key in observation.keys() - space.keys():
                name = f"observation[{key!r}]"
                text = f"{name} is not in the space, so the policy does not see it"
                yield Breach(name, "undeclared", self._step, text, fatal=False)
        for field in self._fields:
            try:
                yield from self._in_field(field, field.read(observation), is_used)
            except ObservationError as error:
                yield Breach(field.name, "form", self._step, str(error), fatal=is_used)

    def _in_field(self, field: Field, array: np.ndarray, is_used: bool) -> Iterator[Breach]:
        def breach(kind: str, element: int, text: str, fatal: bool) -> Breach:
            index = [int(i) for i in np.unravel_index(element, field.shape)]
            return Breach(field.name, kind, self._step, text, fatal, index, str(flat[element]))

        flat = array.ravel()
        if isinstance(field.space, spaces.Box) and array.dtype != field.space.dtype:
            text = f"{field.name} is {array.dtype} and its space {field.space.dtype}; it is cast"
            yield Breach(field.name, "dtype", self._step, text, fatal=False)
        with np.errstate(over="ignore"):
            values = flat if field.one_hot else flat.astype(np.float32)
        finite = np.isfinite(values)
        for element in np.flatnonzero(~finite)[:1].tolist():
            text = f"{field.element_name(element)} is {flat[element]}"
            yield breach("not finite", element, text, fatal=True)
        low, high = (field.low, field.high) if field.one_hot else self._bounds[field.name]
        outside = (values < low) | (values > high) | (field.one_hot & (values != np.floor(values)))
        for element in np.flatnonzero(finite & outside)[:1].tolist():
            name = field.element_name(element)
            text = f"{name} holds {flat[element]}, which is not in {field.space}"
            if not field.one_hot:
                text = past_bound(name, values[element], low[element], high[element])
            yield breach("bounds", element, text, fatal=field.one_hot and is_used)

    def _in_outcome(
        self, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Iterator[Breach]:
        if not _is_finite_number(reward):
            text = f"the reward is {reward!s:.200}, not one finite number"
            yield Breach("reward", "value", self._step, text, True, None, f"{reward!s:.200}")
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if not isinstance(flag, bool | np.bool_):
                text = f"{name} is {flag!r:.200}, not a bool"
                yield Breach(name, "type", self._step, text, np.size(flag) != 1, None, str(flag))
        if not isinstance(info, dict):
            yield Breach("info", "type", self._step, f"info is {info!r:.200}, not a dict", False)


def _is_finite_number(reward: Any) -> bool:
    try:
        return math.isfinite(reward.item() if type(reward) is np.ndarray else reward)
    except (TypeError, ValueError):
        return False
