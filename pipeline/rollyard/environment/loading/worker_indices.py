"""Giving the trials on one machine different values of `worker_index`, where the env needs that."""

import functools
import os
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from rollyard.config.schema import Experiment
from rollyard.core.variables import FIRST_WORKER_VARIABLE


def take_worker_indices(experiment: Experiment) -> None:
    """Any other env keeps indices from 0, so that its results do not depend on what else runs."""
    first = 0
    if experiment.resources.env_copies in ("distinct_indices", "one_per_process"):
        # The trial's own process, its env runners, and its evaluation.
        first, _ = _free_indices(experiment.resources.env_runners + 2)
    os.environ[FIRST_WORKER_VARIABLE] = str(first)


@functools.cache  # which also holds the locks until this process ends
def _free_indices(count: int) -> tuple[int, list[BaseFileLock]]:
    folder = Path(tempfile.gettempdir(), f"rollyard-workers-{os.getuid()}")
    held: list[BaseFileLock] = []
    index = 0
    while len(held) < count:
        lock = FileLock(folder / str(index), thread_local=False)
        try:
            lock.acquire(timeout=0)
            held.append(lock)
        except Timeout:
            while held:
                held.pop().release()
        index += 1
    return index - count, held
