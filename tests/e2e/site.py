"""A team's machines, in a network namespace of their own: S3, PostgreSQL, MLflow and Ray nodes."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import boto3
import psutil
import pytest

from rollyard.core.variables import LOOPBACK_VARIABLE, NICENESS_VARIABLE
from tests.e2e.command import ROOT, wait_for

BIN = Path(sys.executable).parent
HEAD, BUCKET = "10.77.0.1", "team"
DASHBOARD, MLFLOW, S3 = (f"http://127.0.0.1:{port}" for port in (8265, 5000, 8333))
KEY, SECRET = "my-access-key", "my/secret+word"
_NEW_NETWORK = 0x40000000


@contextlib.contextmanager
def own_network():
    """For this thread, and for every process that it starts."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as before:
        if not shutil.which("ip") or libc.unshare(_NEW_NETWORK):
            pytest.skip("needs iproute2, and the right to make namespaces")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            for host in range(1, 10):
                subprocess.run(["ip", "addr", "add", f"10.77.0.{host}/32", "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), _NEW_NETWORK) == 0


def answers(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Site:
    """Workers see nothing under `private`, nor this repository's source."""

    def __init__(self, stack):
        self._stack = stack
        # Short, since Ray's sockets lie beneath it.
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="r", dir="/tmp")))
        self.root.chmod(0o755)
        self.private, self.workers = self.root / "p", []
        self.home = self.private / "home"
        self.home.mkdir(parents=True)
        # Without this file a head asks the cloud metadata services where it runs.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.variables = {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            LOOPBACK_VARIABLE: "1",
            NICENESS_VARIABLE: "0",  # or the tests beside this one would starve its workers
            "GLOO_SOCKET_IFNAME": "lo",
            "AWS_ENDPOINT_URL": S3,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def start(self, name, command, variables=None, **options):
        with (self.root / f"{name}.log").open("a") as log:
            process = psutil.Popen(
                list(map(str, command)),
                cwd=self.root,
                env=os.environ | self.variables | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **options,
            )
        self._stack.callback(kill_tree, process)
        return process

    def start_s3(self):
        if not (weed := shutil.which("weed")):
            pytest.skip("needs SeaweedFS (conda-forge: seaweedfs)")
        (folder := self.root / "s3").mkdir()
        login = {"accessKey": KEY, "secretKey": SECRET}
        identity = {"name": "team", "credentials": [login], "actions": ["Admin"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        options = ["-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
        options += ["-s3", f"-s3.config={folder}/keys.json", f"-dir={folder}", "-volume.max=32"]
        self.s3_server = self.start("s3", [weed, "server", *options])
        self.s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=S3, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def start_mlflow(self):
        import mlflow

        if not (found := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
            pytest.skip("needs PostgreSQL (Debian: postgresql)")
        (data := self.root / "pg").mkdir()
        shutil.chown(data, "postgres")
        initdb = [found[-1], "--no-sync", "-A", "trust", data]
        assert self.start("pg", initdb, user="postgres").wait() == 0
        server = [found[-1].with_name("postgres"), "-D", data, "-k", data, "-F", "-h", "127.0.0.1"]
        self.start("pg", server, user="postgres")
        ready = [found[-1].with_name("pg_isready"), "-qh", "127.0.0.1"]
        wait_for(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL")
        self.start(
            "mlflow",
            [BIN / "mlflow", "server", "--workers=1", f"--artifacts-destination=s3://{BUCKET}/art"],
            self.keys
            | {
                "MLFLOW_BACKEND_STORE_URI": "postgresql://postgres@127.0.0.1/postgres",
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            },
        )
        self.mlflow = mlflow.MlflowClient(MLFLOW, MLFLOW)

    def start_head(self):
        """The nodes' Python has Rollyard's dependencies, and not Rollyard."""
        venv.create(python := self.root / "python")
        self.packages = next(python.glob("lib/*/site-packages"))
        (self.packages / "dependencies.pth").write_text(site.getsitepackages()[0])
        options = ["--head", "--num-cpus=0", f"--temp-dir={self.private}/r"]
        self._start_node([], options, HEAD)
        wait_for(lambda: answers(8265), "Ray's dashboard")

    def add_worker(self, cpus):
        hide = 'for folder in "$1" "$2"; do mount -t tmpfs none "$folder"; done; shift 2; exec "$@"'
        hidden = [self.private, ROOT / "pipeline"]
        options = [f"--address={HEAD}:6379", f"--num-cpus={cpus}"]
        address = f"10.77.0.{len(self.workers) + 2}"
        prefix = ["unshare", "--mount", "sh", "-ec", hide, "sh", *hidden]
        self.workers.append(self._start_node(prefix, options, address))
        log = self.root / f"{address}.log"
        wait_for(lambda: "Ray runtime started" in log.read_text(), f"the node {address}")
        return self.workers[-1]

    def wait_until_up(self):
        wait_for(lambda: answers(8333), "S3")
        self.s3.create_bucket(Bucket=BUCKET)
        wait_for(lambda: answers(5000), "MLflow")

    def objects(self, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", []) if each["Size"]]

    def read(self, key):
        return self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def _start_node(self, prefix, options, address):
        first = 10_000 + 1000 * int(address.rpartition(".")[2])
        options += [f"--node-ip-address={address}", "--object-store-memory=200000000", "--block"]
        options += [f"--min-worker-port={first}", f"--max-worker-port={first + 999}"]
        options += [f"--dashboard-agent-listen-port={first + 10_000}"]
        python = self.root / "python/bin"
        command = [*prefix, python / "python", "-u", BIN / "ray", "start", *options]
        variables = {"HOME": str(self.home), "PATH": f"{python}:{os.environ['PATH']}"}
        return self.start(address, command, variables | {"RAY_health_check_period_ms": "1000"})
