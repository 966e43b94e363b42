"""Running a module's `main` in a new interpreter, which ends when its parent has gone.

A fork would copy Ray's and torch's locks without their threads.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from rollyard.config.scrubbed_output import prints_scrubbed
from rollyard.config.secrets import known_secrets

# The import path is an argument, since the env's subprocesses would inherit a variable.
_ENTRY = f"""import json, sys
sys.path[:] = json.loads(sys.argv.pop())
from {__name__} import enter; enter()"""
# How long a detached process may take to shut down after its parent has gone.
_GRACE_SECONDS = 90


class ChildProcess:
    """Runs `main(argument, parent_gone)` of a module, with the parent's import path.

    A detached process has a session of its own, so Ctrl-C reaches only the parent, which then
    dismisses it. The parent holds the other end of its standard input. The system closes that
    however the parent ends, so no signal has to be delivered for the child to find out.

    Args:
        argument: any value that JSON can hold.
        variables: added to the parent's environment variables.
        options: passed to `subprocess.Popen`.
    """

    def __init__(
        self,
        module: str,
        argument: Any,
        variables: Mapping[str, str] | None = None,
        is_detached: bool = False,
        **options: Any,
    ) -> None:
        variables, self._has_session = dict(variables or {}), is_detached
        first = variables["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in variables else []
        path = list(map(os.path.abspath, [*first, *sys.path]))
        if is_detached:
            variables["PYTHONPATH"] = os.pathsep.join(path)  # for the workers of a Ray it starts
            options |= {"stdin": subprocess.PIPE, "start_new_session": True}
        arguments = json.dumps([argument, is_detached]), json.dumps(path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _ENTRY, module, *arguments],
            env=os.environ | variables,
            **options,
        )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def exit_status(self) -> int:
        return self._process.returncode

    @property
    def was_killed(self) -> bool:
        return self.exit_status in (-signal.SIGKILL, -signal.SIGTERM)

    def dismiss(self) -> None:
        """Tell a detached process to shut down."""
        if self._process.stdin is not None:
            self._process.stdin.close()

    def wait(self, seconds: float | None) -> str | None:
        """Wait for the exit, killing the process after `seconds`. Returns why it failed, if so.

        The reason is what the process wrote to its standard output, if that is a pipe.
        """
        process, reason = self._process, ""
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        process.kill()
        if self._has_session:
            self._has_session = False  # its number may be given to another process
            _end_session(process.pid)
        process.wait()
        self.dismiss()
        if process.stdout is not None and not process.stdout.closed:
            with process.stdout:
                reason = process.stdout.read().decode(errors="replace").strip()
        return (reason or f"exit status {process.returncode}") if process.returncode else None


def enter() -> None:
    """The child's side of a `ChildProcess`."""
    module, (argument, is_detached) = sys.argv[1], json.loads(sys.argv[2])
    parent, parent_gone = os.getppid(), threading.Event()

    def end_with_parent() -> None:
        if is_detached:
            os.read(0, 1)
            parent_gone.set()
            time.sleep(_GRACE_SECONDS)
            _end_session(os.getpid())
        else:  # a pipe would stay open in any process that the parent's env has forked
            while os.getppid() == parent:
                time.sleep(1)
            with contextlib.suppress(OSError):
                faulthandler.dump_traceback()  # it shows where an env hangs
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    if is_detached:  # collections would take a seventh of the time of its imports
        gc.set_threshold(100_000)
    try:
        with prints_scrubbed(known_secrets({})):  # a variable's secret is in no file of the run
            sys.exit(importlib.import_module(module).main(argument, parent_gone))
    finally:
        if is_detached:
            _end_session(os.getpid())
        gc.freeze()  # or Python spends a second collecting its modules on the way out


def _end_session(leader: int) -> None:
    """Kill every process that the leader started, including any simulator an env left running."""
    import psutil  # only here, since a policy must load without it

    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
