"""Which copies of an env can be open together, and whether more processes would help."""

import contextlib
import sys
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollyard.core.errors import RollyardError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.batch.processes import GLOBAL_DRAWS, EnvProcess
from rollyard.environment.batch.python import PythonBatch
from rollyard.environment.generators import reseed, shared_generators
from rollyard.environment.loading.own_code import fingerprint
from rollyard.environment.source import EnvSource
from rollyard.seeds import Episodes, global_generators_seeded, seed_global_generators

_LEAST_STEPS, _MOST_STEPS, _SECONDS = 2, 30, 0.25
_SHARED = "stepping one copy changes what another does, so they share state"

Trace = list[bytes]

# A quicker env is not what its run spends most time on.
_LEAST_STEP_SECONDS = 30e-6
# Below this much of each step, a process costs more in messages and waking than it saves.
_LEAST_SHARE_SECONDS = 200e-6
# Below this much stepping in total, a process costs more to start than it saves.
_LEAST_TOTAL_SECONDS = 4.0
_TRACE_STEPS, _TRACE_SECONDS, _PATIENCE_SECONDS = 500, 0.25, 120


class Finding(NamedTuple):
    source: EnvSource  # with its `copies` set
    reason: str | None  # why its copies cannot simply share a process


class _EnvIsAtFaultError(Exception):
    """The env fails with no other copy open, which is for training to report."""


def find_copies(source: EnvSource) -> Finding:
    """Run two copies side by side, with more isolation each time, until they do not interfere."""
    if source.copies is not None or source.is_standard:
        return Finding(replace(source, copies=source.copies or "any"), None)
    reason = None
    with contextlib.suppress(_EnvIsAtFaultError), global_generators_seeded(0, Episodes.REPORT):
        for copies in ("any", "distinct_indices", "one_per_process"):
            trying = replace(source, copies=copies)
            if (conflict := _conflict(trying)) is None:
                return Finding(trying, reason if trying.is_isolated else None)
            reason = conflict
        with contextlib.closing(_open(trying, 0)) as alone:
            _trace_alone(alone, seed=1)
        return Finding(replace(source, copies="one_at_a_time"), reason)
    return Finding(replace(source, copies="any"), None)


def _open(source: EnvSource, place: int) -> EnvBatch:
    if source.copies == "any":
        place = 0
    source = replace(source, worker_index=place)
    return source.array_batch(1) if source.is_isolated else source.batch_of(source.make(place))


def _conflict(source: EnvSource) -> str | None:
    """What goes wrong between two copies, or cannot be ruled out."""
    try:
        with contextlib.closing(_open(source, 0)) as first:
            if first.kind == "vector":  # a vector env manages its own copies
                return None
            alone = _trace_alone(first, seed=0)
            steps = len(alone) - 1
            with contextlib.closing(_open(source, 1)) as second:
                if (together := _trace(first, second, steps)) == alone:
                    return None
                is_repeatable, doubt = _trace(first, second, steps) == together, _doubt(second)
        # It may differ from one episode to the next by itself, which a copy on its own shows.
        with contextlib.closing(_open(source, 0)) as first:
            repeats = _trace(first, None, steps) == _trace(first, None, steps)
        return _SHARED if is_repeatable and repeats else doubt
    except RollyardError as error:
        return f"a second copy fails ({str(error).strip().splitlines()[-1]:.200})"


def _trace_alone(envs: EnvBatch, seed: int) -> Trace:
    """Trace one copy for as many steps as take a fraction of a second."""
    try:
        return _trace(envs, None, _MOST_STEPS, seed, time.monotonic() + _SECONDS)
    except RollyardError:
        raise _EnvIsAtFaultError from None


def _trace(
    envs: EnvBatch, other: EnvBatch | None, steps: int, seed: int = 0, deadline: float = np.inf
) -> Trace:
    """What `envs` gives from a seed, while `other` takes its own steps in between."""
    rng, other_rng, seen = np.random.default_rng(seed), np.random.default_rng(1), []
    shared = [] if envs.env is None else shared_generators(envs.env)
    for step in range(steps + 1):
        # Copies that only draw from the same generator do each other no harm.
        seed_global_generators(seed, Episodes.REPORT, step)
        reseed(shared, step)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(step)
        if step == 0:
            envs.reset([seed])
        else:
            envs.step_at_random(rng)
        ended = envs.terminated | envs.truncated if step else np.zeros(0)
        seen.append(b"".join(part.tobytes() for part in (*envs.inputs, envs.rewards, ended)))
        if other is not None and step == 0:
            other.reset([1])
        elif other is not None:
            other.step_at_random(other_rng)
        if step >= _LEAST_STEPS and time.monotonic() > deadline:
            break
    return seen


def _doubt(envs: EnvBatch) -> str | None:
    """Where traces say nothing, a step that writes to a class or a module is the only sign."""
    if not isinstance(envs, PythonBatch):
        return None
    kind = type(envs.env.unwrapped)
    before = fingerprint(kind)
    _trace(envs, None, _LEAST_STEPS, seed=2)
    written = [name for name, digest in fingerprint(kind).items() if before.get(name) != digest]
    return f"its steps write to {written[0]}, which all copies share" if written else None


def worthwhile_processes(step_seconds: float, num_envs: int, env_steps: int) -> int:
    if step_seconds < _LEAST_STEP_SECONDS:
        return 1
    by_step = step_seconds * num_envs / _LEAST_SHARE_SECONDS
    return max(1, int(min(num_envs, by_step, step_seconds * env_steps / _LEAST_TOTAL_SECONDS)))


def steps_alike_anywhere(source: EnvSource, step_seconds: float) -> bool:
    """Whether two copies in one process and one in another do the same, from one seed.

    They do not if they share a generator or a counter, or if each process draws data of its own.
    """

    def make(index: int) -> Any:
        return source.make()

    steps = max(3, min(_TRACE_STEPS, int(_TRACE_SECONDS / step_seconds)))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.ExitStack() as stack, contextlib.suppress(RollyardError):
        processes, traces = [], set()
        for envs in (range(2), range(2, 3)):
            processes.append(process := EnvProcess(make, envs, source.reading))
            stack.callback(process.close, 10)
            process.request("trace", (steps,))
            process.request("take_report")
        for process in processes:
            process.make(deadline)
            traces.update(process.reply(deadline))
            if GLOBAL_DRAWS in process.reply(deadline).notices:
                return False
        return len(traces) == 1
    return False
