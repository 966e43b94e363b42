"""Refusing settings that cannot fit into this machine's memory, before anything is allocated."""

import contextlib
import resource
from itertools import pairwise
from pathlib import Path

import psutil

from rollyard.environment.batch import EnvBatch
from rollyard.errors import InputError
from rollyard.experiment.params import ReplayParams, RolloutParams
from rollyard.experiment.schema import Experiment

_FLOAT = 4  # bytes


def require_memory(experiment: Experiment, envs: EnvBatch) -> None:
    """The sizes are lower bounds, so nothing that could run is refused."""
    needs = _needs(experiment, envs)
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


def _needs(experiment: Experiment, envs: EnvBatch) -> dict[str, int]:
    """Bytes, by the settings that decide them."""
    params, policy, encoder = experiment.params, experiment.policy, envs.encoder
    observation = _FLOAT * encoder.num_features + encoder.num_pixels
    needs = {}
    if experiment.family in ("own", "stock", "offline"):
        inputs = 0 if policy.custom else policy.frames * encoder.num_features
        sizes = [inputs, *policy.hidden, envs.decoder.num_outputs]
        weights = sum(before * after for before, after in pairwise(sizes))
        networks = 1 if experiment.algorithm in ("bc", "dqn") else 2  # an actor and a critic
        # The weights, their gradients and Adam's two moments, unless those are on a GPU.
        copies = 1 if experiment.resources.gpus else 4
        needs["policy.hidden"] = _FLOAT * weights * networks * copies
    if isinstance(params, ReplayParams):
        needs["params.buffer_size"] = 2 * observation * min(params.buffer_size, experiment.steps)
    elif isinstance(params, RolloutParams):
        rows = min(params.batch_size, experiment.steps)
        needs["params.num_envs and params.rollout_steps"] = observation * policy.frames * rows
    return needs
