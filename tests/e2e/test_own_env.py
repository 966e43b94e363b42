"""A user's own env, from an experiment file with remote env runners, and from Python."""

import json
import os
import sys
from pathlib import Path

import mlflow
import pytest

import rollyard
from tests.e2e.command import ROOT, Command

SECRET = "hunter2-hunter2"

ENV = """
from pathlib import Path
from tests.known_envs import Witness

print("a greeting on standard output")

def make(api_key, mode):
    assert mode == {"eval": False}  # a key that Tune would act on
    assert api_key.startswith("hunter2")
    return Witness("diary.jsonl", centre=float(Path("centre.txt").read_text()))
"""
EXPERIMENT = f"""
name: dial [bold]/../x
env: ../envs/dial.py:make
env_config: {{api_key: {SECRET}, mode: {{eval: false}}}}
steps: 30_000
params: {{num_envs: 5, rollout_steps: 51, minibatch_size: 1e3, lr: 5e-3}}
evaluation: {{episodes: 20}}
resources: {{env_runners: 2}}
runtime_env: {{env_vars: {{GREETING: hello-{SECRET}}}}}
search: {{trials: 40}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for name, text in {
        "envs/dial.py": ENV,
        "tuning/dial.yaml": EXPERIMENT,
        "centre.txt": "1000",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def command(folder):
    return Command("train", "tuning/dial.yaml", "--json", cwd=folder).finish()


@pytest.mark.slow
def test_it_learns_and_the_saved_policy_scores_the_same_in_a_new_process(command, folder):
    result = command.json()
    assert result["eval_return_mean"] > -5  # the best constant action gets -20
    score = Command("evaluate", result["run_dir"], "--json", cwd=folder).finish().json()
    assert score["return_mean"] == result["eval_return_mean"]
    assert command.survivors() == []


@pytest.mark.slow
def test_the_env_sees_the_users_folder_home_and_variables_in_every_process(command, folder):
    entries = list(map(json.loads, (folder / "diary.jsonl").read_text().splitlines()))
    assert len({entry["pid"] for entry in entries}) >= 4  # the launcher, the trial, two runners
    assert {(e["home"], e["greeting"]) for e in entries} == {
        (os.environ["HOME"], f"hello-{SECRET}")
    }


@pytest.mark.slow
def test_a_simulator_in_another_python_would_not_be_given_this_ones_library(command, folder):
    ours = {str(Path(os.__file__).parent), str(Path(pytest.__file__).parents[1])}
    for line in (folder / "diary.jsonl").read_text().splitlines():
        inherited = set(json.loads(line)["import_path"])
        assert str(ROOT) in inherited
        assert not inherited & ours


@pytest.mark.slow
def test_the_minibatch_that_was_used_is_the_one_recorded(command):
    result = command.json()
    assert "Note: params.minibatch_size 1000 is larger than the batch" in command.stderr
    run = mlflow.MlflowClient(result["tracking_uri"]).get_run(result["mlflow_run_id"])
    assert run.data.params["params.minibatch_size"] == "255"
    assert "Training dial [bold]/../x with ppo for" in command.stderr


@pytest.mark.slow
def test_no_secret_reaches_the_terminal_the_log_the_policy_or_mlflow(command, folder):
    run = Path(command.json()["run_dir"])
    files = [run / "run.log", run / "journal.jsonl", folder / "runs/mlflow.db"]
    files += [*run.glob("policy/*"), *(folder / "runs/mlartifacts").rglob("*.*")]
    assert len(files) > 10
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []
    assert SECRET not in command.stderr + command.stdout
    with pytest.raises(rollyard.InputError, match="hold a secret"):
        rollyard.evaluate(next((folder / "runs/mlartifacts").glob("*/artifacts/policy")))


SCRIPT = """
import json, os, sys
import rollyard
from tests.known_envs import Dial

class Mine(Dial):
    pass

before = dict(os.environ)
result = rollyard.train(Mine, steps=20_000, params={"engine": "torch"}, progress=False)
assert dict(os.environ) == before
assert not {"ray", "mlflow", "torch"} & sys.modules.keys()
action = rollyard.load_policy(result.policy_dir).act([1000.5])
print(json.dumps([str(result.run_dir), result.eval_return_mean, float(action[0])]))
"""


@pytest.mark.slow
def test_python_trains_a_class_from_the_script_and_leaves_its_process_as_it_was(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = Command("script.py", cwd=tmp_path, program=[sys.executable]).finish()
    run_dir, score, action = command.json()
    assert command.stderr == ""
    assert action == pytest.approx(17, abs=1)
    assert Path(run_dir).parent.name == "Mine"
    assert rollyard.evaluate(run_dir).return_mean == score


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "CartPol-v1"], "Did you mean: `CartPole`"),
        (
            ["train", "Pendulum-v1", "algorithm=dqn"],
            "These fit this env: ppo, a2c, reinforce, trpo, ddpg",
        ),
        (["train", "missing.yaml"], "cannot read this experiment file"),
        (["train", "CartPole-v1", "storage=/dev/null/runs"], "storage: cannot write"),
        (["train", "CartPole-v1", "resources.cpus=4096"], "needs 4096 CPUs"),
        (["evaluate", "."], "neither a run's folder nor a policy's"),
        (["dashboard"], "no run in"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_starts_nothing(arguments, message, tmp_path):
    command = Command(*arguments, cwd=tmp_path).finish(status=2)
    assert message in command.stderr
    assert len(command.stderr.splitlines()) == 1
    assert list(tmp_path.iterdir()) == []
