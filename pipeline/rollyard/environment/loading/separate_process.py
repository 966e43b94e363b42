"""Trying the user's code in a process of its own, where a crash or an exit can be reported."""

import faulthandler
import functools
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from rollyard.config.places import START_FOLDER_VARIABLE, start_folder
from rollyard.config.schema import Experiment
from rollyard.config.scrubbed_output import scrubbed_pipe
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError, RollyardError, RunError
from rollyard.core.scratch import Scratch
from rollyard.environment.child_process import ChildProcess
from rollyard.environment.loading import kept_code
from rollyard.environment.loading.watchdog import HUNG_STATUS, watch_this_thread

# How long the process may take to exit after answering. An env may leave a thread running.
_EXIT_SECONDS = 10

Result = TypeVar("Result")


class CrashError(InputError):
    """The process ended before it answered."""


def call_in_new_process(env: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in a new interpreter, which imports the user's files as they are now.

    `env` is the name to report a crash under.
    """
    settings = next((each.model_dump() for each in arguments if isinstance(each, Experiment)), {})
    secrets = known_secrets(settings)
    with (
        Scratch() as scratch,
        scrubbed_pipe(1, secrets) as stdout,
        scrubbed_pipe(2, secrets) as stderr,
    ):
        request, reply = Path(scratch, "request"), Path(scratch, "reply")
        request.write_bytes(cloudpickle.dumps((function, arguments)))
        variables = {START_FOLDER_VARIABLE: str(start_folder())}
        process = ChildProcess(__name__, str(scratch), variables, stdout=stdout, stderr=stderr)
        try:
            while process.running and not reply.exists():
                time.sleep(0.01)
            process.wait(_EXIT_SECONDS)
        finally:
            process.wait(0)
        if not reply.exists() and process.exit_status == HUNG_STATUS:
            raise InputError(f"env: {env} hung while it was being tried, at the call shown above.")
        if not reply.exists():
            raise CrashError(f"env: {env} {_how_it_ended(process.exit_status)}")
        result: Result = pickle.loads(reply.read_bytes())
    if isinstance(result, RollyardError):
        result.args = (scrub(str(result), secrets),)
        raise result
    return result


def main(scratch: str, parent_gone: threading.Event) -> None:
    faulthandler.enable()
    kept_code.install()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent hears Ctrl-C too, and answers it
    try:
        function, arguments = pickle.loads(Path(scratch, "request").read_bytes())
        for experiment in (each for each in arguments if isinstance(each, Experiment)):
            say = functools.partial(print, file=sys.stderr)
            watch_this_thread(experiment.resources.step_timeout or 0, say)
        result = function(*arguments)
    except RollyardError as error:
        result = error
    except Exception:
        result = RunError(traceback.format_exc())
    Path(scratch, "draft").write_bytes(cloudpickle.dumps(result))
    Path(scratch, "draft").replace(Path(scratch, "reply"))


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return (
            f"ended its process with exit status {status} while it was being made or first "
            "stepped. Have it raise an error instead, and fix what made it exit."
        )
    cause = f"{signal.strsignal(-status)}, signal {-status}"
    if -status == signal.SIGKILL:
        return f"was killed ({cause}) while it was being tried. It may have run out of memory."
    return (
        f"crashed its process ({cause}) while it was being made or first stepped. The Python "
        "stack above shows the call into native code."
    )
