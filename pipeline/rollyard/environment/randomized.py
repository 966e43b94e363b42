"""Domain randomisation: some keys of `env_config` are drawn anew for each episode."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollyard.config.changes import UNSET, value_in, with_values
from rollyard.config.space import Dimension
from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.batch.base import close_env
from rollyard.environment.generators import entropy_from
from rollyard.environment.spaces.observations import DRAWS, form_of
from rollyard.environment.spaces.privileged import WHOLE, with_draws

Env = gymnasium.Env[Any, Any]
Distributions = Mapping[str, Mapping[str, list[Any]]]  # by dotted key, as in `randomize`
_STREAM = 0xD1CE  # so that the draws are not the env's own first random numbers
_MOST_TRIED = 10


def extremes_of(distribution: Mapping[str, list[Any]]) -> list[Any]:
    """The values that are tried before a run: both ends of a range, or the first of a choice."""
    ((_, values),) = distribution.items()
    return values[:_MOST_TRIED]


class Randomized(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`make` builds the env from a config. A key that `config` sets is fixed, as in a scenario.

    A draw is a point of the unit cube, as in a search, and the seed of `reset` decides it.
    """

    def __init__(
        self, make: Callable[[dict[str, Any]], Env], config: dict[str, Any], drawn: Distributions
    ) -> None:
        self._make, self._config, self._rng = make, config, np.random.default_rng()
        self._dimensions = [
            Dimension(key, kind, values, value_in(config, key))
            for key, distribution in drawn.items()
            for kind, values in distribution.items()
        ]
        self.point = np.full(len(drawn), 0.5)
        super().__init__(self._first_env())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, _STREAM])
        # A new env has no generator to go on with, so each episode gets a seed.
        point, next_seed = self._rng.random(len(self.point)), int(self._rng.integers(2**31))
        seed = next_seed if seed is None else seed
        with entropy_from(seed):
            values = self.move_to(point)
            observation, info = self.env.reset(seed=seed, options=options)
        return observation, values | dict(info or {})

    def move_to(self, point: np.ndarray) -> dict[str, Any]:
        """Give the env the values at that point, and return them."""
        values = self.values_at(point)
        self.point = np.array(list(map(_coordinate, self._dimensions, point)))
        if (configure := _configure_of(self.env)) is not None:
            whole = with_values(self._config, values)  # a nested key comes with its siblings
            given = {name: whole[name] for name in with_values({}, values)}
            try:
                inspect.signature(configure).bind(**given)
            except TypeError as error:
                raise InputError(
                    f"randomize: the env's `configure` does not take these keys: {error}."
                ) from None
            configure(**given)
            return values
        before = _forms(self.env)
        close_env(self.env)
        self.env = self._make(with_values(self._config, values))
        if _forms(self.env) != before:
            raise InputError(
                f"randomize: with {values!r:.200} the env has other spaces, and a policy needs "
                "them to stay the same. Declare the widest ones, whatever is drawn."
            )
        return values

    def values_at(self, point: np.ndarray) -> dict[str, Any]:
        return {
            each.key: each.value_at(float(coordinate)) if each.start is UNSET else each.start
            for each, coordinate in zip(self._dimensions, point, strict=True)
        }

    def _first_env(self) -> Env:
        """The constructor of an env with `configure` need not take the drawn keys."""
        try:
            return self._make(with_values(self._config, self.values_at(self.point)))
        except TypeError as error:
            names = {each.key.partition(".")[0] for each in self._dimensions}
            if not (refused := [name for name in sorted(names) if name in str(error)]):
                raise
            given = {key: value for key, value in self._config.items() if key not in names}
            env = self._make(given)
            if _configure_of(env) is not None and not _are_misspelt(refused, env):
                return env
            close_env(env)
            reason = str(error).replace("env_config.", "randomize.", 1)
            is_named = reason.startswith("randomize.")
            raise InputError(reason if is_named else f"randomize.{refused[0]}: {reason}") from None


class ShowDraws(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Adds the draw's point to each observation, for a critic."""

    def __init__(self, env: Env, randomized: Randomized) -> None:
        super().__init__(env)
        self._randomized, self._has_fields = (
            randomized,
            isinstance(env.observation_space, spaces.Dict),
        )
        self.observation_space = with_draws(env.observation_space, len(randomized.point))

    def observation(self, observation: Any) -> dict[str, Any]:
        own = observation if self._has_fields else {WHOLE: observation}
        return {**own, DRAWS: self._randomized.point}


def _coordinate(dimension: Dimension, drawn: float) -> float:
    """The same value has the same coordinate, also for a choice and for a key that is fixed."""
    if dimension.start is not UNSET:
        return min(max(dimension.start_coordinate, 0.0), 1.0)
    return (int(drawn * size) + 0.5) / size if (size := dimension.size) else drawn


def _are_misspelt(names: list[str], env: Env) -> bool:
    """`configure(**values)` takes any name, so one that is nearly the env's own is refused."""
    core = env.unwrapped
    declared = inspect.signature(core.configure).parameters  # type: ignore[attr-defined]
    known = [*inspect.signature(type(core)).parameters, *declared]
    return any(name not in known and did_you_mean(name, known) for name in names)


def _configure_of(env: Env) -> Callable[..., Any] | None:
    method = getattr(env.unwrapped, "configure", None)
    return method if callable(method) else None


def _forms(env: Env) -> list[Any]:
    return [form_of(env.observation_space, "observation"), form_of(env.action_space, "action")]
