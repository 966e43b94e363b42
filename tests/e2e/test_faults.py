"""Runs that end badly, and stores that misbehave."""

import re
import signal
import socket

import mlflow
import pytest
import torch

import rollyard
from rollyard.tracking.addresses import store_under
from rollyard.tracking.dashboard import choose_port, serving
from rollyard.tracking.mlflow_store import open_client
from tests.e2e.command import Command, curve, newest_run, wait_for

pytestmark = pytest.mark.slow


def stored(run):
    client = mlflow.MlflowClient(run.manifest()["tracking_uri"])
    return client.get_run(run.mlflow_ids()["run_id"])


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_an_interrupted_run_keeps_its_policy_and_leaves_no_process(sent, status, tmp_path):
    command = Command("train", "CartPole-v1", "steps=1e9", "evaluation.every=2e4", cwd=tmp_path)
    run = newest_run(tmp_path)
    wait_for(lambda: run.policy_dir.is_dir() and run.mlflow_ids(), "a first policy")
    command.observe()
    command.process.send_signal(sent)
    command.finish(status)
    if sent == signal.SIGKILL:
        wait_for(lambda: not command.survivors(), "the orphans to wind down")
    else:
        assert str(run.policy_dir) in command.stderr
    assert command.survivors() == []
    assert "Traceback" not in command.stderr
    assert stored(run).info.status == "KILLED"
    assert rollyard.evaluate(run.path, episodes=3).return_mean > 100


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


def test_a_server_that_is_down_is_found_before_ray_starts(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        uri = f"http://ann:s3cret-word@127.0.0.1:{unanswered.getsockname()[1]}"
        command = Command("train", "CartPole-v1", f"tracking_uri={uri}", cwd=tmp_path).finish(2)
    assert "cannot record a run in http://127.0.0.1" in command.stderr
    assert not any("sweep.driver" in line for line, _ in command.started.values())
    written = [file.read_text() for file in newest_run(tmp_path).path.iterdir()]
    assert "s3cret-word" not in "".join([command.stderr, *written])


def test_a_server_that_goes_away_costs_training_nothing_and_is_caught_up(tmp_path):
    store, port = store_under(tmp_path / "server"), choose_port(None)
    client = open_client(store)
    client.create_experiment("CartPole-v1", str(tmp_path / "artifacts"))
    settings = [f"tracking_uri=http://127.0.0.1:{port}", "steps=1e9", "evaluation.every=2e4"]
    with serving(store, port):
        command = Command("train", "CartPole-v1", *settings, cwd=tmp_path)
        run = newest_run(tmp_path)
        wait_for(run.mlflow_ids, "the run to be created")
    wait_for(lambda: "Cannot write to MLflow" in run.log_file.read_text(), "the outage to be seen")
    points = len(curve(run.path))
    wait_for(lambda: len(curve(run.path)) > points + 1, "training to go on")
    with serving(store, port):
        command.process.terminate()
        command.finish(143)
    history = client.get_metric_history(run.mlflow_ids()["run_id"], "train/return_mean")
    assert sorted((point.step, point.value) for point in history) == curve(run.path)
    assert run.log_file.read_text().count("Cannot write to MLflow") == 1
