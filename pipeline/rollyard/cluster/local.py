"""A Ray of the run's own, which listens on loopback and contacts nothing."""

import contextlib
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray

from rollyard.cluster.unused_parts import unused_parts_skipped
from rollyard.core.errors import RunError
from rollyard.core.scratch import Scratch
from rollyard.core.variables import NICENESS_VARIABLE, RAY_NO_TELEMETRY, variables_set

# Ray's sockets lie some 70 characters below its folder, and a socket's path holds about 104.
_LONGEST_TEMP_DIR = 18
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ATTEMPTS = 4
# The start-up timeouts that Ray lets us raise.
_START_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
}


@contextlib.contextmanager
def local_ray(
    cpus: int,
    worker_variables: Mapping[str, str],
    gpus: int | None = None,
    worker_hook: str | None = None,
    logs: Path | None = None,
) -> Iterator[None]:
    """Run Ray for the length of the block. `RAY_NO_TELEMETRY` must have been set before its import.

    The daemons get a private HOME. A Ray head asks the cloud metadata services where it runs
    unless a bootstrap file is there, and nothing else turns that off. Workers, which run the
    user's code, get the real HOME back. If Ray cannot start, its logs are copied to `logs`.
    """
    if not RAY_NO_TELEMETRY.items() <= os.environ.items():
        raise RuntimeError("RAY_NO_TELEMETRY must be set before Ray is imported")
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
    with Scratch("ry", parent) as home:
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        token = home / "auth_token"
        token.write_text(secrets.token_hex(32))
        while_running = {
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token),
        }
        for_workers = {
            "HOME": os.path.expanduser("~"),  # noqa: PTH111  (`Path.home` raises if there is none)
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
            **worker_variables,
        }
        # Ray would add 15 to its workers' niceness, and any other work would then starve a trial.
        tuning = _START_TIMEOUTS | {NICENESS_VARIABLE: "0"}
        tuning = {name: os.environ.get(name, value) for name, value in tuning.items()}
        while_starting = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            # Ray points this at its remote debugger. Naming it here restores it afterwards.
            "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", ""),
        }
        with variables_set(while_running | tuning), unused_parts_skipped():
            try:
                with variables_set(while_starting):
                    runtime_env = {
                        "env_vars": for_workers,
                        "worker_process_setup_hook": worker_hook,
                    }
                    _start(home, logs, num_cpus=cpus, num_gpus=gpus, runtime_env=runtime_env)
                yield
            finally:
                ray.shutdown()


def _start(home: Path, logs: Path | None, **settings: Any) -> None:
    """Start Ray in up to several attempts, since it gives its node a fixed 30 seconds."""
    before = set(psutil.Process().children(recursive=True))
    for _ in range(_ATTEMPTS):
        try:
            ray.init(address="local", include_dashboard=False, **settings)
            return
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
        ray.shutdown()
        for process in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    text = f"Ray did not start in {_ATTEMPTS} attempts: {reason}\nThe machine may be too busy."
    if logs is not None:
        for session in home.glob("ray/session_2*"):
            shutil.copytree(session / "logs", logs / session.name, dirs_exist_ok=True)
        text += f" Ray's logs are in {logs}"
    raise RunError(text)
