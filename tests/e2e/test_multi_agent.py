"""Several agents through the real commands."""

import os
import re
import sys
from pathlib import Path

import mlflow
import onnxruntime
import pytest
from mpe2.all_modules import mpe_environments

import rollyard
from rollyard.storage.run_folder import RunFolder
from tests.e2e.command import ROOT, Command, curve, newest_run
from tests.e2e.conftest import ONE_ACTOR
from tests.e2e.test_resume import kill_everything
from tests.trials import train

pytestmark = pytest.mark.slow

TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3"
PACKAGED = [
    *(module.__name__ for module in mpe_environments.values()),
    "mpe2.simple_speaker_listener_v4:env",
    *(f"pettingzoo.classic.{name}" for name in ("tictactoe_v3", "connect_four_v3", "rps_v2")),
    "pettingzoo.classic.rps_v2:env",
]
COMPETITIVE = "adversary", "crypto", "push", "tag", "world_comm", "classic"


def test_the_guide_works_as_written(tmp_path):
    page = (ROOT / "docs/multi-agent.md").read_text().partition("## Who learns what")[0]
    path, printed = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}, []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "sh":
            command = Command("-ec", block, cwd=tmp_path, program=["sh"], variables=path)
            printed.append(command.finish().stdout)
        else:
            (tmp_path / block.split()[1]).write_text(block)
    trained, deployed, played = printed
    assert "ready to train" in trained
    assert "Warning" not in trained
    assert float(re.search(r"lead is (\S+) to", trained)[1]) > 0
    assert int(re.search(r"waited (\d+)", deployed)[1]) < 100
    assert rollyard.load_policy(tmp_path / "one_taxi").action_space.start == -1
    assert onnxruntime.InferenceSession(tmp_path / "taxi.onnx").get_inputs()[0].shape[1:] == [2, 12]
    assert re.search(r"Games +\d+ won, \d+ drawn and \d+ lost +\(against .*brief", played)
    assert re.findall(r"Rating +(\w)", played) == ["A", "B"]


@pytest.mark.parametrize("env", PACKAGED)
def test_a_packaged_env_trains_unchanged(env):
    small = {"steps": 256, "evaluation": {"episodes": 2, "periodic_episodes": 1}}
    result, _ = train(env, preset="none", params={"num_envs": 2, "epochs": 1}, **small)
    assert result.env_steps == 256
    assert set(result.agent_return_means) == set(rollyard.make_env(result).possible_agents)
    if "treasure" not in env:
        assert (result.score.wins is not None) == any(word in env for word in COMPETITIVE)


def test_a_killed_league_run_resumes_to_the_same_curve(tmp_path):
    settings = ["steps=40960", "evaluation={every: 2048, episodes: 20, periodic_episodes: 4}"]
    settings += ["agents={self_play: league, league_size: 4}", "preset=none"]
    command = Command("train", TIC_TAC_TOE, *settings, cwd=tmp_path)
    run = newest_run(tmp_path)
    kill_everything(command, lambda: run.checkpoints.next_number > 6)
    assert run.end() is None
    resumed = Command("resume", "--json", cwd=tmp_path).finish()
    whole, _ = train(run.path / "experiment.yaml")
    assert "start anew" not in resumed.stderr
    names = "train/return_mean", "league/win_rate_min", "update/entropy", "eval/return_mean"
    for name in (*names, "final/wins"):
        assert curve(run.path, name) == curve(whole.run_dir, name) != []
    assert vars(run.score()) == vars(RunFolder(whole.run_dir).score())
    assert sum(resumed.json()[key] for key in ("wins", "draws", "losses")) == 20
    assert "Against each other" in run.report_file.read_text()

    client = mlflow.MlflowClient(resumed.json()["tracking_uri"])
    stored = client.get_run(resumed.json()["mlflow_run_id"])
    assert "eval/agent/player_2/return_mean" in stored.data.metrics
    (logged,) = client.search_logged_models([stored.info.experiment_id])
    model = mlflow.pyfunc.load_model(logged.artifact_location)
    (env := rollyard.make_env(run.path)).reset()
    shown = {"player_1": env.observe("player_1")}
    assert (
        model.predict([shown])
        == [model.predict(shown)]
        == [rollyard.load_policy(run.path).act(shown)]
    )


def test_a_population_tunes_an_rllib_env_that_nothing_says_has_several_agents(tmp_path):
    search = "search={method: pbt, trials: 2, finalist_seeds: 0, confirm_seeds: 2}"
    settings = "steps=1024", "evaluation={every: 256, episodes: 4}", "params.rollout_steps=8"
    settings += "agents.sides=[['*']]", ONE_ACTOR
    command = Command("tune", "tests.games:rllib_turns", search, *settings, "--json", cwd=tmp_path)
    result = command.finish().json()
    assert (result["trials_failed"], result["agent_return_means"]) == (0, {"0": -51, "1": -84})
    assert list(rollyard.load_policy(result["policy_dir"]).act({0: [0], 1: [1]})) == [0, 1]
    assert "Each agent's curve" in Path(result["report"]).read_text()
