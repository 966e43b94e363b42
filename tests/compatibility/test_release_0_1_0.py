"""Programs written against release 0.1.0 keep working, and all that it stored opens whole.

These tests use only the public interface, and they stay for good.
"""

import json
import sys
import tarfile
from pathlib import Path

import mlflow
import numpy as np
import pytest

import rollyard
from tests.compatibility.behaviour import run_named
from tests.e2e.command import Command, curve

STORED = Path(__file__).parents[1] / "stored"
FINISHED = [
    "ppo",
    "dqn",
    "bc",
    "table",
    "sweep",
    "seeds",
    "images",
    "custom",
    "atoms",
    "normalized",
]
STOPPED = ["stopped-ppo", "stopped-dqn", "stopped-bc", "stopped-table", "stopped-sweep"]
SCRIPT = pytest.param(
    "script",
    marks=pytest.mark.skipif(
        sys.version_info[:2] != (3, 11), reason="a pickled class opens only in the same Python"
    ),
)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(STORED / "project-0.1.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "shop"


@pytest.fixture
def project(unpacked, monkeypatch):
    """It lies elsewhere than where it was made, as it does after any move to a new machine."""
    monkeypatch.chdir(unpacked)
    monkeypatch.syspath_prepend(unpacked)
    yield unpacked
    for name in ("shop", "network"):
        sys.modules.pop(name, None)


def recorded(section, name):
    return json.loads(Path("recorded.json").read_text())[section][name]


@pytest.mark.parametrize("name", [*FINISHED, SCRIPT, *STOPPED])
def test_a_stored_policy_acts_and_scores_as_it_did(name, project):
    # These two hold code, and come from another machine.
    flag = {"trust_remote_code": True} if name in ("custom", "script") else {}
    policy, then = rollyard.load_policy(run_named(name), **flag), recorded("behaviour", name)
    assert [policy.act(np.array(each)) for each in then["observations"]] == then["actions"]
    assert rollyard.evaluate(run_named(name), **flag).return_mean == pytest.approx(then["score"])


def test_stored_runs_are_compared(project):
    result = rollyard.compare(run_named("seeds"), run_named("dqn"))
    assert result.groups[0].estimate.iqm == recorded("printed", "seeds")["estimate"]["iqm"]
    assert result.groups[1].estimate.iqm == recorded("printed", "dqn")["eval_return_mean"]


def test_the_registered_model_opens_in_rollyard_and_in_mlflow(project, monkeypatch):
    then, address = recorded("behaviour", "sweep"), recorded("printed", "sweep")["model_uri"]
    assert list(map(rollyard.load_policy(address).act, then["observations"])) == then["actions"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project}/runs/mlflow.db")
    model = mlflow.pyfunc.load_model(address)
    assert model.predict(np.array(then["observations"])).tolist() == then["actions"]


JSON_KEYS = {
    "evaluate runs/RUN": "episodes return_mean return_ci95 random_return_mean episode_length_mean "
    "episodes_cut baseline_return_mean lead_over_baseline_ci95 warnings",
    "check shop.py:Shop algorithm=bc dataset=logs": "ok observation_space action_space "
    "action_masks steps steps_per_second episodes seeding notices episode_length episode_return "
    "reward breaches",
    "compare runs/RUN": "groups verdicts report warnings",
    "record runs/RUN --output more --episodes 2 --sample": "file episodes steps return_mean",
    "export runs/RUN --onnx policy.onnx": "file inputs outputs",
}


@pytest.mark.slow
@pytest.mark.parametrize("command", JSON_KEYS)
def test_a_command_prints_every_key_that_it_did(command, project):
    words = command.replace("RUN", f"ppo/{run_named('ppo').name}").split()
    printed = Command(*words, "--json", cwd=project).finish().json()
    assert set(JSON_KEYS[command].split()) <= printed.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "seeds", "sweep"])
def test_a_finished_run_gives_the_result_that_it_did(name, project):
    printed = Command("resume", run_named(name), "--json", cwd=project).finish().json()
    moved = json.loads(json.dumps(recorded("printed", name)).replace("/tmp/shop", str(project)))
    assert {key: printed[key] for key in moved} == moved


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED[:-1])
def test_a_stopped_run_goes_on_from_its_checkpoint(name, project):
    run, whole = run_named(name), recorded("printed", name.removeprefix("stopped-"))
    before, saved = curve(run), len(list(run.glob("checkpoints/*.zip")))
    result = rollyard.resume(run, progress=False)
    assert (result.env_steps, result.eval_return_mean) == (whole["env_steps"], 20)
    assert curve(run)[: len(before)] == before != []
    assert saved >= 1
    numbers = [int(file.stem.split("_")[1]) for file in run.glob("checkpoints/*.zip")]
    assert max(numbers) == 10  # one for each tenth, and none made twice
    stored = mlflow.MlflowClient(result.tracking_uri).get_run(result.mlflow_run_id)
    assert (stored.info.status, stored.data.metrics["final/return_mean"]) == ("FINISHED", 20)


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_to_the_same_winner(project):
    result = rollyard.resume(run_named("stopped-sweep"))
    whole = recorded("printed", "sweep")
    assert len(result.trials) == whole["trials"]
    assert result.best_settings["params.lr"] == whole["best_settings"]["params.lr"]
    assert result.confirmation.best.iqm == whole["confirmation"]["best"]["iqm"]
