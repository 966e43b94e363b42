"""The real command, in the situations that once gave a wrong result with exit status 0."""

import contextlib
import http.server
import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import venv
from importlib.metadata import distribution
from pathlib import Path

import mlflow
import psutil
import pytest
import requests
from gymnasium.spaces import Discrete
from packaging.requirements import Requirement

import rollyard
from rollyard.core.variables import variables_set
from rollyard.storage.run_folder import RunFolder
from rollyard.tracking.addresses import store_under
from rollyard.tracking.dashboard import serving
from rollyard.tracking.mlflow_model import save_model
from rollyard.tracking.mlflow_store import open_client
from rollyard.tracking.writer import follow
from tests.e2e.command import Command, newest_run, wait_for
from tests.e2e.conftest import ONE_ACTOR
from tests.e2e.relay import free_port
from tests.unit.test_onnx import untrained

pytestmark = pytest.mark.slow

LEVERS = """
import os

import gymnasium

import payouts


class Levers(gymnasium.Env):
    # It pays for pulling the other lever than last time, which only a sampling policy can do.
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self):
        os.chdir("engine")

    def reset(self, *, seed=None, options=None):
        self.pulled = []
        return 0, {}

    def step(self, action):
        reward = payouts.PRIZE * (self.pulled[-1:] == [1 - action])
        self.pulled.append(action)
        return 0, reward, False, len(self.pulled) == 10, {}


def by_turns(env):
    return len(env.pulled) % 2
"""
SMALL = ["params={num_envs: 4, rollout_steps: 40}", "evaluation.episodes=20"]
SEARCH = (
    "search={method: grid, space: {params.lr: {choice: [1e-3, 2e-3]}}, finalists: 1, "
    "finalist_seeds: 0, confirm_seeds: 5}"
)


def write_project(folder):
    (folder / "engine").mkdir(parents=True)
    (folder / "levers.py").write_text(LEVERS)
    (folder / "payouts.py").write_text("PRIZE = 1")
    return folder


@pytest.fixture(scope="module")
def tuned_while_edited(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("levers") / "project")
    settings = [*SMALL, SEARCH, ONE_ACTOR, "steps=640", "evaluation.baseline=levers.py:by_turns"]
    command = Command("tune", "levers.py:Levers", *settings, "--json", cwd=folder)
    wait_for(lambda: "Run folder" in command.stderr, "the start")
    (folder / "payouts.py").write_text("PRIZE = 100")
    command.finish()
    (folder / "payouts.py").write_text("PRIZE = 1")
    return folder, command


def test_an_edit_during_a_sweep_changes_nothing_and_the_env_moves_nothing(tuned_while_edited):
    folder, command = tuned_while_edited
    scores = [record.score for record in newest_run(folder).trial_records()]
    assert len(scores) >= 7
    assert all(3 < score < 6 for score in scores)
    assert list((folder / "engine").iterdir()) == []
    assert command.json()["tracking_uri"] == f"sqlite:///{folder}/runs/mlflow.db"


def test_a_sweep_shows_its_winner_beside_the_baseline(tuned_while_edited):
    _, command = tuned_while_edited
    result = command.json()
    over = result["over_baseline"]
    assert (over["baseline"]["iqm"], over["verdict"]) == (9, "worse")
    assert "Over their seeds, these settings are worse than the baseline." in result["warnings"]
    assert "Baseline 9  (on the same episodes" in command.stderr
    assert "<th>Baseline</th><td>9  (on the same" in Path(result["report"]).read_text()
    assert "Actions  sampled" in command.stderr


def test_the_printed_model_is_evaluated_in_either_way_to_act(tuned_while_edited):
    folder, command = tuned_while_edited
    address = command.json()["model_uri"]
    assert f"Model    {address}\n" in command.stderr
    sampled, greedy = (
        Command("evaluate", address, *flag, "--json", cwd=folder).finish().json()
        for flag in ([], ["--greedy"])
    )
    assert (sampled["sampled"], greedy["sampled"], greedy["return_mean"]) == (True, False, 0)
    assert 3 < sampled["return_mean"] < 6
    assert not (folder / "mlflow.db").exists()


