"""What a trial reserves, and how many trials fit on given machines."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rollyard.config.schema import Resources
from rollyard.core.errors import InputError

# Ray counts a GPU in this many parts.
_GPU_PARTS = 10_000


class Node(NamedTuple):
    cpus: float
    gpus: float = 0


def bundles(resources: Resources) -> list[dict[str, float]]:
    """A trial's placement group: its own process, then its env runners and any learners."""
    learner = {"CPU": resources.cpus, "GPU": resources.gpus}
    runners = [{"CPU": 1.0}] * resources.env_runners
    if resources.learners:
        return [{"CPU": 1.0}, *runners, *[learner] * resources.learners]
    return [learner, *runners]


def reserved_cpus(resources: Resources) -> int:
    return int(sum(bundle["CPU"] for bundle in bundles(resources)))


def trials_that_fit(resources: Resources, nodes: Sequence[Node]) -> int:
    """How many trials fit at once. A learner needs its CPUs on one node, its GPU on one card."""
    learners = 0
    for node in nodes:
        on_cards = math.inf
        if resources.gpus:
            on_cards = int(node.gpus) * (_GPU_PARTS // max(round(resources.gpus * _GPU_PARTS), 1))
        learners += int(min(node.cpus // resources.cpus, on_cards))
    cpus = sum(int(node.cpus) for node in nodes)
    return min(learners // max(resources.learners, 1), cpus // reserved_cpus(resources))


def shortfall(resources: Resources, nodes: Sequence[Node]) -> str:
    """A sentence that compares what one trial needs with what the nodes have."""
    needs = _amounts(Node(resources.cpus, resources.gpus), bool(resources.gpus))
    if resources.learners:
        needs = f"{needs} for each of {resources.learners} learners, 1 CPU"
    if resources.learners or resources.env_runners:
        needs = f"{reserved_cpus(resources)} CPUs: {needs} for itself"
    if resources.env_runners:
        needs += f", and 1 for each of {resources.env_runners} env runners"
    total = Node(sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))
    available = _amounts(total, bool(resources.gpus))
    if len(nodes) > 1:
        largest = max(nodes, key=lambda node: (bool(resources.gpus and node.gpus), node.cpus))
        has = _amounts(largest, bool(resources.gpus))
        available += f" on {len(nodes)} nodes, of which the most suitable has {has}"
    return f"a trial needs {needs}. Available: {available}."


def cannot_fit(resources: Resources, nodes: Sequence[Node]) -> InputError:
    lacks_gpu = resources.gpus and not any(node.gpus for node in nodes)
    least = {"cpus": 1, "env_runners": 0, "learners": 0}
    keys = [key for key in least if getattr(resources, key) > least[key]]
    fix = f"Lower {' or '.join(f'resources.{key}' for key in keys)}." if keys else "Add a node."
    if lacks_gpu:
        fix = "Set resources.gpus to 0."
    return InputError(f"resources: {shortfall(resources, nodes)} {fix}")


def local_cpus(resources: Resources, is_sweep: bool) -> int:
    """How many CPUs to give a Ray of our own, or an error if this machine has too few.

    Sampling and learning take turns, so the parts of a single run can share cores.
    """
    learning = resources.cpus * max(resources.learners, 1)
    needed = reserved_cpus(resources) if is_sweep else max(learning, resources.env_runners)
    if needed > cores():
        raise cannot_fit(resources.model_copy(update={"gpus": 0}), [Node(cores())])
    return cores() if is_sweep else reserved_cpus(resources)


def cores() -> int:
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):  # a container's quota; "max" where there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, max(quota // period, 1))
    return count


def _amounts(node: Node, with_gpus: bool) -> str:
    cpus = "1 CPU" if node.cpus == 1 else f"{node.cpus:g} CPUs"
    gpus = f"{node.gpus:g} GPU" if 0 < node.gpus <= 1 else f"{node.gpus:g} GPUs"
    return f"{cpus} and {gpus}" if with_gpus else cpus
