"""The errors that reach users, and the part of a traceback that is theirs.

Each message names the cause and the fix.
"""

import contextlib
import difflib
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import TracebackType

_LIBRARIES = ("rollyard", "gymnasium", "torch", "importlib", "concurrent")


class RollyardError(Exception):
    """Base of every error that Rollyard raises on purpose."""


class InputError(RollyardError, ValueError):
    """A setting, file, environment or address cannot be used. Exit status 2."""


class RunError(RollyardError, RuntimeError):
    """Training or evaluation started and then failed. Exit status 1."""


class ProcessLostError(RunError):
    """A part of a trial died. Started again, perhaps elsewhere, the trial may well succeed."""


class StoreError(RunError):
    """The run's disk failed. That says nothing about a trial, so the run stops and can resume."""


class Stop(Exception):
    """A callback raises this to end training. The best policy so far is then scored as usual."""


@contextlib.contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Begin any `InputError` with the setting or the place that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


@contextlib.contextmanager
def failures_as_bad_input() -> Iterator[None]:
    """For a check before training, where a failure of the user's code counts as bad input."""
    try:
        yield
    except RunError as error:
        raise InputError(str(error)) from error


def require_supported_platform(platform: str = sys.platform) -> None:
    """A run depends on file locks, sessions and signals that Windows does not have."""
    if platform == "win32":
        raise InputError("Rollyard does not run on Windows itself. Install it under WSL 2.")


def user_frames(error: BaseException) -> TracebackType | None:
    """The traceback of `error` from the first frame that is the user's own code, if any is."""
    frames = error.__traceback__
    while frames is not None:
        module = str(frames.tb_frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _LIBRARIES:
            break
        frames = frames.tb_next
    return frames


def user_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(type(error), error, user_frames(error))).rstrip()
    if isinstance(error, SystemExit):
        text += "\nIt called sys.exit, which would end the whole process. Raise an error instead."
    return text


def is_users_failure(error: BaseException) -> bool:
    """Any exception, or a `sys.exit` that is not Rollyard's or Ray's own answer to a signal."""
    if not isinstance(error, SystemExit):
        return isinstance(error, Exception)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("rollyard", "ray")


def did_you_mean(given: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no choice is close."""
    near = difflib.get_close_matches(given, list(choices), 1)
    return f" Did you mean {near[0]}?" if near else ""
