"""One share of a `ParallelBatch`, and the process that serves it."""

import contextlib
import faulthandler
import hashlib
import os
import pickle
import select
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from rollyard.environment import kept_code
from rollyard.environment.batch import EnvBatch, Reading
from rollyard.environment.python_batch import PythonBatch
from rollyard.environment.report import EnvReport
from rollyard.environment.seeds import Episodes, global_generators_mark, seed_global_generators
from rollyard.environment.spaces import describe
from rollyard.errors import RollyardError

CLOSED, GLOBAL_DRAWS = "closed", "global generators"
_AWAKE_SECONDS = 3e-3
_DRAWS_GLOBALLY = (
    "The env draws from a global generator, so its curve depends on how many processes step it "
    "(resources.env_processes). With self.np_random it would not."
)


def stay_awake_for(readable: "select.poll") -> None:
    """A process that sleeps between steps wakes late, and often on its partner's core."""
    until = time.perf_counter() + _AWAKE_SECONDS
    while not readable.poll(0) and time.perf_counter() < until:
        os.sched_yield()


def step_buffers(batch: EnvBatch, envs: range) -> list[memoryview]:
    """The memory of all that a step of `envs` writes. Bytes travel far faster than arrays."""
    flags = batch.terminated, batch.truncated
    arrays = *batch.inputs, *batch.final_inputs, batch.rewards, *flags
    return [array[envs.start : envs.stop].data.cast("B") for array in arrays if array.size]


class Share:
    def __init__(self, batch: PythonBatch) -> None:
        self.batch, self._buffers = batch, step_buffers(batch, range(batch.size))

    def reset(self, seeds: list[int], mark: int) -> list[bytes]:
        self.batch.reset(seeds)
        return list(map(bytes, self._buffers))

    def step(self, values: bytes, active: bytes) -> list[bytes]:
        rows = np.frombuffer(values).reshape(self.batch.size, -1)
        self.batch.step(rows, np.frombuffer(active, bool))
        return list(map(bytes, self._buffers))

    def report(self) -> EnvReport:
        return self.batch.take_report()

    def mask_source(self) -> str | None:
        return self.batch.mask_source

    def describe(self) -> tuple[dict[str, Any], dict[str, Any], int | None]:
        batch = self.batch
        return describe(batch.encoder.space), describe(batch.decoder.space), batch.time_limit


class _ShareAlone(Share):
    """In a process of its own, whose global generators follow from the `mark` of its parent's."""

    def __init__(self, pickled_make: bytes, envs: range, reading: Reading, mark: int) -> None:
        self._first, self._own_mark, self._has_drawn = envs.start, global_generators_mark(), False
        self._seed(mark)
        make = pickle.loads(pickled_make)
        super().__init__(PythonBatch([*map(make, envs)], reading))

    def reset(self, seeds: list[int], mark: int) -> list[bytes]:
        self._seed(mark)
        return super().reset(seeds, mark)

    def trace(self, steps: int) -> list[bytes]:
        """A digest of what each copy does, when all get one seed and the same random actions."""
        batch, rng = self.batch, np.random.default_rng(0)
        digests = [hashlib.sha256() for _ in range(batch.size)]
        self.reset([0] * batch.size, 0)
        for _ in range(steps):
            decision = batch.decoder.random_decisions(rng, batch.inputs.masks[:1])
            batch.step(batch.decoder.to_values(decision).repeat(batch.size, axis=0))
            for env, digest in enumerate(digests):
                digest.update(b"".join(step_buffers(batch, range(env, env + 1))))
        return [digest.digest() for digest in digests]

    def report(self) -> EnvReport:
        if self._has_drawn or global_generators_mark() != self._own_mark:
            self.batch.report.note(GLOBAL_DRAWS, _DRAWS_GLOBALLY)
        return super().report()

    def _seed(self, mark: int) -> None:
        self._has_drawn |= global_generators_mark() != self._own_mark
        seed_global_generators(mark, Episodes.TRAINING, self._first)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(mark + self._first)
        self._own_mark = global_generators_mark()


def serve(descriptor: int, stays_awake: bool) -> None:
    kept_code.install()
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, lambda number, frame: None)  # the parent winds down in order
    threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()
    connection, share = Connection(descriptor), None
    readable = select.poll()
    readable.register(connection, select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):
        while (request := connection.recv())[0] != "close":
            method, arguments = request
            try:
                if method == "make":
                    share, reply = _ShareAlone(*arguments), None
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


def end_with(parent: int) -> None:
    """Even if the env hangs, and then the log shows where."""
    while os.getppid() == parent:
        time.sleep(1)
    with contextlib.suppress(OSError):
        faulthandler.dump_traceback()
    os._exit(1)
