"""Whether a running cluster can add nodes. Ray has no call that says so."""

from collections.abc import Sequence

import psutil
import ray

# KubeRay sets this on every node, with or without an autoscaler. `ray up` may not.
_NODE_GROUP_LABEL = "ray.io/node-group"
_HEAD = "node:__internal_head__"


def has_autoscaler() -> bool:
    look = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_commands_on_this_node)
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    has_groups = any(node["Labels"].get(_NODE_GROUP_LABEL) for node in ray.nodes())
    return shows_autoscaler(ray.get(look.remote()), port, has_groups)


def shows_autoscaler(commands: Sequence[Sequence[str]], port: str, has_groups: bool) -> bool:
    """From the commands that run on the head, whose own port is `port`.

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
