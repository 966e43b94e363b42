"""Whether an algorithm can learn a given env on this machine, and if not, which can."""

import contextlib
import resource
from pathlib import Path

import psutil

from rollyard.config.registry import ALGORITHMS
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch
from rollyard.tasks.single_agent.spec import EnvAlgorithmSpec


def require_fit(experiment: Experiment, envs: EnvBatch) -> list[str]:
    """`envs` is a plain batch that has taken a step. Returns notices."""
    spec = env_spec_of(experiment)
    if reason := spec.why_it_cannot_learn(experiment, envs):
        fitting = [
            other
            for other in ALGORITHMS.values()
            if isinstance(other, EnvAlgorithmSpec)
            and not other.why_it_cannot_learn(experiment, envs)
        ]
        text = ", ".join(other.name for other in fitting if not other.needs_dataset)
        if offline := [other.name for other in fitting if other.needs_dataset]:
            text += f"; and with a dataset, {', '.join(offline)}"
        raise InputError(f"algorithm: {spec.name} {reason}. These fit this env: {text}.")
    return spec.check_on(experiment, envs)


def env_spec_of(experiment: Experiment) -> EnvAlgorithmSpec:
    if not isinstance(experiment.spec, EnvAlgorithmSpec):
        raise InputError(
            f"algorithm: {experiment.algorithm} is not for an env with one agent. Leave it out."
        )
    return experiment.spec


def require_memory(experiment: Experiment, envs: EnvBatch) -> None:
    require_room_for(env_spec_of(experiment).memory_needs(experiment, envs))


def require_room_for(needs: dict[str, int]) -> None:
    """The sizes are lower bounds, so nothing that could run is refused."""
    if (total := sum(needs.values())) > (limit := memory_limit()):
        keys, largest = max(needs.items(), key=lambda entry: entry[1])
        raise InputError(
            f"{keys}: this takes at least {largest / 2**30:,.1f} GiB of memory, and the run "
            f"{total / 2**30:,.1f} GiB in all, where {limit / 2**30:,.1f} GiB can be had. Make it "
            "smaller, or use a larger machine."
        )


def memory_limit() -> int:
    """The machine's, or a container's or a `ulimit`'s if that is less."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError, ValueError):  # "max" where there is none
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
