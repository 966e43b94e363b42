"""Serving MLflow's dashboard on the store that runs went to."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rollyard.config.places import default_storage, is_address, local_storage
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError, RunError
from rollyard.core.scratch import Scratch
from rollyard.core.variables import MLFLOW_NO_TELEMETRY
from rollyard.storage.run_folder import RunFolder, runs_under
from rollyard.tracking.addresses import DEFAULT_PORT, sqlite_file, store_of
from rollyard.tracking.relocation import follow_artifacts

_START_SECONDS = 180


def find_store(location: Path | str | None) -> tuple[str, RunFolder]:
    """The store of a run, or of the newest run in a folder, and that run."""
    folder = local_storage(str(location or default_storage()))
    run = RunFolder.at(str(location)) if is_address(location) else RunFolder(folder)
    if not run.manifest_file.is_file():
        runs = [run for run in runs_under(folder) if run.mlflow_ids()]
        if not runs:
            raise InputError(
                f"There is no run in {folder.resolve()}. Give the folder of a run, or of the "
                "storage that holds runs: rollyard dashboard FOLDER"
            )
        run = runs[-1]
    uri = store_of(run)
    if (file := sqlite_file(uri)) and not file.is_file():
        raise InputError(
            f"The MLflow store of this run, {run.manifest()['tracking_uri']}, is not here. "
            f"{run.resume_command} makes a new one from the run's folder."
        )
    return uri, run


def choose_port(asked: int | None) -> int:
    for port in [asked] if asked else [DEFAULT_PORT, 0]:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"Port {asked} is not free. Choose another, or leave --port out.")


@contextlib.contextmanager
def serving(uri: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """An MLflow server on loopback, from when it answers until the block is left."""
    variables = MLFLOW_NO_TELEMETRY | {
        "MLFLOW_BACKEND_STORE_URI": uri,  # an argument would show its password to `ps`
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    if file := sqlite_file(uri):
        follow_artifacts(file)
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    with Scratch() as scratch, tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | variables,
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    output = scrub(log.read().decode(errors="replace"))[-2000:]
                    raise RunError(f"MLflow's server did not start:\n{output}")
                time.sleep(0.2)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def _answers(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as link:
        link.sendall(b"GET /health HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        return b" 200 " in link.recv(64)
    return False
