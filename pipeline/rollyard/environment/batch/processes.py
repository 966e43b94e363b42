"""One share of a `ParallelBatch` in another process: that process, and its parent's side."""

import contextlib
import hashlib
import math
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from rollyard.core.errors import ProcessLostError, RollyardError
from rollyard.environment.batch.base import EnvBatch, Reading
from rollyard.environment.batch.python import PythonBatch
from rollyard.environment.batch.saving import BatchSaver
from rollyard.environment.child_process import ChildProcess
from rollyard.environment.loading import kept_code
from rollyard.environment.loading.watchdog import makes_the_env
from rollyard.environment.report import EnvReport
from rollyard.environment.spaces.structure import describe
from rollyard.seeds import (
    Episodes,
    global_generators_mark,
    global_generators_seeded,
    seed_global_generators,
)

CLOSED, GLOBAL_DRAWS = "closed", "global generators"
_AWAKE_SECONDS = 3e-3
_DRAWS_GLOBALLY = (
    "The env draws from a global generator, so its curve depends on how many processes step it "
    "(resources.env_processes). With self.np_random it would not."
)
_CLOSING_SECONDS = 120


def stay_awake_for(readable: "select.poll") -> None:
    """A process that sleeps between steps wakes late, and often on its partner's core."""
    until = time.perf_counter() + _AWAKE_SECONDS
    while not readable.poll(0) and time.perf_counter() < until:
        os.sched_yield()


class StepBuffers:
    """The memory of all that a step of `envs` writes. Bytes travel far faster than arrays."""

    def __init__(self, batch: EnvBatch, envs: range) -> None:
        rows, flags = slice(envs.start, envs.stop), (batch.terminated, batch.truncated)
        both = batch.inputs.at(rows), batch.final_inputs.at(rows)
        arrays = [part for inputs in both for part in inputs.without_items()]
        arrays += [array[rows] for array in (batch.rewards, batch.info_values, *flags)]
        self._buffers = [array.data.cast("B") for array in arrays if array.size]
        self._items = [inputs.items for inputs in both if inputs.items.size]

    def read(self) -> list[bytes]:
        return [*map(bytes, self._buffers), *map(pickle.dumps, self._items)]

    def write(self, contents: list[bytes]) -> None:
        for buffer, content in zip(self._buffers, contents, strict=False):
            buffer[:] = content
        for items, content in zip(self._items, contents[len(self._buffers) :], strict=True):
            items[:] = pickle.loads(content)


class BatchShare:
    def __init__(self, batch: PythonBatch) -> None:
        self.batch, self._buffers = batch, StepBuffers(batch, range(batch.size))

    def reset(self, seeds: list[int], mark: int) -> list[bytes]:
        self.batch.reset(seeds)
        return self._buffers.read()

    def step(self, values: bytes, active: bytes) -> list[bytes]:
        rows = np.frombuffer(values).reshape(self.batch.size, -1)
        self.batch.step(rows, np.frombuffer(active, bool))
        return self._buffers.read()

    def __getattr__(self, name: str) -> Any:
        """Any other request is for the batch itself."""
        return getattr(self.batch, name)

    def keep_state(self, pickled_new_batch: bytes, settings: str) -> None:
        self.batch.saver = BatchSaver(self.batch, pickle.loads(pickled_new_batch), settings)

    def set_state(self, state: dict[str, Any]) -> list[bytes] | None:
        return self._buffers.read() if self.batch.set_state(state) else None

    def mask_source(self) -> str | None:
        return self.batch.mask_source

    def describe(self) -> tuple[dict[str, Any], dict[str, Any], int | None]:
        batch = self.batch
        return describe(batch.encoder.space), describe(batch.decoder.space), batch.time_limit


