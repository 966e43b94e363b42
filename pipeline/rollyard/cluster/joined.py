"""A Ray cluster that is already running, and whether it has room for a trial."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import ray

from rollyard.cluster.resources import Node, bundles, cannot_fit, shortfall, trials_that_fit
from rollyard.errors import InputError
from rollyard.experiment.schema import Resources
from rollyard.experiment.secrets import scrub

_START_FOLDER = "ROLLYARD_START_FOLDER"
# Ray sets this on the nodes that an autoscaler manages.
_AUTOSCALER_LABEL = "ray.io/node-group"


@contextlib.contextmanager
def joined_ray(address: str, worker_variables: Mapping[str, str]) -> Iterator[None]:
    """The nodes must see the same files as this process, at the same paths."""
    runtime_env = {
        "env_vars": {
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            **worker_variables,
            _START_FOLDER: str(Path.cwd()),
        },
        "worker_process_setup_hook": f"{__name__}.enter_start_folder",
    }
    try:
        ray.init(address=address, runtime_env=runtime_env)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            scrub(f"RAY_ADDRESS: cannot join the cluster at {address}: {error}")
            + "\nCorrect it, or unset it to run on this machine."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def enter_start_folder() -> None:
    """In each worker, so that an env's relative paths start where the command did."""
    with contextlib.suppress(OSError):
        os.chdir(os.environ[_START_FOLDER])


def can_grow() -> bool:
    return any(node["Labels"].get(_AUTOSCALER_LABEL) for node in ray.nodes())


def room_for_trials(resources: Resources, say: Callable[[str], None]) -> int:
    """How many trials fit at once. Where none does yet, an autoscaler is waited for."""
    if room := trials_that_fit(resources, _nodes()):
        return room
    if not can_grow():
        raise cannot_fit(resources, _nodes())
    say(
        f"Waiting for the autoscaler: {shortfall(resources, _nodes())} If none of its node types "
        "can provide that, stop with Ctrl-C."
    )
    request = ray.util.placement_group(bundles(resources))  # which is what the autoscaler acts on
    try:
        while not (room := trials_that_fit(resources, _nodes())):
            time.sleep(1)
    finally:
        ray.util.remove_placement_group(request)
    return room


def _nodes() -> list[Node]:
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Node(offer.get("CPU", 0), offer.get("GPU", 0)) for offer in offers]
