"""What a trial reserves, and whether this machine has it."""

import os

from rollyard.errors import InputError
from rollyard.experiment.schema import Resources


def bundles(resources: Resources) -> list[dict[str, float]]:
    """The trial's own process, then its env runners."""
    return [{"CPU": resources.cpus, "GPU": resources.gpus}, *[{"CPU": 1.0}] * resources.env_runners]


def reserved_cpus(resources: Resources) -> int:
    return int(sum(bundle["CPU"] for bundle in bundles(resources)))


def check_cores(resources: Resources) -> None:
    """Sampling and learning take turns, so on one machine the two can share cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for key in ("env_runners", "cpus"):
        if (needed := getattr(resources, key)) > (cores or 1):
            raise InputError(
                f"resources.{key}: this needs {needed} CPUs, and {cores} are available. Lower it."
            )


def check_gpus(resources: Resources, available: float) -> None:
    if resources.gpus > available:
        raise InputError(
            f"resources.gpus: this needs {resources.gpus:g} GPU, and Ray finds {available:g} on "
            "this machine. Set it to 0."
        )
