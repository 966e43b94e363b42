"""All that release 0.2.0 stored opens whole, scores the same and resumes.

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
from tests.compatibility.behaviour import actions_of, behaviour_of, run_named
from tests.e2e.command import Command, curve

STORED = Path(__file__).parents[1] / "stored"
RESUMABLE = [
    *("ppo", "dqn", "sac", "table", "bc", "iql", "rllib-dqn", "rllib-sac", "impala", "dreamerv3"),
    *("mappo", "qmix", "league", "alphazero", "muzero", "airl", "options", "sft", "grpo"),
]
FINISHED = ["seeds", "images", "custom", "rainbow", "normalized", "meta", "maddpg", "recovered"]
SCRIPT = pytest.param(
    "script",
    marks=pytest.mark.skipif(
        sys.version_info[:2] != (3, 11), reason="a pickled class opens only in the same Python"
    ),
)
STOPPED = [f"stopped-{name}" for name in (*RESUMABLE, "sweep")]
SPEED = "speed/steps_per_second"  # each point has it, also before any episode has ended
# They come from another machine, so they need the flag.
HOLDING_CODE = "custom", "script", "options", "stopped-options"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(STORED / "project-0.2.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "shop"


@pytest.fixture
def project(unpacked, monkeypatch):
    """It lies elsewhere than where it was made, as it does after any move to a new machine."""
    monkeypatch.chdir(unpacked)
    monkeypatch.syspath_prepend(unpacked)
    yield unpacked
    for name in ("shop", "staff", "network"):
        sys.modules.pop(name, None)


def recorded(section, name):
    return json.loads(Path("recorded.json").read_text())[section][name]


def assert_alike(found, expected):
    """Numbers may differ in their last digits from one processor to another."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_alike(found[key], expected[key])
    elif np.asarray(expected).dtype.kind == "U":
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*RESUMABLE, "sweep", *FINISHED, SCRIPT, *STOPPED])
def test_a_stored_policy_acts_and_scores_as_it_did(name, project):
    flag = {"trust_remote_code": True} if name in HOLDING_CODE else {}
    assert_alike(behaviour_of(run_named(name), **flag), recorded("behaviour", name))


def test_the_registered_model_opens_in_rollyard_and_in_mlflow(project, monkeypatch):
    address, then = recorded("printed", "sweep")["model_uri"], recorded("behaviour", "sweep")
    policy = rollyard.load_policy(address)
    assert actions_of(policy) == then["actions"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project}/runs/mlflow.db")
    predicted = mlflow.pyfunc.load_model(address).predict(np.arange(4))
    assert predicted.tolist() == list(map(policy.act, range(4)))


@pytest.mark.slow
def test_a_recorded_dataset_still_teaches(project):
    arguments = "shop.py:Shop", "algorithm=dqn", "dataset=logs", "steps=1280", "name=taught"
    settings = "params={learning_starts: 128, lr: 1e-2, gamma: 0.5}", "policy.hidden=[8]"
    printed = Command("train", *arguments, *settings, "--json", cwd=project).finish().json()
    assert (printed["eval_return_mean"], printed["notices"]) == (20, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["league", "sweep"])
def test_a_finished_run_gives_the_result_that_it_did(name, project):
    printed = Command("resume", run_named(name), "--json", cwd=project).finish().json()
    moved = json.loads(json.dumps(recorded("printed", name)).replace("/tmp/shop", str(project)))
    assert {key: printed[key] for key in moved} == moved


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_stopped_run_goes_on_from_its_checkpoint(name, project):
    run, whole = run_named(f"stopped-{name}"), recorded("printed", name)
    before = curve(run, SPEED)
    result = rollyard.resume(run, progress=False, trust_remote_code=name in HOLDING_CODE)
    assert result.env_steps >= whole["env_steps"] * 0.95  # some pass their budget by a batch
    assert curve(run, SPEED)[: len(before)] == before != []
    assert len(curve(run, SPEED)) > len(before)
    numbers = [int(file.stem.split("_")[1]) for file in run.glob("checkpoints/*.zip")]
    assert max(numbers) <= 10  # one for each tenth, and none made twice
    stored = mlflow.MlflowClient(result.tracking_uri).get_run(result.mlflow_run_id)
    assert stored.info.status == "FINISHED"
    assert stored.data.metrics["final/return_mean"] == result.eval_return_mean


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_to_the_same_winner(project):
    result = rollyard.resume(run_named("stopped-sweep"))
    whole = recorded("printed", "sweep")
    assert len(result.trials) == whole["trials"]
    assert result.best_settings["params.lr"] == whole["best_settings"]["params.lr"]
    assert result.confirmation.best.iqm == whole["confirmation"]["best"]["iqm"]
