"""A helper process that knows when the launcher no longer wants it, or has died."""

import contextlib
import gc
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

import psutil

from rollyard.config.scrubbed_output import prints_scrubbed
from rollyard.config.secrets import known_secrets
from rollyard.storage.run_folder import RunFolder

_ENTRY = f"from {__name__} import enter; enter()"
# How long a helper may take to shut down after the launcher has gone.
_GRACE_SECONDS = 90


class Child:
    """Runs `main(run_path, launcher_gone)` of a module, with its output in the run's log.

    The launcher holds the other end of the child's standard input. The system closes that however
    the launcher ends, so no signal has to be delivered for the child to find out.
    """

    def __init__(
        self,
        module: str,
        run: RunFolder,
        variables: Mapping[str, str],
        lock: int,
        replies: bool = False,
    ) -> None:
        self._has_been_reaped = False
        # The same import path, so that an env that imports here imports there.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
        if "PYTHONPATH" in variables:  # an experiment's own
            path = os.pathsep.join([variables["PYTHONPATH"], path])
        with run.log_file.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _ENTRY, module, str(run.path)],
                env={**os.environ, **variables, "PYTHONPATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if replies else log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,  # Ctrl-C goes to the launcher, which winds down in order
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def was_killed(self) -> bool:
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def dismiss(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def wait(self, seconds: float | None) -> str | None:
        """Wait for the exit, killing the process after `seconds`. Returns why it failed, if so."""
        process = self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        if not self._has_been_reaped:
            self._has_been_reaped = True
            _end_session(process.pid)
        process.wait()
        self.dismiss()
        reply = ""
        if process.stdout is not None and not process.stdout.closed:
            with process.stdout:
                reply = process.stdout.read().decode(errors="replace").strip()
        return (reply or f"exit status {process.returncode}") if process.returncode else None


def enter() -> None:
    # Collections would take a seventh of the time of the imports, and a helper holds no large data.
    gc.set_threshold(100_000)
    launcher_gone = threading.Event()

    def watch() -> None:
        os.read(0, 1)
        launcher_gone.set()
        time.sleep(_GRACE_SECONDS)
        _end_session(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    module, run_path = sys.argv[1:]
    try:
        with prints_scrubbed(known_secrets({})):  # a variable's secret is in no file of the run
            sys.exit(importlib.import_module(module).main(run_path, launcher_gone))
    finally:
        _end_session(os.getpid())
        gc.freeze()  # or Python spends a second collecting its modules on the way out


def _end_session(leader: int) -> None:
    """Kill every process that a helper started, including any simulator an env left running."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
