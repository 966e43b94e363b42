"""A Ray cluster that is already running, whether it can grow, and its room for trials."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import ray

from rollyard.cluster.driver_disk import serving_disk
from rollyard.cluster.resources import Node, bundles, cannot_fit, shortfall, trials_that_fit
from rollyard.cluster.shipping import INSTALL_TIMEOUT, shipment
from rollyard.cluster.variables import users_part
from rollyard.config.places import JOB_VARIABLE, START_FOLDER_VARIABLE, is_job
from rollyard.config.schema import Resources
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError

# Renting a machine and installing torch on it takes about half of this.
NODE_PATIENCE_SECONDS = 30 * 60

# KubeRay sets this on every node, with or without an autoscaler. `ray up` may not.
_NODE_GROUP_LABEL = "ray.io/node-group"
_HEAD = "node:__internal_head__"


@contextlib.contextmanager
def joined_ray(
    address: str,
    worker_variables: Mapping[str, str],
    worker_hook: str,
    packages: Sequence[str],
    storage: Path,
) -> Iterator[None]:
    """Join the cluster for the length of the block. Outside a job, also send it the code."""
    job_env = json.loads(os.environ.get(JOB_VARIABLE, "{}")).get("runtime_env", {})
    runtime_env: dict[str, Any] = {"env_vars": dict(worker_variables)}
    if "worker_process_setup_hook" not in job_env:
        runtime_env["worker_process_setup_hook"] = worker_hook
    if packages and "conda" not in job_env:
        tool = "uv" if "uv" in job_env else "pip"
        given = job_env.get(tool, {"packages": []})
        wanted = list(dict.fromkeys([*given["packages"], *packages]))
        runtime_env[tool] = given | {"packages": wanted}
        runtime_env["config"] = INSTALL_TIMEOUT
    if "working_dir" not in job_env:
        # Ray puts the code that is sent before these on the import path.
        runtime_env["env_vars"].setdefault("PYTHONPATH", users_part(sys.path))
        if is_job():  # its code is in the nodes' image, or on a disk that they share
            runtime_env["env_vars"][START_FOLDER_VARIABLE] = str(Path.cwd())
    with contextlib.ExitStack() as until_sent:
        if not is_job():
            runtime_env |= until_sent.enter_context(shipment(storage))
        try:
            ray.init(address=address, runtime_env=runtime_env)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(
                scrub(f"RAY_ADDRESS: cannot join the cluster at {address}: {error}")
                + "\nCorrect it, or unset it to run on this machine."
            ) from None
    try:
        with serving_disk():
            yield
    finally:
        ray.shutdown()


def room_on_a_node(resources: Resources) -> int:
    """How many more trials fit if a node like the most suitable one is added."""
    return max(1, *(trials_that_fit(resources, [node]) for node in _nodes()))


def room_for_trials(
    resources: Resources,
    can_grow: bool,
    say: Callable[[str], None],
    patience: float = NODE_PATIENCE_SECONDS,
) -> int:
    """How many trials fit at once. Where none does yet, an autoscaler is waited for."""
    if room := trials_that_fit(resources, _nodes()):
        return room
    if not can_grow:
        raise cannot_fit(resources, _nodes())
    say(
        f"Waiting for the autoscaler: {shortfall(resources, _nodes())} It has "
        f"{patience / 60:.0f} minutes to provide that."
    )
    request = ray.util.placement_group(bundles(resources))  # which is what the autoscaler acts on
    deadline = time.monotonic() + patience
    try:
        while not (room := trials_that_fit(resources, _nodes())):
            if time.monotonic() > deadline:
                raise InputError(
                    f"resources: the autoscaler has added no node that fits: "
                    f"{shortfall(resources, _nodes())} `ray status` shows its node types and "
                    "any failure to launch one."
                )
            time.sleep(1)
    finally:
        ray.util.remove_placement_group(request)
    return room


def _nodes() -> list[Node]:
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Node(offer.get("CPU", 0), offer.get("GPU", 0)) for offer in offers]


def has_autoscaler() -> bool:
    list_commands = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_commands_on_this_node)
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    has_groups = any(node["Labels"].get(_NODE_GROUP_LABEL) for node in ray.nodes())
    return shows_autoscaler(ray.get(list_commands.remote()), port, has_groups)


def shows_autoscaler(commands: Sequence[Sequence[str]], port: str, has_groups: bool) -> bool:
    """Whether the commands that run on the head, whose own port is `port`, show an autoscaler.

    Every head runs a monitor, which only reports unless it is given a config. KubeRay leaves it
    out where it runs an autoscaler, since that is in another container.
    """
    for words in commands:
        is_monitor = any("autoscaler" in word and word.endswith("monitor.py") for word in words)
        is_ours = any(w.startswith("--gcs-address=") and w.endswith(f":{port}") for w in words)
        if is_monitor and is_ours:
            return any(word.startswith("--autoscaling-config") for word in words)
    return has_groups


def _commands_on_this_node() -> list[list[str]]:
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return [words for words in commands if any(word.endswith("monitor.py") for word in words)]
