"""What earlier releases stored. These files are never changed; a new format adds its own."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import rollyard
from rollyard.data.reading import read_dataset
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.storage.run_folder import RunFolder
from tests.e2e.command import assert_one_curve, curve

STORED = Path(__file__).parents[1] / "stored/format-1"


def test_a_stored_policy_acts_as_it_did():
    policy = rollyard.load_policy(STORED / "policy")
    recorded = json.loads((STORED / "policy-actions.json").read_text())
    actions = [policy.act(observation) for observation in recorded["observations"]]
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-5)


@pytest.mark.parametrize("name", ["dqn", "sac", "dreamerv3", "q_learning"])
def test_a_stored_policy_of_another_kind_acts_as_it_did(name):
    policy = rollyard.load_policy(STORED / "algorithms" / name)
    recorded = json.loads((STORED / "algorithms/actions.json").read_text())[name]
    actions = [policy.act(observation) for observation in recorded["observations"]]
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-4)


def test_a_stored_dataset_opens():
    coders = ObservationEncoder(Discrete(16)), ActionDecoder(Discrete(4))
    steps = read_dataset(str(STORED / "algorithms/dataset"), *coders)
    assert np.flatnonzero(steps.ends).tolist() == [22, 122, 193]
    assert np.flatnonzero(steps.terminated).tolist() == [22, 193]
    states, reached = steps.features.argmax(1), steps.next_features.argmax(1)
    totals = [part.sum() for part in (states, steps.raw_actions, steps.rewards, reached)]
    assert totals == [752, 200, 1, 774]


def test_a_stored_run_opens():
    (run,) = map(RunFolder, STORED.glob("CartPole-v1/*"))
    assert (run.kind, run.end()["status"], run.experiment().steps) == ("train", "KILLED", 40_960)
    assert rollyard.evaluate(run.path, episodes=5).return_mean > 100


@pytest.mark.slow
def test_a_stored_run_is_resumed_elsewhere_from_its_checkpoint(tmp_path):
    (run,) = map(RunFolder, shutil.copytree(STORED, tmp_path / "runs").glob("CartPole-v1/*"))
    before = curve(run.path)
    result = rollyard.resume(run.path, progress=False)
    assert (result.env_steps, curve(run.path)[: len(before)]) == (40_960, before)
    assert run.checkpoints.next_number == 11  # one for each tenth, and none made twice
    assert result.tracking_uri == f"sqlite:///{tmp_path}/runs/mlflow.db"
    client = mlflow.MlflowClient(result.tracking_uri)
    assert_one_curve(client, result.mlflow_run_id, run, range(512, 40_961, 512))
    assert client.get_run(result.mlflow_run_id).info.status == "FINISHED"