class _RemoteShare(BatchShare):
    """A share in a process of its own, whose global generators are seeded from its parent's."""

    def __init__(self, pickled_make: bytes, envs: range, reading: Reading, mark: int) -> None:
        self._first, self._own_mark, self._has_drawn = envs.start, global_generators_mark(), False
        self._is_users = reading.is_users
        self._seed(mark)
        make = pickle.loads(pickled_make)
        super().__init__(PythonBatch([*map(make, envs)], reading))

    def reset(self, seeds: list[int], mark: int) -> list[bytes]:
        self._seed(mark)
        if seeds and self._is_users:  # the batch then seeds them again, which is no draw
            with global_generators_seeded(seeds[-1], Episodes.REPORT):
                self._own_mark = global_generators_mark()
        return super().reset(seeds, mark)

    def set_state(self, state: dict[str, Any]) -> list[bytes] | None:
        restored = super().set_state(state)
        self._own_mark = global_generators_mark()
        return restored

    def trace(self, steps: int) -> list[bytes]:
        """A digest of what each copy does, when all get one seed and the same random actions."""
        batch, rng = self.batch, np.random.default_rng(0)
        digests = [hashlib.sha256() for _ in range(batch.size)]
        self.reset([0] * batch.size, 0)
        for _ in range(steps):
            decision = batch.decoder.random_decisions(rng, batch.inputs.masks[:1])
            batch.step(batch.decoder.to_values(decision).repeat(batch.size, axis=0))
            for env, digest in enumerate(digests):
                digest.update(b"".join(StepBuffers(batch, range(env, env + 1)).read()))
        return [digest.digest() for digest in digests]

    def take_report(self) -> EnvReport:
        if self._has_drawn or global_generators_mark() != self._own_mark:
            self.batch.report.note(GLOBAL_DRAWS, _DRAWS_GLOBALLY)
        return self.batch.take_report()

    def _seed(self, mark: int) -> None:
        self._has_drawn |= global_generators_mark() != self._own_mark
        seed_global_generators(mark, Episodes.TRAINING, self._first)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(mark + self._first)
        self._own_mark = global_generators_mark()


def main(argument: tuple[int, bool], parent_gone: threading.Event) -> None:
    descriptor, stays_awake = argument
    kept_code.install()
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, lambda number, frame: None)  # the parent winds down in order
    connection, share = Connection(descriptor), None
    readable = select.poll()
    readable.register(connection, select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):
        while (request := connection.recv())[0] != "close":
            method, arguments = request
            try:
                if method == "make":
                    share, reply = _RemoteShare(*arguments), None
                else:
                    reply = share and getattr(share, method)(*arguments)
            except RollyardError as error:
                reply = error
            connection.send(reply)
            if stays_awake:
                stay_awake_for(readable)
    if share is not None:
        share.batch.close()
    with contextlib.suppress(ConnectionError):
        connection.send(CLOSED)


class EnvProcess:
    """The parent's side of a process that steps the copies numbered `envs`."""

    def __init__(
        self, make: Callable[[int], Any], envs: range, reading: Reading, stays_awake: bool = True
    ) -> None:
        self._stays_awake = stays_awake
        self.envs, pickled = envs, cloudpickle.dumps(make)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = ChildProcess(
                __name__,
                (theirs.fileno(), stays_awake),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._readable = select.poll()
        self._readable.register(self._connection, select.POLLIN)
        self.request("make", (pickled, envs, reading, global_generators_mark()))

    @makes_the_env
    def make(self, deadline: float = math.inf) -> None:
        """Wait until the process has made its envs."""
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
        with contextlib.suppress(ProcessLostError):
            while self._receive(deadline) != CLOSED:
                pass  # a step's reply that an error left unread
            self._process.wait(seconds)
        self._process.wait(0)
        self._connection.close()

    def _receive(self, deadline: float) -> Any:
        if self._stays_awake:
            stay_awake_for(self._readable)
        # A process that the env has forked may hold the connection open after a crash.
        while not (is_ready := self._readable.poll(1000)):
            if not self._process.running or time.monotonic() > deadline:
                break
        with contextlib.suppress(EOFError, OSError):
            if is_ready:
                return self._connection.recv()
        raise ProcessLostError(
            f"The process that steps copies {self.envs[0]} to {self.envs[-1]} of the env died. The "
            "env may have crashed, or the machine may have run out of memory."
        )
