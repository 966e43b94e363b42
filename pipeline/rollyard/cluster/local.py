"""A Ray of the run's own, which listens on loopback and contacts nothing."""

import contextlib
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import ray

from rollyard.offline import RAY_OFFLINE
from rollyard.variables import variables_set

# Ray's sockets lie some 70 characters below its folder, and a socket's path holds about 104.
_LONGEST_TEMP_DIR = 18
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextlib.contextmanager
def local_ray(
    cpus: int,
    worker_variables: Mapping[str, str],
    gpus: int | None = None,
    worker_hook: str | None = None,
) -> Iterator[None]:
    """Run Ray for the length of the block. `RAY_OFFLINE` must have been set before its import.

    The daemons get a private HOME. A Ray head asks the cloud metadata services where it runs
    unless a bootstrap file is there, and nothing else turns that off. Workers, which run the
    user's code, get the real HOME back.
    """
    if not RAY_OFFLINE.items() <= os.environ.items():
        raise RuntimeError("rollyard.offline.RAY_OFFLINE must be set before Ray is imported")
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ry", dir=parent, ignore_cleanup_errors=True) as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        token = Path(home) / "auth_token"
        token.write_text(secrets.token_hex(32))
        lasting = {"RAY_TMPDIR": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token)}
        for_workers = {
            "HOME": str(Path.home()),
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            **worker_variables,
        }
        with variables_set(lasting):
            try:
                with variables_set({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
                    ray.init(
                        address="local",
                        num_cpus=cpus,
                        num_gpus=gpus,
                        include_dashboard=False,
                        runtime_env={
                            "env_vars": for_workers,
                            "worker_process_setup_hook": worker_hook,
                        },
                    )
                yield
            finally:
                ray.shutdown()
