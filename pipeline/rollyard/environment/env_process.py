"""A `Share` of a batch in another process, as its parent sees it."""

import contextlib
import json
import math
import select
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

import cloudpickle

from rollyard.environment import batch_share
from rollyard.environment.batch import Reading
from rollyard.environment.seeds import global_generators_mark
from rollyard.errors import ProcessLostError, RollyardError

# The import path is no variable, or the env's own subprocesses would inherit it.
_ENTRY = f"""
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from {batch_share.__name__} import serve
serve(*json.loads(sys.argv[2]))
"""
_CLOSING_SECONDS = 120


class EnvProcess:
    """A new interpreter: a fork would copy Ray's and torch's locks without their threads."""

    def __init__(
        self, make: Callable[[int], Any], envs: range, reading: Reading, stays_awake: bool = True
    ) -> None:
        self._stays_awake = stays_awake
        self.envs, pickled = envs, cloudpickle.dumps(make)
        self._connection, theirs = Pipe()
        path = json.dumps(list(map(str, sys.path)))
        with theirs:
            arguments = json.dumps([theirs.fileno(), stays_awake])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _ENTRY, path, arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._readable = select.poll()
        self._readable.register(self._connection, select.POLLIN)
        self.request("make", (pickled, envs, reading, global_generators_mark()))

    def make(self, deadline: float = math.inf) -> None:
        """Wait until it has made its envs. The watchdog knows this by its name."""
        self.reply(deadline)

    def request(self, method: str, arguments: tuple[Any, ...] = ()) -> None:
        with contextlib.suppress(OSError):  # `reply` finds out
            self._connection.send((method, arguments))

    def reply(self, deadline: float = math.inf) -> Any:
        if isinstance(reply := self._receive(deadline), RollyardError):
            raise reply
        return reply

    def close(self, seconds: float = _CLOSING_SECONDS) -> None:
        self.request("close")
        deadline = time.monotonic() + seconds
        with contextlib.suppress(ProcessLostError, subprocess.TimeoutExpired):
            while self._receive(deadline) != batch_share.CLOSED:
                pass  # a step's reply that an error left unread
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _receive(self, deadline: float) -> Any:
        if self._stays_awake:
            batch_share.stay_awake_for(self._readable)
        # A process that the env has forked may hold the connection open after a crash.
        while not (is_ready := self._readable.poll(1000)):
            if self._process.poll() is not None or time.monotonic() > deadline:
                break
        with contextlib.suppress(EOFError, OSError):
            if is_ready:
                return self._connection.recv()
        raise ProcessLostError(
            f"The process that steps copies {self.envs[0]} to {self.envs[-1]} of the env died. The "
            "env may have crashed, or the machine may have run out of memory."
        )
