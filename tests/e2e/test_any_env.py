"""The guide, and a user's own env, wrapper and network, through the real command."""

import os
import re
import sys
from pathlib import Path

import mlflow
import onnxruntime
import pytest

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
def test_a_slow_simulator_gets_the_idle_cores_and_they_are_given_back(tmp_path):
    settings = ["tests.known_envs:Simulator", "env_config.seconds=3e-3", "steps=3072"]
    settings += ["params={num_envs: 4, epochs: 1}", "evaluation.episodes=2"]
    command = Command("train", *settings, cwd=tmp_path).finish()
    assert (" processes" in command.stderr) == (cores() > 1)
    assert any("batch.processes" in line for line, _ in command.started.values()) == (cores() > 1)
    assert command.survivors() == []
