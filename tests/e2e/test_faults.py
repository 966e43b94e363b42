"""Runs that end badly, and stores that misbehave."""

import contextlib
import re
import socket
import subprocess

import mlflow
import pytest
import torch

import rollyard
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.launch.command import start_process
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.tracking.addresses import store_under
from rollyard.tracking.dashboard import serving
from rollyard.tracking.mlflow_store import open_client
from tests.e2e.command import PATIENCE, Command, assert_one_curve, curve, newest_run, wait_for
from tests.e2e.relay import Relay, free_port

pytestmark = pytest.mark.slow


def stored(run):
    client = mlflow.MlflowClient(run.manifest()["tracking_uri"])
    return client.get_run(run.mlflow_ids()["run_id"])


def test_an_env_that_raises_fails_the_run_with_its_own_traceback(tmp_path):
    config = "env_config={fault: my-own-token, at: 1000, token: my-own-token}"
    command = Command("train", "tests.known_envs:Faulty", config, "steps=5e4", cwd=tmp_path).finish(
        1
    )
    run = newest_run(tmp_path)
    assert "known_envs.py" in command.stderr
    assert "ZeroDivisionError: <hidden>" in command.stderr
    assert "site-packages" not in command.stderr
    assert "my-own-token" not in run.log_file.read_text()
    assert stored(run).info.status == "FAILED"
    assert rollyard.load_policy(run.path).env_steps > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there_exits_2(tmp_path):
    command = Command("train", "CartPole-v1", "resources.gpus=1", cwd=tmp_path).finish(2)
    assert re.search("needs 1 CPU and 1 GPU. Available: .* and 0 GPUs", command.stderr)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_policy_trained_on_a_gpu_loads_without_one(tmp_path):
    settings = ["resources.gpus=1", "resources.env_runners=2", "--json"]
    command = Command("train", "CartPole-v1", *settings, cwd=tmp_path).finish()
    assert "torch engine on cuda" in command.stderr
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    score = Command("evaluate", command.json()["run_dir"], "--json", cwd=tmp_path, variables=no_gpu)
    assert score.finish().json()["return_mean"] >= 475


