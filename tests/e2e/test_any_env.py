"""The guide, well-known envs by their ids, and a user's network, through the real command."""

import os
import re
import sys
from pathlib import Path

import mlflow
import onnxruntime
import pytest

import rollyard
from rollyard.cluster.resources import cores
from tests.e2e.command import ROOT, Command, curve, newest_run


@pytest.mark.slow
def test_the_guide_works_as_written(tmp_path):
    page = (ROOT / "docs/your-own-environment.md").read_text()
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "sh":
            command = Command("-ec", block, cwd=tmp_path, program=["sh"], variables=path).finish()
            printed.append(command.stdout)
            assert "Warning" not in command.stdout + command.stderr
        else:
            (tmp_path / block.split()[1]).write_text(block)
    checked, trained, used = printed
    assert "ready to train" in checked
    assert float(re.search(r"lead is (\S+) to", trained)[1]) > 0
    assert int(re.search(r"Profit (\d+)", used)[1]) > 100
    assert 0 < curve(newest_run(tmp_path).path, "info/bought/mean")[-1][1] < 0.5
    inputs = onnxruntime.InferenceSession(tmp_path / "battery.onnx").get_inputs()
    assert inputs[-1].name == "action_mask"


def test_check_exits_2_for_a_broken_env_and_imports_neither_ray_nor_torch(tmp_path):
    script = "import sys; sys.modules.update(ray=None, torch=None, mlflow=None)\n"
    script += "from rollyard.cli.app import main; main()"
    arguments = ["check", "tests.known_envs:Faulty", "env_config={fault: observation, at: 500}"]
    command = Command(*arguments, "--json", cwd=tmp_path, program=[sys.executable, "-c", script])
    (breach,) = command.finish(2).json()["breaches"]
    assert (breach["step"], breach["index"], breach["value"]) == (500, [0], "nan")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(("env", "least"), [("MiniGrid-Empty-5x5", 0.9), ("Blackjack-v1", -0.1)])
def test_a_well_known_env_is_learned_from_its_id_alone(env, least, tmp_path):
    command = Command("train", env, "--json", cwd=tmp_path).finish()
    assert command.json()["eval_return_mean"] > least
    assert command.stderr.count("mission") == env.startswith("MiniGrid")


@pytest.mark.slow
def test_pong_trains_from_its_id_and_plays_in_the_env_that_comes_with_it(tmp_path):
    settings = ["steps=2048", "evaluation={episodes: 2, periodic_episodes: 1, max_steps: 100}"]
    result = Command("train", "ALE/Pong-v5", *settings, "--json", cwd=tmp_path).finish().json()
    assert curve(result["run_dir"], "update/approx_kl")[-1][1] > 0
    env, policy = rollyard.make_env(result["run_dir"]), rollyard.load_policy(result["run_dir"])
    assert policy.act(env.reset(seed=0)[0]) in env.action_space


SCRIPT = """
import json
import gymnasium
import rollyard
from nets import Trunk
from tests.tasks import Recall, Remembers

class OldRecall(Recall):
    def reset(self):
        return super().reset()[0]

gymnasium.register("OldRecall-v0", OldRecall)
result = rollyard.train(
    "OldRecall-v0",
    steps=10_000,
    wrappers=[{gymnasium.wrappers.ClipReward: {"max_reward": 0.5}}],
    params={"num_envs": 8, "rollout_steps": 32, "epochs": 4, "minibatch_size": 128, "lr": 5e-3},
    policy={"custom": Trunk, "memory": "lstm"},
    evaluation={"baseline": Remembers},
    resources={"env_runners": 1},
)
print(json.dumps([result.tracking_uri, result.mlflow_run_id, result.eval_return_mean]))
"""


@pytest.mark.slow
def test_a_scripts_own_id_wrapper_network_and_baseline_reach_a_remote_runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow makes its default store in the current folder
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "nets.py").write_text("import torch\ndef Trunk(): return torch.nn.Linear(2, 8)")
    command = Command("script.py", cwd=tmp_path, program=[sys.executable]).finish()
    uri, run_id, score = command.json()
    assert score == 0.5
    assert command.stderr.count("old gym API") == 1
    assert "Warning: This policy is not clearly better than the baseline." in command.stderr
    client = mlflow.MlflowClient(uri)
    assert "baseline" in client.get_run(run_id).data.tags["warnings"]
    (tmp_path / "nets.py").unlink()
    model = mlflow.pyfunc.load_model(client.download_artifacts(run_id, "policy", str(tmp_path)))
    for cue in (1, 0):
        steps = [[2 * cue - 1, 0], *([0, time / 5] for time in range(1, 6))]
        assert model.predict(steps)[-1] == cue


@pytest.mark.slow
def test_a_nan_ends_the_run_and_the_last_good_policy_is_kept(tmp_path):
    settings = ["env_config={fault: observation, at: 500}", "steps=2e4"]
    command = Command("train", "tests.known_envs:Faulty", *settings, cwd=tmp_path).finish(1)
    assert "nan for observation[0] at its step 500" in command.stderr
    policy = rollyard.load_policy(newest_run(tmp_path).path)
    assert 0 < policy.env_steps < 500 * 16
    assert 10 <= policy.act([1000])[0] <= 20


@pytest.mark.slow
def test_a_slow_simulator_gets_the_idle_cores_and_keeps_its_curve(tmp_path):
    settings = ["tests.known_envs:Simulator", "env_config.seconds=3e-3", "steps=3072", "--json"]
    settings += ["params={num_envs: 4, epochs: 1}", "evaluation.episodes=10"]
    alone = Command("train", *settings, "resources.env_processes=1", cwd=tmp_path).finish()
    shared = Command("train", *settings, cwd=tmp_path).finish()
    assert " processes" not in alone.stderr
    assert (" processes" in shared.stderr) == (cores() > 1)
    assert any("batch_share" in line for line, _ in shared.started.values()) == (cores() > 1)
    assert shared.survivors() == []
    for name in ("train/return_mean", "eval/return_mean", "final/return_mean"):
        assert curve(alone.json()["run_dir"], name) == curve(shared.json()["run_dir"], name) != []
