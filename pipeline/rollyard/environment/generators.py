"""Making a seed decide an episode, whichever random generators the env draws from."""

import contextlib
import gc
import hashlib
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from rollyard.environment.loading.own_code import is_own
from rollyard.seeds import Episodes, global_generators_mark, seed_global_generators

# The search for generators looks at this many objects, nearest first, and skips longer lists.
_MOST_OBJECTS, _LONGEST_CONTAINER = 5_000, 2_000
_HOLDS_NOTHING = (str, bytes, int, float, type(None), np.ndarray, np.generic, random.SystemRandom)


def seeded_reset(env: Any, is_users: bool, seeds_torch: bool) -> Callable[[int], Any]:
    """`seeds_torch` includes torch's global generator, which a trainer needs for itself."""
    return _Reseeder(env, seeds_torch).reset if is_users else lambda seed: env.reset(seed=seed)


class _Reseeder:
    """Resets an env with a seed, after giving that seed to every generator within its reach.

    An env that seeds its generators in `reset` overwrites all this, and so plays as it would alone.
    """

    def __init__(self, env: Any, seeds_torch: bool) -> None:
        self._env, self._seeds_torch = env, seeds_torch
        self._core = getattr(env, "unwrapped", env)
        self._generators: list[Any] | None = None

    def reset(self, seed: int) -> Any:
        if self._generators is not None:
            return self._seeded_reset(seed)
        self._generators = known = self._find()
        result = self._seeded_reset(seed)
        self._generators = self._find()
        if {*map(id, self._generators)} <= {*map(id, known), id(self._np_random())}:
            return result
        # The env made a generator in its first reset, and may never seed that again.
        return self._seeded_reset(seed)

    def _seeded_reset(self, seed: int) -> Any:
        seed_global_generators(seed, Episodes.REPORT)
        if self._seeds_torch and (torch := sys.modules.get("torch")):
            torch.default_generator.manual_seed(seed)
        reseed(self._generators or (), seed)
        if isinstance(own := self._np_random(), np.random.Generator):  # as Gymnasium would seed it
            own.bit_generator.state = type(own.bit_generator)(seed).state
        with entropy_from(seed):
            return self._env.reset(seed=seed)

    def _np_random(self) -> Any:
        return self._core.np_random if isinstance(self._core, gymnasium.Env | VectorEnv) else None

    def _find(self) -> list[Any]:
        return generators_in([self._np_random(), self._env], type(self._core).__module__)


def shared_generators(env: Any) -> list[Any]:
    """The generators of the env's class and of its modules, which all its copies draw from."""
    kind = type(getattr(env, "unwrapped", env))
    return generators_in([kind], kind.__module__)


@contextlib.contextmanager
def torch_generator_kept() -> Iterator[None]:
    """After the block, torch's global generator goes on as if nothing had been drawn from it."""
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if torch is None else torch.random.fork_rng(devices=[]):
        yield


def draws_mark(generators: Iterable[Any]) -> int:
    """A number that changes with any draw from these or from a global generator."""
    states = [global_generators_mark(), *map(_state_of, generators)]
    if torch := sys.modules.get("torch"):
        states.append(_state_of(torch.default_generator))
    return zlib.crc32(pickle.dumps(states))


def states_of_generators(env: Any) -> set[bytes]:
    """Those of the global ones, and of all that the env now holds."""
    held = generators_in([env], type(getattr(env, "unwrapped", env)).__module__)
    states = [random.getstate(), np.random.get_state(), *map(_state_of, held)]  # noqa: NPY002
    return set(map(pickle.dumps, states))


def reseed(generators: Iterable[Any], seed: int) -> None:
    """Each gets a stream of its own, in place, since the env may hold it under several names."""
    for index, generator in enumerate(generators):
        number = int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=4).digest())
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)([number, seed]).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(number)
        else:
            generator.manual_seed(number)


def generators_in(roots: list[Any], home: str) -> list[Any]:
    """The generators of numpy, Python and torch that `roots` lead to, always in the same order.

    The search enters the classes and modules that are the user's own, and the module `home`.
    """
    kinds: tuple[type, ...] = np.random.Generator, np.random.RandomState, random.Random
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    generators, seen, waiting = [], set(), list(roots)
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        # `isinstance` would ask a lazy proxy for its class, and so load what it stands for.
        if issubclass(type(value), _HOLDS_NOTHING):
            continue
        if issubclass(type(value), kinds):
            generators.append(value)
        elif len(waiting) < _MOST_OBJECTS:
            waiting += _held_by(value, home)
    return generators


def _held_by(value: Any, home: str) -> list[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        if not (vars(value).get("__name__") == home or is_own(value)):
            return []
        return [item for name, item in vars(value).items() if not name.startswith("__")]
    if issubclass(kind, type):
        module = sys.modules.get(value.__module__)
        if not (value.__module__ in (home, "__main__") or is_own(module)):
            return []
        return [*vars(value).values(), *value.__bases__, module]
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__]
        if value.__module__ in (home, "__main__"):  # a pickled class brings its own globals
            held += map(value.__globals__.get, value.__code__.co_names)
        return held
    if issubclass(kind, gymnasium.Space):  # it makes its generator when that is first asked for
        return [value.np_random, getattr(value, "spaces", None)]
    if issubclass(kind, gymnasium.Env):  # and so does an env, such as one inside another
        return [getattr(value, "np_random", None), *gc.get_referents(value)]
    if kind in (list, tuple, dict) and len(value) > _LONGEST_CONTAINER:
        return []
    return [] if issubclass(kind, set | frozenset) else gc.get_referents(value)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state()
    return state if isinstance(generator, np.random.RandomState) else state.numpy().tobytes()


@contextlib.contextmanager
def entropy_from(seed: int) -> Iterator[None]:
    """Inside the block, `np.random.default_rng()` without a seed takes one from this seed."""
    module: Any = np.random.bit_generator
    usual, module.randbits = module.randbits, random.Random(seed).getrandbits
    try:
        yield
    finally:
        module.randbits = usual