def test_a_server_that_is_down_is_found_before_training_starts(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        uri = f"http://ann:s3cret-word@127.0.0.1:{unanswered.getsockname()[1]}"
        command = Command("train", "CartPole-v1", f"tracking_uri={uri}", cwd=tmp_path).finish(2)
    assert "cannot record a run in http://127.0.0.1" in command.stderr
    assert not any("local_trial" in line for line, _ in command.started.values())
    written = [file.read_text() for file in newest_run(tmp_path).path.iterdir()]
    assert "s3cret-word" not in "".join([command.stderr, *written])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The port of a real MLflow server, and a client that reads its database directly."""
    store, port = store_under(tmp_path_factory.mktemp("server")), free_port()
    client = open_client(store)
    with serving(store, port):
        yield port, client


def test_a_server_that_goes_away_costs_training_nothing_and_is_caught_up(server, tmp_path):
    (server_port, client), port = server, free_port()
    settings = [f"tracking_uri=http://127.0.0.1:{port}", "steps=1e9", "evaluation.every=2e4"]
    with Relay(server_port, port):
        command = Command("train", "CartPole-v1", *settings, cwd=tmp_path)
        run = newest_run(tmp_path)
        wait_for(run.mlflow_ids, "the run to be created")
    wait_for(lambda: "Cannot write to MLflow" in command.stderr, "the outage to be seen")
    points = len(curve(run.path))
    wait_for(lambda: len(curve(run.path)) > points + 1, "training to go on")
    with Relay(server_port, port):
        command.process.terminate()
        command.finish(143)
    history = client.get_metric_history(run.mlflow_ids()["run_id"], "train/return_mean")
    assert sorted((point.step, point.value) for point in history) == curve(run.path)
    assert command.stderr.count("Cannot write to MLflow") == 1


def test_a_server_that_hangs_to_the_end_is_left_and_a_slow_one_is_caught_up(server, tmp_path):
    port, client = server
    with Relay(port) as relay:
        settings = [f"tracking_uri=http://127.0.0.1:{relay.port}", "steps=40960", "--json"]
        command = Command("train", "CartPole-v1", *settings, cwd=tmp_path)
        run = newest_run(tmp_path)
        run_id = wait_for(run.mlflow_ids, "the run to be created")["run_id"]
        relay.delay = 1000
        command.finish()
        assert f"To catch up once the store is back: rollyard resume {run.path}" in command.stderr
        assert command.stderr.count("Cannot write to MLflow") <= 1
        assert (command.json()["env_steps"], command.survivors()) == (40_960, [])
        assert client.get_run(run_id).info.status == "RUNNING"
        relay.delay = 0.3
        assert rollyard.resume(run.path).mlflow_run_id == run_id
    assert client.get_run(run_id).info.status == "FINISHED"
    assert_one_curve(client, run_id, run, [step for step, _ in curve(run.path, "update/lr")])


def test_four_commands_can_make_one_new_store_at_once(tmp_path):
    experiment = resolve("CartPole-v1", keyword_layer({"storage": tmp_path})).experiment
    runs = [RunFolder.create(experiment, store_under(tmp_path)) for _ in range(4)]
    for run in runs:
        rows = [{"kind": "metrics", "step": step, "values": {"a": step}} for step in range(500)]
        journal.append(run.journal_file, *rows, {"kind": "end", "status": "FINISHED"})
    variables = {"MLFLOW_TRACKING_URI": store_under(tmp_path)}
    writers = [
        start_process("rollyard.tracking.writer", run, variables, 2, replies=True) for run in runs
    ]
    assert [writer.wait(PATIENCE) for writer in writers] == [None] * 4
    client = open_client(store_under(tmp_path))
    assert len(client.search_runs([runs[0].mlflow_ids()["experiment_id"]])) == 4
    for run in runs:
        assert len(client.get_metric_history(run.mlflow_ids()["run_id"], "a")) == 500


def test_a_full_disk_is_named_and_the_run_can_be_resumed(tmp_path):
    disk = tmp_path / "runs"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        command = Command("train", "CartPole-v1", "steps=2048000", cwd=tmp_path)
        run = newest_run(tmp_path)
        wait_for(lambda: run.checkpoints.files and run.mlflow_ids(), "a checkpoint")
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        command.finish(1)
        assert "Error: The disk is full" in command.stderr
        assert "Traceback" not in command.stderr
        assert (run.end()["status"], command.survivors()) == ("FAILED", [])
        (disk / "filler").unlink()
        assert rollyard.resume(run.path, progress=False).env_steps == 2_048_000
        client = mlflow.MlflowClient(run.manifest()["tracking_uri"])
        assert_one_curve(client, run.mlflow_ids()["run_id"], run, range(20_480, 2_048_001, 20_480))
        assert (stored(run).info.status, "error" in stored(run).data.tags) == ("FINISHED", False)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_slow_env_is_waited_for_and_a_hung_one_is_shown_and_restarted_only_so_often(tmp_path):
    # A batch takes twice the timeout, and no single step comes near it.
    settings = ["params={num_envs: 1, rollout_steps: 8}", "steps=800", "evaluation.every=8"]
    settings += ["evaluation.periodic_episodes=1", "evaluation.env_config={}"]
    settings += ["resources={step_timeout: 4, restarts: 1}", "env_config={slow: 8, hangs_at: 70}"]
    command = Command("train", "tests.sweep_envs:Sluggish", *settings, cwd=tmp_path).finish(1)
    run = newest_run(tmp_path)
    # Eight batches, and one in its second life, after the 60 steps that try restoring the env.
    assert [step for step, _ in curve(run.path, "update/lr")] == list(range(8, 73, 8))
    assert re.search(r"has not answered(.|\n)*sweep_envs.py(.|\n)*Event\(\).wait", command.stderr)
    assert "restarts from its last checkpoint (restart 1 of 1)" in command.stderr
    assert "The env is hung" in command.stderr
    assert stored(run).info.status == "FAILED"
    simulators = [line for line, _ in command.started.values() if line == "sleep 1000"]
    assert (len(simulators), command.survivors()) == (2, [])


def test_an_env_that_hangs_while_it_is_checked_is_shown_and_ends_with_its_simulator(tmp_path):
    settings = "resources.step_timeout=3", "env_config={hangs_at: 2, always: true}"
    command = Command("train", "tests.sweep_envs:Sluggish", *settings, cwd=tmp_path).finish(2)
    assert re.search(r"(?s)Event\(\).wait.*hung while it was being tried", command.stderr)
    assert command.survivors() == []


LINGERING = """
import os, threading, time
from pathlib import Path
from tests.known_envs import Counter

class Lingering(Counter):
    def __init__(self):
        super().__init__(3)
        assert os.environ["SIMULATORS"] == "/opt/sim:" + os.environ["PATH"]
        if os.getsid(0) == os.getpid():  # in the trial's process
            threading.Thread(target=time.sleep, args=(1000,)).start()

    def step(self, action):
        if os.getsid(0) == os.getppid() and Path("crash once").exists():  # in an env process
            Path("crash once").unlink()
            os._exit(1)
        return super().step(action)
"""


def test_a_lost_env_process_restarts_a_trial_whose_env_has_left_a_thread_running(tmp_path):
    (tmp_path / "lingering.py").write_text(LINGERING)
    (tmp_path / "crash once").touch()
    settings = ["steps=512", "resources={env_processes: 2, env_copies: any}", "--json"]
    settings.append("runtime_env.env_vars={SIMULATORS: '/opt/sim:${PATH}'}")
    command = Command("train", "lingering.py:Lingering", *settings, cwd=tmp_path).finish()
    assert "restarts from its last checkpoint (restart 1 of 3)" in command.stderr
    assert (command.json()["eval_return_mean"], command.survivors()) == (3, [])
