"""Sweeps on a cluster that is already running. Its GPU is only declared."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.e2e.command import ROOT, Command, wait_for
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
def test_placement_refusal_and_waiting_for_an_autoscaler(cluster, tmp_path):
    add_node, variables = cluster
    add_node("gpu", num_cpus=1, num_gpus=1)
    add_node("cpu", num_cpus=1)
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
    assert list(nodes.values()) == ["gpu", "cpu"]  # the trial with its learner, then the runner

    add_node("managed", {"ray.io/node-group": "head"}, num_cpus=0)
    waiting = tune("resources={cpus: 2, env_runners: 1}")
    wait_for(lambda: "Waiting for the autoscaler: a trial needs 3 CPUs" in waiting.stderr, "a word")
    add_node("large", num_cpus=2)
    waiting.finish()
    threads = {entry["pid"]: entry["threads"] for entry in read_diary(tmp_path / "diary")}
    assert list(threads.values())[:2] == [min(2, os.cpu_count()), 1]
