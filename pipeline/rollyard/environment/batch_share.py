"""One share of a `ParallelBatch`, and the process that serves it."""

import contextlib
import os
import pickle
import sys
import threading
from multiprocessing.connection import Connection

import numpy as np

from rollyard.environment.batch import EnvBatch, Reading
from rollyard.environment.python_batch import PythonBatch
from rollyard.environment.report import EnvReport
from rollyard.environment.seeds import Episodes, global_generators_mark, seed_global_generators
from rollyard.errors import RollyardError

_DRAWS_GLOBALLY = (
    "The env draws from a global generator, so its curve depends on how many processes step it "
    "(resources.env_processes). With self.np_random it would not."
)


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


class _ShareAlone(Share):
    """In a process of its own, whose global generators follow from the `mark` of its parent's."""

    def __init__(self, pickled_make: bytes, envs: range, reading: Reading, mark: int) -> None:
        self._first = envs.start
        self._seed(mark)
        make = pickle.loads(pickled_make)
        super().__init__(PythonBatch([*map(make, envs)], reading))
        self._seed(mark)  # the env may have imported torch

    def reset(self, seeds: list[int], mark: int) -> list[bytes]:
        self._seed(mark)
        return super().reset(seeds, mark)

    def report(self) -> EnvReport:
        if global_generators_mark() != self._own_mark:
            self.batch.report.note("global generators", _DRAWS_GLOBALLY)
        return super().report()

    def _seed(self, mark: int) -> None:
        seed_global_generators(mark, Episodes.TRAINING, self._first)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(mark + self._first)
        self._own_mark = global_generators_mark()


def _serve(connection: Connection) -> None:
    share = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                if method == "make":
                    share, reply = _ShareAlone(*arguments), None
                else:
                    reply = getattr(share, method)(*arguments)
            except RollyardError as error:
                reply = error
            connection.send(reply)
    if share is not None:
        share.batch.close()


def _end_with_parent() -> None:
    """Even if the env hangs. The parent holds the other end of standard input."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _serve(Connection(int(sys.argv[1])))
