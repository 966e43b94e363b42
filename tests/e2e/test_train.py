"""One default run, looked at from every side."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import mlflow
import pytest

import rollyard
from rollyard.core.variables import MLFLOW_NO_TELEMETRY
from tests.e2e.command import ROOT, Command, curve

PLAY = """
import sys, gymnasium, rollyard
policy, env, total = rollyard.load_policy(sys.argv[1]), gymnasium.make("CartPole-v1"), 0
for seed in range(20):
    (observation, _), done = env.reset(seed=seed), False
    policy.reset()
    while not done:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        total, done = total + reward, terminated or truncated
assert not {"ray", "mlflow", "torch"} & sys.modules.keys()
print(total / 20)
"""


@pytest.fixture(scope="module")
def result(cart_pole):
    return cart_pole.json()


@pytest.fixture(scope="module")
def client(result):
    return mlflow.MlflowClient(result["tracking_uri"])


def test_the_policy_balances_gymnasiums_pole_in_a_fresh_process(result, tmp_path):
    assert (
        float(
            subprocess.check_output(
                [sys.executable, "-c", PLAY, result["policy_dir"]], cwd=tmp_path
            )
        )
        >= 475
    )


def test_the_json_answer(result, project):
    low, high = result["eval_return_ci95"]
    assert 475 <= low <= result["eval_return_mean"] <= high
    assert result["env_steps"] == 100_000
    assert result["steps_per_second"] == curve(result["run_dir"], "speed/steps_per_second")[-1][1]
    assert Path(result["run_dir"]).parent == project / "runs/CartPole-v1"
    assert result["tracking_uri"] == f"sqlite:///{project}/runs/mlflow.db"


def test_the_terminal_gets_a_few_plain_lines(cart_pole, result):
    text = cart_pole.stderr
    assert len(text.splitlines()) < 30
    assert not re.search(r"\x1b|\r|INFO|WARNING|Warning|pid=", text)
    assert "compiled engine on cpu, compiled env" in text
    assert len(re.findall(r"steps  return \S+  \S+ steps/s  \S+ left", text)) >= 10
    assert "95% interval" in text
    assert f"rollyard dashboard {shlex.quote(result['run_dir'])}" in text


def test_the_run_keeps_its_settings_and_at_most_two_checkpoints(result):
    folder = Path(result["run_dir"])
    assert "gae_lambda: 0.95" in (folder / "experiment.yaml").read_text()
    assert 1 <= len(list(folder.glob("checkpoints/*"))) <= 2


def test_mlflow_holds_the_settings_the_versions_and_the_commit(client, result, project):
    run = client.get_run(result["mlflow_run_id"])
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project, text=True).strip()
    assert run.info.status == "FINISHED"
    assert {"params.epochs": "4", "params.gamma": "0.99"}.items() <= run.data.params.items()
    assert run.data.tags["mlflow.source.git.commit"] == commit
    assert run.data.tags["version.ray"] == version("ray")
    assert run.data.tags["engine"] == "compiled"
    assert run.data.metrics["final/return_mean"] == result["eval_return_mean"]


def test_mlflow_holds_the_journals_curves_against_env_steps(client, result):
    names = client.get_run(result["mlflow_run_id"]).data.metrics
    of_ppo = (ROOT / "docs/metrics.md").read_text().split("## Particular algorithms")[0]
    documented = re.findall(r"^\| `(\w+/\w+)`", of_ppo, re.M)
    assert {*names, "update/action_std", "final/baseline_return_mean"} == set(documented)
    for name in names:
        history = client.get_metric_history(result["mlflow_run_id"], name)
        assert sorted((point.step, point.value) for point in history) == curve(
            result["run_dir"], name
        )
        assert max(point.step for point in history) == 100_000


def test_the_artifacts_download_and_load_from_another_folder(client, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path(client.download_artifacts(result["mlflow_run_id"], "", str(tmp_path)))
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    falling = [[0, 0, -0.1, -1], [0, 0, 0.1, 1]]
    assert mlflow.pyfunc.load_model(str(folder / "policy")).predict(falling).tolist() == [0, 1]
    assert rollyard.evaluate(folder / "policy", episodes=5).return_mean >= 475


def test_evaluate_repeats_the_reported_score_and_starts_no_ray(result, tmp_path):
    command = Command("evaluate", result["run_dir"], "--json", cwd=tmp_path).finish()
    score = command.json()
    assert (score["episodes"], score["return_mean"]) == (100, result["eval_return_mean"])
    assert score["return_ci95"] == result["eval_return_ci95"]
    assert 15 < score["random_return_mean"] == result["random_return_mean"] < 30
    assert not command.started


def test_the_run_starts_no_ray_and_opens_no_network_socket(cart_pole):
    lines = "\n".join(line for line, _ in cart_pole.started.values())
    helpers = set(re.findall(r"enter\(\) (\S+)", lines))
    helpers.discard("rollyard.environment.loading.separate_process")  # it may end unobserved
    assert helpers == {"rollyard.launch.local_trial", "rollyard.tracking.writer"}
    assert "raylet" not in lines
    assert cart_pole.listening | cart_pole.peers == set()


def test_the_writer_is_told_to_contact_nothing(cart_pole):
    # A child that it forks has its command line too, for a moment.
    writers = [given for line, given in cart_pole.started.values() if "tracking.writer" in line]
    assert writers
    assert all(MLFLOW_NO_TELEMETRY.items() <= given.items() for given in writers)


def test_no_process_and_nothing_of_rays_is_left_behind(cart_pole, home):
    assert cart_pole.survivors() == []
    assert not list(home.glob("*ray*"))
