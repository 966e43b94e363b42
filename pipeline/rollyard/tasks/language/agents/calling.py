"""Calling the user's envs and tools side by side, each call with a limit on its time."""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import inspect
import queue
import random
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

_GENERATORS = contextvars.ContextVar[dict[Any, Any]]("the generators of an episode")
_GLOBAL_KINDS = {random: random.Random, np.random: np.random.RandomState}
_STARTING = threading.Lock()


class PendingCall(NamedTuple):
    future: Future[Any]
    deadline: float  # of `time.monotonic`


class CallTimeoutError(Exception):
    """Raised in an episode, at a call that has passed its deadline."""


class _GivenUp(BaseException):
    """Raised in a call that nobody waits for. An `except Exception` of the user's lets it pass."""


class Caller:
    """Makes one episode's calls in one thread, as a connection to a database may need."""

    def __init__(self, seed: int, seconds: float) -> None:
        self.seconds = seconds
        self._generators = {module: kind(seed) for module, kind in _GLOBAL_KINDS.items()}
        self._awaited: Future[Any] | None = None
        self._start_thread()

    def start(self, function: Callable[[], Any]) -> PendingCall:
        """The function may be `async`."""
        self._jobs.put((function, future := Future[Any]()))
        return PendingCall(future, time.monotonic() + self.seconds)

    def give_up(self) -> None:
        """Python code is interrupted. Native code runs on in its thread, and nothing waits."""
        if self._awaited is None or not self._awaited.cancel():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_GivenUp))
        self.close()
        self._start_thread()

    def close(self) -> None:
        self._jobs.put(None)

    def _start_thread(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(self._jobs,), daemon=True)
        self._thread.start()

    def _work(self, jobs: "queue.SimpleQueue[Any]") -> None:
        _GENERATORS.set(self._generators)
        with contextlib.suppress(_GivenUp):
            while job := jobs.get():
                function, future = job
                try:
                    future.set_result(self._result_of(function))
                except BaseException as error:
                    if not future.done():
                        future.set_exception(error)

    def _result_of(self, function: Callable[[], Any]) -> Any:
        if not inspect.isawaitable(result := function()):
            return result
        self._awaited = awaited = on_event_loop(result)
        return awaited.result()


def on_event_loop(pending: Awaitable[Any]) -> Future[Any]:
    async def awaited() -> Any:
        try:
            return await pending
        except SystemExit as error:  # which would end the loop
            raise RuntimeError(f"It called exit({error.code!r}).") from error

    with _STARTING:  # episodes arrive together, and the cache would let each make a loop
        return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())


@contextlib.contextmanager
def generators_by_episode(modules: Iterable[str]) -> Iterator[None]:
    """In a `Caller`, the functions of `random` and `np.random` use generators of its own.

    Envs that seed the global ones would otherwise draw from each other's. `modules` are those that
    may have imported such a function by its name.
    """
    stand_ins = {
        id(function): _stand_in(module, name, function)
        for module, kind in _GLOBAL_KINDS.items()
        for name, function in vars(module).items()
        if not name.startswith("_") and hasattr(kind, name)
    }
    holders = {*_GLOBAL_KINDS, *(sys.modules[name] for name in modules if name in sys.modules)}
    replaced = [
        (holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if id(value) in stand_ins
    ]
    try:
        for holder, name, value in replaced:
            setattr(holder, name, stand_ins[id(value)])
        yield
    finally:
        for holder, name, value in replaced:
            setattr(holder, name, value)


def _stand_in(module: Any, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        own = _GENERATORS.get(None)
        return (original if own is None else getattr(own[module], name))(*arguments, **keywords)

    return call


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore stays bound to the first that it meets."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