def python_with_only(requirements, folder):
    """A new virtual environment that has links to just these packages and what they need."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    waiting, seen = list(map(Requirement, requirements)), set()
    for wanted in waiting:
        package = distribution(wanted.name)
        assert package.version in wanted.specifier
        if (key := (package.name, *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
        waiting += [
            each
            for each in map(Requirement, package.requires or [])
            if not each.marker
            or any(each.marker.evaluate({"extra": x}) for x in {"", *wanted.extras})
        ]
    return folder / "bin/python"


PREDICT = """
import importlib.util, json, sys, mlflow
assert importlib.util.find_spec("rollyard") is None and importlib.util.find_spec("ray") is None
model = mlflow.pyfunc.load_model(sys.argv[1])
ways = {"seed": 1}, {"seed": 1}, {"sample": False}
print(json.dumps([model.predict([0] * 50, params).tolist() for params in ways]))
"""


@pytest.mark.parametrize("kind", ["mlp", "custom"])
def test_a_model_predicts_where_only_its_requirements_are(kind, tuned_while_edited, tmp_path):
    _, command = tuned_while_edited
    result, folder = command.json(), tmp_path / "model"
    if kind == "mlp":
        with variables_set({"MLFLOW_TRACKING_URI": result["tracking_uri"]}):
            mlflow.artifacts.download_artifacts(result["model_uri"], dst_path=folder)
    else:
        (tmp_path / "lookup.py").write_text(
            "import torch\ndef make(): return torch.nn.Embedding(1, 4)"
        )
        policy = untrained(Discrete(1), Discrete(2), custom=f"{tmp_path}/lookup.py:make")
        policy.with_sampling(sampled=True).save(tmp_path / "policy")
        save_model(tmp_path / "policy", folder)
        (tmp_path / "lookup.py").unlink()
    requirements = (folder / "requirements.txt").read_text().split()
    assert ("torch" in " ".join(requirements)) == (kind == "custom")
    python = python_with_only(requirements, tmp_path / "venv")
    printed = subprocess.check_output([python, "-I", "-c", PREDICT, folder], cwd=tmp_path)
    first, again, greedy = json.loads(printed)
    assert (first == again, set(first), len(set(greedy))) == (True, {0, 1}, 1)
    assert mlflow.models.Model.load(folder).signature.outputs.inputs[0].shape == (-1,)


def test_a_run_whose_folder_is_renamed_stops_and_is_resumed_there_after_an_edit(tmp_path):
    folder = write_project(tmp_path / "project")
    settings = [*SMALL, "steps=1e9", "evaluation.every=1600", "target_return=100"]
    command = Command("train", "levers.py:Levers", *settings, cwd=folder)
    run = newest_run(folder)
    wait_for(lambda: run.checkpoints.files and run.mlflow_ids(), "a checkpoint")
    renamed = run.path.rename(run.path.with_name("renamed"))
    command.finish(1)
    assert "was renamed, moved or deleted while the run was going" in command.stderr
    assert ("Traceback" in command.stderr, run.path.exists()) == (False, False)

    (folder / "payouts.py").write_text("PRIZE = 100")
    resumed = Command("resume", renamed, "--json", cwd=tmp_path).finish()
    assert "Note: payouts.py changed after the run began" in resumed.stderr
    assert resumed.json()["eval_return_mean"] > 300
    assert resumed.json()["warnings"][-1].startswith("payouts.py changed before a resume")


def test_a_class_that_was_changed_in_python_is_trained_as_it_is(tmp_path):
    script = (
        "import levers, rollyard; levers.payouts.PRIZE = -5; "
        "print(rollyard.train(levers.Levers, steps=16).score.random_return_mean)"
    )
    folder = write_project(tmp_path / "project")
    command = Command("-c", script, cwd=folder, program=[sys.executable]).finish()
    assert float(command.stdout) == pytest.approx(-5 * 4.5, abs=3)


@pytest.mark.parametrize("how", ["exit", "segfault"])
def test_an_env_that_ends_its_process_exits_2(how, tmp_path):
    for name in ("check", "train"):
        command = Command(name, "tests.simulators:Ending", f"env_config.how={how}", cwd=tmp_path)
        assert "tests.simulators:Ending" in command.finish(2).stderr
        assert "simulators.py" in command.stderr


START_RAY = """
import sys, ray
from pathlib import Path
from rollyard.cluster.local import local_ray
with local_ray(1, {}, logs=Path(sys.argv[1])):
    print(ray.get(ray.remote(lambda: 42).remote()))
"""


def test_ray_is_started_again_if_its_node_does_not_come_up_in_time(tmp_path):
    command = Command("-c", START_RAY, tmp_path, cwd=tmp_path, program=[sys.executable])

    def first_raylet():
        with contextlib.suppress(psutil.NoSuchProcess):
            return next((p for p in command.process.children() if p.name() == "raylet"), None)

    while not (raylet := first_raylet()):
        assert command.process.poll() is None
    raylet.send_signal(signal.SIGSTOP)
    assert command.finish().stdout.split()[-1] == "42"
    assert (command.survivors(), list(tmp_path.iterdir())) == ([], [])


def test_a_ray_that_never_starts_leaves_its_logs(tmp_path):
    no_time = {"RAY_gcs_server_port_wait_time_s": "0"}
    command = Command(
        "-c", START_RAY, tmp_path, cwd=tmp_path, program=[sys.executable], variables=no_time
    )
    assert "RunError: Ray did not start in 4 attempts" in command.finish(1).stderr
    assert len(list(tmp_path.glob("session_*"))) == 4
    assert list(tmp_path.glob("session_*/gcs_server.out"))


class WithoutLoggedModels(http.server.BaseHTTPRequestHandler):
    """Passes requests on to a real server, apart from those that MLflow 2 has no route for."""

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content = 404, b"<title>404 Not Found</title>"
        if not re.search("logged-models|runs/outputs", self.path):
            address = f"http://127.0.0.1:{self.server.target}{self.path}"
            reply = requests.request(self.command, address, data=body, headers=dict(self.headers))
            status, content = reply.status_code, reply.content
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = forward


def test_a_server_without_logged_models_gets_a_finished_run_and_a_model(
    tuned_while_edited, tmp_path
):
    run = RunFolder(shutil.copytree(newest_run(tuned_while_edited[0]).path, tmp_path / "runs/a/b"))
    run.record(model_uri=None)
    store = store_under(tmp_path / "server")
    (client := open_client(store)).create_experiment("Levers", str(tmp_path / "artifacts"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), WithoutLoggedModels) as old:
        old.target, uri = free_port(), f"http://127.0.0.1:{old.server_port}"
        threading.Thread(target=old.serve_forever, daemon=True).start()
        with serving(store, old.target), variables_set({"MLFLOW_TRACKING_URI": uri}):
            follow(run, uri, threading.Event())
            assert rollyard.load_policy(run.manifest()["model_uri"]).sampled
        old.shutdown()
    assert client.get_run(run.mlflow_ids()["run_id"]).info.status == "FINISHED"
