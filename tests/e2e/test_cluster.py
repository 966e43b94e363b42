"""Sweeps on a cluster that is already running. Its GPU is only declared."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

from rollyard.core.variables import NICENESS_VARIABLE
from tests.e2e.command import ROOT, Command, wait_for
from tests.e2e.relay import free_port
from tests.sweep_envs import read_diary

pytestmark = pytest.mark.slow

TINY = [
    "tests.sweep_envs:Risky",
    "env_config.table=scale.csv",
    "steps=256",
    "evaluation.episodes=2",
    "search={trials: 1, finalist_seeds: 0, confirm_seeds: 0}",
]


@pytest.fixture
def cluster():
    """Gives a function that adds a node, and the variables that a command joins with."""
    with tempfile.TemporaryDirectory(prefix="ry", dir="/tmp") as home:
        # Without this file a head asks the cloud metadata services where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "token"}
        with subprocess.Popen(
            [sys.executable, "-m", "tests.e2e.small_cluster"],
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as nodes:

            def add_node(name, labels=None, **resources):
                arguments = {"labels": {"name": name} | (labels or {})} | resources
                print(json.dumps(arguments), file=nodes.stdin, flush=True)
                variables["RAY_ADDRESS"] = nodes.stdout.readline().strip()

            yield add_node, variables


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that is only declared")
def test_placement_and_refusal(cluster, tmp_path):
    add_node, variables = cluster
    add_node("gpu", num_cpus=1, num_gpus=1)
    add_node("cpu", {"ray.io/node-group": "fixed"}, num_cpus=1)  # as KubeRay labels any node
    (tmp_path / "scale.csv").write_text("2")

    def tune(*settings):
        (tmp_path / "diary").unlink(missing_ok=True)
        return Command(
            "tune",
            *TINY,
            f"env_config.diary={tmp_path}/diary",
            *settings,
            cwd=tmp_path,
            variables=variables,
        )

    refused = tune("resources.cpus=2").finish(2)
    assert "needs 2 CPUs. Available: 2 CPUs on 2 nodes, of which the most" in refused.stderr

    # The learner finds that its GPU is not real, so the only trial fails.
    placed = tune("resources={gpus: 0.5, env_runners: 1}").finish(1)
    assert "Install a CUDA build" in placed.stderr
    nodes = {entry["pid"]: entry["node"] for entry in read_diary(tmp_path / "diary")}
    assert list(nodes.values()) == ["gpu"]  # the trial, which then starts no runner

    add_node("large", num_cpus=2)
    tune("resources={cpus: 2, env_runners: 1}").finish()
    threads = {entry["pid"]: entry["threads"] for entry in read_diary(tmp_path / "diary")}
    assert list(threads.values())[:2] == [min(2, os.cpu_count()), 1]
    nodes = {entry["pid"]: entry["node"] for entry in read_diary(tmp_path / "diary")}
    trial, runner, *_ = nodes.values()
    assert (trial, runner) in (("large", "cpu"), ("large", "gpu"))


@pytest.fixture
def growing_cluster():
    """Ray's own autoscaler, whose nodes of 2 CPUs start on this machine. Its head has no CPU."""
    address = f"127.0.0.1:{(port := free_port())}"
    node = {"node_config": {}, "resources": {"CPU": 2, "object_store_memory": 2**27}}
    config = {
        "cluster_name": "test",
        "provider": {"type": "fake_multinode", "use_node_id_as_ip": True, "gcs_address": address},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"node_config": {}, "resources": {"CPU": 0}, "max_workers": 0},
            "worker": node | {"min_workers": 0, "max_workers": 1},
        },
        "max_workers": 1,
        "idle_timeout_minutes": 10,
    }
    config["provider"] |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    config |= {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    commands = ("initialization", "setup", "head_setup", "worker_setup", "worker_start_ray")
    config |= {f"{name}_commands": [] for name in commands}
    with tempfile.TemporaryDirectory(prefix="ry", dir="/tmp", ignore_cleanup_errors=True) as home:
        (file := Path(home, "ray_bootstrap_config.yaml")).write_text(json.dumps(config))
        variables = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "disabled"}
        variables |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "0"}
        variables[NICENESS_VARIABLE] = "0"
        start = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        start += [f"--port={port}", "--num-cpus=0", "--include-dashboard=false"]
        start += [f"--autoscaling-config={file}", f"--object-store-memory={2**27}"]
        head = Command(*start[1:], cwd=home, program=start[:1], variables=variables)
        try:
            wait_for(lambda: "Ray runtime started" in head.stdout, "the head")
            yield variables | {"RAY_ADDRESS": address}
        finally:
            for process in (*head.process.children(recursive=True), head.process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


TOO_LARGE = """
import ray
from rollyard.cluster.joined import room_for_trials
from rollyard.config.schema import Resources
ray.init()
room_for_trials(Resources(cpus=3), True, print, patience=2)
"""


def test_an_autoscaler_is_waited_for_but_not_for_ever(growing_cluster, tmp_path):
    (tmp_path / "scale.csv").write_text("2")
    options = {"cwd": tmp_path, "variables": growing_cluster}
    command = Command("tune", *TINY, **options).finish()
    assert "Waiting for the autoscaler: a trial needs 1 CPU" in command.stderr
    refused = Command("-c", TOO_LARGE, program=[sys.executable], **options).finish(1)
    assert "the autoscaler has added no node that fits: a trial needs 3 CPUs" in refused.stderr
