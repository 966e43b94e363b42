"""Finding out which copies of an env can be open together without disturbing each other."""

import contextlib
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.own_code import fingerprint
from rollyard.environment.python_batch import PythonBatch
from rollyard.environment.seeds import Episodes, global_generators_seeded, seed_global_generators
from rollyard.environment.source import EnvSource
from rollyard.errors import RollyardError

_LEAST_STEPS, _MOST_STEPS, _SECONDS = 2, 30, 0.25
_SHARED = "stepping one copy changes what another does, so they share state"

Trace = list[bytes]


class Finding(NamedTuple):
    source: EnvSource  # with its `copies` set
    reason: str | None  # why its copies cannot simply share a process, or perhaps cannot


class _EnvIsAtFaultError(Exception):
    """It fails with no other copy open, which is for training to report."""


def find_copies(source: EnvSource) -> Finding:
    """Two copies are tried side by side, each time further apart, until neither minds the other."""
    if source.copies is not None or source.is_standard:
        return Finding(replace(source, copies=source.copies or "any"), None)
    reason = None
    with contextlib.suppress(_EnvIsAtFaultError), global_generators_seeded(0, Episodes.REPORT):
        for copies in ("any", "distinct_indices", "one_per_process"):
            trying = replace(source, copies=copies)
            conflict, doubt = _conflict(trying)
            if conflict is None:
                return Finding(trying, reason if trying.is_isolated else doubt)
            reason = conflict
        with contextlib.closing(_open(trying, 0)) as alone:
            _trace_alone(alone, seed=1)
        return Finding(replace(source, copies="one_at_a_time"), reason)
    return Finding(replace(source, copies="any"), None)


def _open(source: EnvSource, place: int) -> EnvBatch:
    if source.copies == "any":
        place = 0
    source = replace(source, worker_index=place)
    return source.plain_arrays(1) if source.is_isolated else source.batch_of(source.make(place))


def _conflict(source: EnvSource) -> tuple[str | None, str | None]:
    """What goes wrong between two copies, if anything, and what could not be ruled out."""
    try:
        with contextlib.closing(_open(source, 0)) as first:
            if first.kind == "vector":  # its copies are its own affair
                return None, None
            alone = _trace_alone(first, seed=0)
            steps = len(alone) - 1
            with contextlib.closing(_open(source, 1)) as second:
                if (together := _trace(first, second, steps)) == alone:
                    return None, None
                is_steady, doubt = _trace(first, second, steps) == together, _doubt(second)
        # It may differ from one episode to the next by itself, which a copy on its own shows.
        with contextlib.closing(_open(source, 0)) as first:
            repeats = _trace(first, None, steps) == _trace(first, None, steps)
        return (_SHARED, None) if is_steady and repeats else (None, doubt)
    except RollyardError as error:
        return f"a second copy fails ({str(error).strip().splitlines()[-1]:.200})", None


def _trace_alone(envs: EnvBatch, seed: int) -> Trace:
    """As many steps as take a fraction of a second."""
    try:
        return _trace(envs, None, _MOST_STEPS, seed, time.monotonic() + _SECONDS)
    except RollyardError:
        raise _EnvIsAtFaultError from None


def _trace(
    envs: EnvBatch, other: EnvBatch | None, steps: int, seed: int = 0, deadline: float = np.inf
) -> Trace:
    """What `envs` gives from a seed, while `other` takes its own steps in between."""
    rng, other_rng, seen = np.random.default_rng(seed), np.random.default_rng(1), []
    for step in range(steps + 1):
        # Copies that only draw from the same global generator do each other no harm.
        seed_global_generators(seed, Episodes.REPORT, step)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(step)
        if step == 0:
            envs.reset([seed])
        else:
            envs.step(envs.random_values(rng))
        ended = envs.terminated | envs.truncated if step else np.zeros(0)
        seen.append(b"".join(part.tobytes() for part in (*envs.inputs, envs.rewards, ended)))
        if other is not None and step == 0:
            other.reset([1])
        elif other is not None:
            other.step(other.random_values(other_rng))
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
