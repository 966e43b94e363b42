"""Telling an env that hangs from one that is slow.

A thread looks at the main thread's stack once a second, so stepping pays nothing for it.
"""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

HUNG_STATUS = 70
# Unless a timeout is set, a call may take this long, or this many times the longest so far.
_LEAST_SECONDS, _FACTOR = 120, 40
# The timeout for making an env and for its first reset and step, which have not been timed yet.
_FIRST_SECONDS = 1200
# Native code can hold the GIL and block the watchdog's thread too, so faulthandler backs it up.
_STARVED_SECONDS = 600
_REPORTED_SHARE = 0.25

Function = TypeVar("Function", bound=Callable[..., Any])
# The code beneath which the user's env runs, and the part of it that makes an env.
_GUARDS: set[CodeType] = set()
_MAKERS: set[CodeType] = set()


def calls_the_env(function: Function) -> Function:
    """Have the watchdog time what runs beneath this function, which stays unwrapped."""
    _GUARDS.add(function.__code__)
    return function


def makes_the_env(function: Function) -> Function:
    _MAKERS.add(function.__code__)
    return calls_the_env(function)


def watch_this_thread(timeout: float, say: Callable[[str], None]) -> None:
    """End the process if a call of the env takes `timeout` seconds. With 0, the limit adapts."""
    arguments = threading.get_ident(), timeout, say
    threading.Thread(target=_watch, args=arguments, daemon=True).start()


def _watch(thread: int, timeout: float, say: Callable[[str], None]) -> None:
    watched, seconds, longest, is_reported = None, 0, 0, False
    while True:
        usual = timeout or max(_LEAST_SECONDS, _FACTOR * longest)
        faulthandler.dump_traceback_later(max(usual, _STARVED_SECONDS), exit=True, file=2)
        time.sleep(1)
        guard, call = _env_call(sys._current_frames().get(thread))
        position = call, _compiled_steps(guard)
        if guard is None or position != watched:
            watched, seconds, longest, is_reported = position, 0, max(longest, seconds), False
            continue
        seconds += 1  # counted and not read from the clock, which goes on while a process is paused
        is_first = guard.f_code in _MAKERS or (not timeout and _is_first_step(guard))
        limit = max(usual, _FIRST_SECONDS) if is_first else usual
        if seconds >= limit:
            say(
                f"The env is hung: no answer in {seconds} s. Its process is ended. If it is only "
                "slow, raise resources.step_timeout."
            )
            _end_children()
            os._exit(HUNG_STATUS)
        if seconds >= _REPORTED_SHARE * limit and not is_reported:
            is_reported = True
            say(
                f"The env has not answered for {seconds} s, and counts as hung after {limit:.0f}. "
                f"It is at:\n{_stack_from(call, thread)}"
            )


def _end_children() -> None:
    """Such as a simulator that the env has started."""
    import psutil  # only here, since a policy must load without it

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


def _env_call(frame: FrameType | None) -> tuple[FrameType | None, FrameType | None]:
    """The guard on the stack, and the frame that stands for one call into the env beneath it."""
    foreign = None
    while frame is not None:
        if frame.f_code in _GUARDS:
            return frame, foreign or frame
        if not str(frame.f_globals.get("__name__")).startswith("rollyard."):
            foreign = frame
        frame = frame.f_back
    return None, None


def _compiled_steps(guard: FrameType | None) -> int:
    """One call of a compiled env takes many steps, and is alive as long as their count rises."""
    world = getattr(guard and guard.f_locals.get("self"), "world", None)
    return 0 if world is None else int(world.heartbeat[0])


def _is_first_step(guard: FrameType) -> bool:
    steps_taken = getattr(guard.f_locals.get("self"), "steps_taken", 2)
    return bool(steps_taken + _compiled_steps(guard) <= 1)


def _stack_from(call: FrameType | None, thread: int) -> str:
    outside = len(traceback.extract_stack(call)) - 1
    return "".join(traceback.format_stack(sys._current_frames()[thread])[outside:]).rstrip()
