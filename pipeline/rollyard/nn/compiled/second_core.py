"""Sharing a kernel's work with a second thread, while a core is idle.

A job is a few dozen microseconds long, which is less than a sleeping thread takes to wake. So both
threads stay in compiled code and watch one number, the `job_slot`. Whoever claims a job first does
it, and the result is the same either way.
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

# The slot holds the number of a job that is waiting, or one of these.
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
        """Call `work(job_slot, False)`, and perhaps `work(job_slot, True)` as its helper."""
        job_slot, started = np.full(1, NO_JOB), time.perf_counter()
        is_helped = self._thread is not None and started >= self._rests_until
        if self._thread is not None and is_helped:
            self._thread.submit(work, job_slot, True)
        try:
            return work(job_slot, False)
        finally:
            job_slot[0], ended = CLOSED, time.perf_counter()
            if not is_helped:
                self._seconds_alone = ended - started
                if self._rests_until == math.inf:  # the first call is timed alone
                    self._rests_until = ended
            elif ended - started > self._seconds_alone:  # another process is using that core
                self._rests_until = ended + _REST * (ended - started)


@kernel
def post_job(job_slot: np.ndarray, job: int) -> None:
    _exchange(job_slot, NO_JOB, job)


@kernel
def cancel_or_await_job(job_slot: np.ndarray, job: int) -> bool:
    """True if the helper has not claimed the job. Otherwise this waits until it is done."""
    if _exchange(job_slot, job, NO_JOB) == job:
        return True
    while _read(job_slot) == CLAIMED:
        _give_way()
    return False


@kernel
def claim_job(job_slot: np.ndarray) -> int:
    """For the helper: wait for a job and return its number, or `CLOSED`."""
    while True:
        job: int = _read(job_slot)
        if job == CLOSED or (job >= 0 and _exchange(job_slot, job, CLAIMED) == job):
            return job
        _give_way()


@kernel
def finish_job(job_slot: np.ndarray) -> None:
    _exchange(job_slot, CLAIMED, NO_JOB)


@intrinsic
def _read(_: Any, job_slot: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = context.make_array(job_slot)(context, builder, arguments[0]).data
        return builder.load_atomic(place, "seq_cst", 8)

    return numba.int64(job_slot), emit


@intrinsic
def _exchange(_: Any, job_slot: Any, expected: Any, new: Any) -> Any:
    """An atomic compare-and-swap. It returns what the slot held."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = context.make_array(job_slot)(context, builder, arguments[0]).data
        return builder.extract_value(builder.cmpxchg(place, *arguments[1:], "seq_cst"), 0)

    return numba.int64(job_slot, numba.int64, numba.int64), emit
