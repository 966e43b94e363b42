"""Sharing a kernel's work with a second thread, while a core is idle.

A job is a few dozen microseconds long, which is less than a sleeping thread takes to wake. So both
threads stay in compiled code and watch one number, the `board`. Whoever claims a job first does it,
and the result is the same either way.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import intrinsic

from rollyard.kernels import kernel

# The board holds the number of a job that is on offer, or one of these.
NO_JOB, CLAIMED, CLOSED = -1, -2, -3
# After the second thread has failed to help, it rests for this many times as long as that took.
_REST = 20

Result = TypeVar("Result")

_give_way = numba.types.ExternalFunction("sched_yield", numba.int32())


class SecondCore:
    def __init__(self, is_allowed: bool) -> None:
        self._thread = ThreadPoolExecutor(1) if is_allowed else None
        self._seconds_alone, self._rests_until = 0.0, math.inf

    def run(self, work: Callable[[np.ndarray, bool], Result]) -> Result:
        """Call `work(board, False)`, and perhaps beside it `work(board, True)` as its helper."""
        board, started = np.full(1, NO_JOB), time.perf_counter()
        is_helped = self._thread is not None and started >= self._rests_until
        if self._thread is not None and is_helped:
            self._thread.submit(work, board, True)
        try:
            return work(board, False)
        finally:
            board[0], ended = CLOSED, time.perf_counter()
            if not is_helped:
                self._seconds_alone = ended - started
                if self._rests_until == math.inf:  # the first call is timed alone
                    self._rests_until = ended
            elif ended - started > self._seconds_alone:  # another process is using that core
                self._rests_until = ended + _REST * (ended - started)


@kernel
def offer(board: np.ndarray, job: int) -> None:
    _exchange(board, NO_JOB, job)


@kernel
def take_back(board: np.ndarray, job: int) -> bool:
    """True if the helper has not claimed the job. Otherwise this waits until it is done."""
    if _exchange(board, job, NO_JOB) == job:
        return True
    while _read(board) == CLAIMED:
        _give_way()
    return False


@kernel
def claim(board: np.ndarray) -> int:
    """For the helper: wait for a job and return its number, or `CLOSED`."""
    while True:
        job: int = _read(board)
        if job == CLOSED or (job >= 0 and _exchange(board, job, CLAIMED) == job):
            return job
        _give_way()


@kernel
def hand_in(board: np.ndarray) -> None:
    _exchange(board, CLAIMED, NO_JOB)


@intrinsic
def _read(_: Any, board: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = context.make_array(board)(context, builder, arguments[0]).data
        return builder.load_atomic(place, "seq_cst", 8)

    return numba.int64(board), emit


@intrinsic
def _exchange(_: Any, board: Any, expected: Any, new: Any) -> Any:
    """An atomic compare-and-swap. It returns what the board held."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = context.make_array(board)(context, builder, arguments[0]).data
        return builder.extract_value(builder.cmpxchg(place, *arguments[1:], "seq_cst"), 0)

    return numba.int64(board, numba.int64, numba.int64), emit
