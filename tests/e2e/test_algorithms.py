"""The other algorithms through the real command."""

import signal

import mlflow
import numpy as np
import pytest

import rollyard
from rollyard.tracking.run_folder import RunFolder
from tests.e2e.command import ROOT, Command, curve, newest_run, wait_for


def finished(*arguments, cwd):
    return Command(*arguments, "--json", cwd=cwd).finish().json()


def test_a_wrong_pairing_exits_2_and_leaves_nothing(tmp_path):
    command = Command("train", "Pendulum-v1", "algorithm=dqn", cwd=tmp_path).finish(2)
    assert "These fit this env: ppo, a2c, reinforce, rllib_ppo, appo, impala, sac" in command.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_recorded_policy_is_cloned_compared_and_trained_on(cart_pole, tmp_path, monkeypatch):
    teacher = cart_pole.json()["run_dir"]
    made = finished("record", teacher, "--episodes", 10, "--output", "my logs", cwd=tmp_path)
    assert (made["episodes"], made["steps"], made["return_mean"]) == (10, 5000, 500)

    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/clone.yaml").write_text(
        "{env: CartPole-v1, algorithm: bc, dataset: ../my logs, steps: 2e5, policy: {hidden: [32]}}"
    )
    cloning = Command("train", "sub/clone.yaml", "--json", cwd=tmp_path).finish()
    clone = cloning.json()
    assert clone["eval_return_mean"] > 450
    assert "WARNING" not in cloning.stderr
    monkeypatch.setenv("MLFLOW_TRACKING_URI", clone["tracking_uri"])
    logged = mlflow.get_run(clone["mlflow_run_id"]).data
    assert (logged.params["algorithm"], logged.metrics["train/return_mean"]) == ("bc", 500)
    model = mlflow.pyfunc.load_model(f"runs:/{clone['mlflow_run_id']}/policy")
    falling = np.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])
    assert np.ravel(model.predict(falling)).tolist() == [1, 0]
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert rollyard.evaluate(clone["run_dir"]).return_mean == clone["eval_return_mean"]

    settings = f"init_from={clone['run_dir']}", "steps=4096", "params.lr=1e-5"
    further = Command("train", "CartPole-v1", *settings, "--json", cwd=tmp_path).finish()
    assert "policy.hidden is [32]" in further.stderr
    evaluations = curve(further.json()["run_dir"], "eval/return_mean")
    assert evaluations[0][0] == 0
    assert min(value for _, value in evaluations) > 400

    first, second = finished("compare", teacher, clone["run_dir"], cwd=tmp_path)["groups"]
    assert (first["settings"]["algorithm"], second["settings"]["algorithm"]) == ("ppo", "bc")


@pytest.mark.slow
def test_an_interrupted_dqn_run_is_resumed(tmp_path):
    settings = "algorithm=dqn", "steps=8000", "params.minibatch_size=32", "evaluation.episodes=5"
    command = Command("train", "CartPole-v1", *settings, cwd=tmp_path)
    run = newest_run(tmp_path)
    wait_for(lambda: run.checkpoints.next_number > 2, "two checkpoints")
    command.process.send_signal(signal.SIGINT)
    command.finish(130)
    result = finished("resume", cwd=tmp_path)
    steps, rates = zip(*curve(run.path, "update/lr"), strict=True)
    assert 8000 <= result["env_steps"] == steps[-1] < 8300
    assert (list(steps), list(rates)) == (sorted(set(steps)), sorted(rates, reverse=True))


@pytest.mark.slow
def test_the_algorithm_itself_is_searched(tmp_path):
    (tmp_path / "which.yaml").write_text("""
        env: FrozenLake-v1
        steps: 600
        params: {num_envs: 2, lr: 1e-8}
        evaluation: {episodes: 50}
        search:
          method: grid
          prune: off
          finalists: 1
          finalist_seeds: 1
          confirm_seeds: 2
          space: {algorithm: {choice: [ppo, dqn, sarsa, value_iteration]}}
          per_algorithm: {dqn: {params: {learning_starts: 1e6}}}
    """)
    result = finished("tune", "which.yaml", cwd=tmp_path)
    assert (result["trials"], result["trials_failed"]) == (4, 0)
    assert result["best_settings"] == {"algorithm": "value_iteration"}
    sweep = RunFolder(tmp_path / result["run_dir"])
    policies = [rollyard.load_policy(sweep.trial(f"00{index}").path) for index in range(4)]
    assert {each.algorithm for each in policies} == {"ppo", "dqn", "sarsa", "value_iteration"}
    again = finished("train", result["best_experiment"], cwd=tmp_path)
    assert again["eval_return_mean"] > 0.5
    assert (
        rollyard.load_policy(again["run_dir"])._files() == rollyard.load_policy(sweep.path)._files()
    )


@pytest.mark.slow
def test_many_observers_stop_when_the_env_is_solved(tmp_path):
    result = finished("train", ROOT / "tuning/many_observers.yaml", cwd=tmp_path)
    *earlier, (step, solved) = curve(result["run_dir"], "eval/return_mean")
    assert all(value < 475 for _, value in earlier)
    assert solved >= 475
    assert step == result["env_steps"] < 500_000
