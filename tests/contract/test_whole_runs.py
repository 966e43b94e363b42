"""Runs from their settings to their folder, on the Ray that the contract tests share."""

import mlflow
import numpy as np
import pytest

import rollyard
from rollyard import RunError
from rollyard.api.training import with_initial_policy
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve, to_yaml
from rollyard.launch.executor import TrialActor
from rollyard.storage.journal import series
from rollyard.storage.run_folder import runs_under
from rollyard.tracking.mlflow_model import save_model
from tests.e2e.command import ROOT, curve
from tests.trials import finish, scratch_run, train

pytestmark = pytest.mark.slow

CURVES = "train/return_mean", "eval/return_mean", "update/policy_loss", "final/return_mean"


def test_a_well_known_env_is_learned_from_its_id():
    result, _ = train("Blackjack-v1", steps=200_000)
    assert result.eval_return_mean > -0.1


def test_pong_trains_from_its_id_and_plays_in_the_env_that_comes_with_it():
    evaluation = {"episodes": 2, "periodic_episodes": 1, "max_steps": 100}
    params = {"num_envs": 2, "rollout_steps": 64, "minibatch_size": 64}
    result, _ = train("ALE/Pong-v5", steps=256, params=params, evaluation=evaluation)
    assert curve(result.run_dir, "update/approx_kl")[-1][1] > 0
    env, policy = rollyard.make_env(result), rollyard.load_policy(result)
    assert policy.act(env.reset(seed=0)[0]) in env.action_space


def test_a_nan_ends_the_run_and_the_last_good_policy_is_kept(tmp_path):
    config = {"fault": "observation", "at": 500}
    with pytest.raises(RunError, match=r"nan for observation\[0\] at its step 500"):
        train("tests.known_envs:Faulty", env_config=config, steps=20_000, storage=tmp_path)
    policy = rollyard.load_policy(runs_under(tmp_path)[0].path)
    assert 0 < policy.env_steps < 500 * 16
    assert 10 <= policy.act([1000])[0] <= 20


def test_the_stored_experiment_gives_the_same_curve_again_in_more_processes():
    first, _ = train("tests.known_envs:Dial", steps=4096, params={"num_envs": 5})
    again, _ = train(first.run_dir / "experiment.yaml", resources={"env_processes": 2})
    assert again.run_dir != first.run_dir
    for name in CURVES:
        assert curve(again.run_dir, name) == curve(first.run_dir, name) != []


def test_a_recorded_policy_is_cloned_compared_and_trained_on(tmp_path):
    teacher, _ = train("CartPole-v1", evaluation={"episodes": 10})
    made = rollyard.record(teacher, episodes=10, output=tmp_path / "my logs")
    assert (made.episodes, made.steps, made.return_mean) == (10, 5000, 500)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/clone.yaml").write_text(
        "{env: CartPole-v1, algorithm: bc, dataset: ../my logs, steps: 2e5, policy: {hidden: [32]}}"
    )
    clone, _ = train(tmp_path / "sub/clone.yaml", evaluation={"episodes": 10})
    assert clone.eval_return_mean > 450
    assert curve(clone.run_dir)[-1][1] == 500  # the dataset's
    assert rollyard.evaluate(clone).return_mean == clone.eval_return_mean
    save_model(clone.policy_dir, tmp_path / "model")
    falling = np.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])
    assert np.ravel(mlflow.pyfunc.load_model(tmp_path / "model").predict(falling)).tolist() == [
        1,
        0,
    ]
    first, second = rollyard.compare(teacher, clone).groups
    assert (first.settings["algorithm"], second.settings["algorithm"]) == ("ppo", "bc")

    settings = {"init_from": clone.run_dir, "steps": 4096, "params.lr": 1e-5}
    resolved, initial = with_initial_policy(resolve("CartPole-v1", keyword_layer(settings)))
    assert "policy.hidden is [32]" in resolved.notices[-1]
    initial.policy.save((run := scratch_run()).initial_policy_dir)
    actor = TrialActor({"experiment": to_yaml(resolved.experiment), "folder": run.path})
    evaluations = series(finish(actor.trial)[0], "eval/return_mean")
    assert evaluations[0][0] == 0
    assert min(value for _, value in evaluations) > 400


def test_many_observers_stop_when_the_env_is_solved():
    result, _ = train(ROOT / "tuning/many_observers.yaml")
    *earlier, (step, solved) = curve(result.run_dir, "eval/return_mean")
    assert all(value < 475 for _, value in earlier)
    assert solved >= 475
    assert step == result.env_steps < 500_000


def test_a_lost_runner_is_replaced_only_so_often(tmp_path):
    settings = {
        "resources": {"env_runners": 1, "restarts": 1, "env_copies": "any"},
        "env_config": {"fate": "dies in a runner", "at": 40},
        "params": {"num_envs": 2, "rollout_steps": 16},
        "evaluation": {"env_config": {}, "every": 32, "periodic_episodes": 1},
    }
    with pytest.raises(RunError, match=r"resources\.restarts allows no more than 1"):
        train("tests.sweep_envs:Risky", steps=3200, storage=tmp_path, **settings)
    (run,) = runs_under(tmp_path)
    assert (
        "Env runner 1 was lost and is being replaced (restart 1 of 1)"
        in run.journal_file.read_text()
    )
    assert [step for step, _ in curve(run.path, "update/lr")] == [32, 64, 96, 128]
