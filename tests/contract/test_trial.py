"""The Tune trainable, driven by hand."""

import pytest
import ray
import torch

from rollyard import RunError
from rollyard.experiment.layers import keyword_layer
from rollyard.experiment.loading import resolve, to_yaml
from rollyard.sweep.trial import Trial
from rollyard.tracking.journal import series
from tests.known_envs import Licensed


def trial_of(env, **settings):
    settings = {"evaluation.episodes": 5} | settings
    return Trial({"experiment": to_yaml(resolve(env, keyword_layer(settings)).experiment)})


def finish(trial):
    events = []
    while not (result := trial.train())["done"]:
        events += result["events"]
    trial.stop()
    return events, result["summary"]


def test_a_trial_restored_from_a_checkpoint_continues_exactly(tmp_path):
    original, restored = (trial_of("CartPole-v1", steps=20_000) for _ in range(2))
    while not (
        (result := original.train()).get("should_checkpoint") and result["env_steps"] > 8000
    ):
        pass
    restored.restore(original.save(str(tmp_path)))
    (events, summary), (restored_events, restored_summary) = finish(original), finish(restored)
    for name in ("train/return_mean", "eval/return_mean", "update/policy_loss"):
        assert series(events, name) == series(restored_events, name) != []
    assert summary["score"] == restored_summary["score"]


@pytest.mark.parametrize(("steps", "taken"), [(1, 16), (5001, 5008), (4096, 4096)])
def test_the_budget_is_passed_by_less_than_one_step_of_each_env(steps, taken):
    assert finish(trial_of("CartPole-v1", steps=steps))[1]["env_steps"] == taken


def test_a_run_stops_at_the_first_evaluation_that_reaches_the_target():
    trial = trial_of("CartPole-v1", target_return=200, **{"evaluation.every": 2048})
    events, summary = finish(trial)
    steps, returns = zip(*series(events, "eval/return_mean"), strict=True)
    assert steps == tuple(range(2048, summary["env_steps"] + 1, 2048))
    assert all(value < 200 for value in returns[:-1])
    assert returns[-1] >= 200
    assert summary["policy_env_steps"] == summary["env_steps"] < 100_000


def test_dear_evaluations_are_spaced_out_and_no_return_is_invented():
    events, summary = finish(
        trial_of("tests.known_envs:Endless", steps=20_480, **{"evaluation.max_steps": 1000})
    )
    assert series(events, "eval/return_mean") == [(2048, 1000), (20_480, 1000)]
    assert series(events, "train/return_mean") == []
    assert summary["score"]["episodes_cut"] == 5


def test_evaluation_makes_no_more_envs_at_once_than_train():
    finish(trial_of("tests.known_envs:Licensed", steps=256, **{"params.num_envs": 1}))
    # One trains and one evaluates; both are closed before the one that scores is made.
    assert (Licensed.open_at_each_start, Licensed.open) == ([1, 2, 1], 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that is only declared")
def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_slow_run():
    experiment = resolve("CartPole-v1", keyword_layer({"resources.gpus": 1})).experiment
    trial = ray.remote(num_gpus=1)(Trial).remote({"experiment": to_yaml(experiment)})
    with pytest.raises(RunError, match="Install a CUDA build"):
        ray.get(trial.train.remote())
