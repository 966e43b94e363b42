"""Envs written for the old gym API, wholly or in part, behind Gymnasium's."""

import inspect
from typing import Any

import gymnasium
from gymnasium import spaces

from rollyard.environment.spaces.fields import ObservationError

NOTICE = (
    "The env uses the old gym API, and is adapted. Its `done` counts as a true end unless "
    "info['TimeLimit.truncated'] is set. The current API is reset(*, seed, options) -> "
    "(observation, info) and step(action) -> (observation, reward, terminated, truncated, info)."
)
_PARTS = ("reset", "step", "observation_space", "action_space")


def looks_like_an_env(thing: Any) -> bool:
    return all(hasattr(thing, name) for name in _PARTS) and not hasattr(thing, "num_envs")


def with_current_api(env: Any) -> gymnasium.Env[Any, Any]:
    """What `step` returns is known only when it is called, so any env of a user's is wrapped."""
    takes = inspect.signature(env.reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
    keywords = {name for name in ("seed", "options") if takes_any or name in takes}
    if isinstance(env, gymnasium.Env):
        return CurrentApi(env, keywords, adapted="seed" not in keywords)
    # Old gym's wrappers pass any keyword on, to a `reset` that may take none.
    takes = inspect.signature(_core(env).reset).parameters
    return CurrentApi(_Foreign(env), keywords & takes.keys(), adapted=True)


def is_adapted(env: gymnasium.Env[Any, Any]) -> bool:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, CurrentApi):
        env = env.env
    return isinstance(env, CurrentApi) and env.adapted


class CurrentApi(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], keywords: set[str], adapted: bool) -> None:
        super().__init__(env)
        self._keywords, self.adapted = keywords, adapted
        inner = env.inner if isinstance(env, _Foreign) else env
        self._names_seed = "seed" in inspect.signature(_core(inner).reset).parameters
        options = inspect.signature(inner.reset).parameters.get("options")
        self._has_default_options = options is None or options.default is not options.empty
        self.observation_space = _current(getattr(env, "observation_space", None))
        self.action_space = _current(getattr(env, "action_space", None))

    def __getattr__(self, name: str) -> Any:
        """The user's own wrappers find their env's attributes as if this wrapper were not there."""
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.env.set_wrapper_attr(name, value, force=force)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and not self._names_seed:
            gymnasium.Env.reset(self.env.unwrapped, seed=seed)
            if callable(old_seed := getattr(self.env, "seed", None)):
                old_seed(seed)
        offered = {"seed": seed, "options": options}
        given = {name: offered[name] for name in self._keywords}
        if options is None and self._has_default_options:
            given.pop("options", None)
        result: Any = self.env.reset(**given)
        if result is None:
            raise ObservationError("`reset` returned None. It must return (observation, info)")
        if self._has_info(result):
            return result[0], result[1] or {}
        self.adapted = True
        return result, {}

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if not isinstance(result, (tuple, list)) or len(result) != 4:
            return result
        self.adapted = True
        observation, reward, done, info = result
        if not isinstance(info, dict | None):
            return result  # both flags and no info
        timed_out = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not timed_out, timed_out, info or {}

    def _has_info(self, result: Any) -> bool:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[1], dict | None)):
            return False
        space = self.observation_space  # an observation may itself be a pair that ends in a dict
        if (
            isinstance(space, spaces.Tuple)
            and len(space) == 2
            and isinstance(space[1], spaces.Dict)
        ):
            return result[1] is None or result[1].keys() != space[1].keys()
        return True


class _Foreign(gymnasium.Env[Any, Any]):
    """An object that is no gymnasium.Env, as one."""

    def __init__(self, env: Any) -> None:
        self.inner = env

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def reset(self, **keywords: Any) -> Any:
        return self.inner.reset(**keywords)

    def step(self, action: Any) -> Any:
        return self.inner.step(action)

    def render(self) -> Any:
        takes_mode = "mode" in inspect.signature(self.inner.render).parameters
        return self.inner.render(mode="rgb_array") if takes_mode else self.inner.render()

    def close(self) -> None:
        if hasattr(self.inner, "close"):
            self.inner.close()


def _core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _current(space: Any) -> Any:
    """One of old gym's spaces as Gymnasium's; anything else as it is."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if isinstance(space, gymnasium.Space):
        return space
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Dict" in kinds:
        return spaces.Dict([(key, _current(part)) for key, part in space.spaces.items()])
    return spaces.Tuple(map(_current, space.spaces)) if "Tuple" in kinds else space
