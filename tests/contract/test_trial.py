"""One trial, driven by hand: in this process, and as Tune's actor."""

import contextlib
from pathlib import Path

import pytest
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from rollyard.config.loading import to_yaml
from rollyard.launch.executor import TrialActor
from rollyard.rllib.config import config_for
from rollyard.storage.journal import series
from rollyard.storage.run_folder import RunFolder
from rollyard.training.trial import Trial
from tests.known_envs import Licensed
from tests.trials import events_in, experiment_of, finish, scratch_run, trial_of


def config_of(env, **settings):
    return {
        "experiment": to_yaml(experiment_of(env, **settings)),
        "folder": str(scratch_run().path),
    }


def next_report(actor):
    return ray.get(actor.train.remote())["report"]


@pytest.mark.parametrize(
    ("runners", "overlaps"),
    [(0, False), *(pytest.param(2, each, marks=pytest.mark.slow) for each in (False, True))],
)
def test_a_trial_restored_from_a_checkpoint_continues_exactly(tmp_path, runners, overlaps):
    settings = {"resources.env_runners": runners, "params.overlap_sampling": overlaps}
    experiment = experiment_of("CartPole-v1", steps=20_000, **settings)
    store = RunFolder(tmp_path).checkpoints
    original = Trial(experiment, store)
    while not ((report := original.advance()).checkpoint and report.env_steps > 8000):
        pass
    store.commit(report.checkpoint)
    events, summary = finish(original)
    restored_events, restored_summary = finish(Trial(experiment, store))
    for name in ("train/return_mean", "train/episodes", "eval/return_mean", "update/policy_loss"):
        assert series(events, name) == series(restored_events, name) != []
    assert summary.score == restored_summary.score
    assert restored_summary.env_steps == 20_000


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        ("tests.sweep_envs:Moody", {"algorithm": "a2c"}),
        ("tests.known_envs:Sprites", {"max_episode_steps": 7, "policy.memory": "gru"}),
    ],
)
def test_rllib_gives_the_curve_of_one_process_and_each_opens_the_others_checkpoint(
    env, settings, tmp_path
):
    settings = settings | {"params.num_envs": 4, "params.rollout_steps": 16}
    experiment = experiment_of(env, steps=1000, **settings)

    def returns_and_loss(result):
        report = result["learners"]["default_policy"]
        return result["env_runners"]["num_episodes_lifetime"], report["policy_loss"]

    def point_of(trainer, step):
        torch.manual_seed(0)  # as a trial does
        metrics = trainer.train_until(step).metrics
        return metrics["train/episodes"], metrics["update/policy_loss"]

    def iteration_of(algorithm):
        torch.manual_seed(0)
        return returns_and_loss(algorithm.train())

    with contextlib.ExitStack() as stack:
        ours, restored = (
            stack.enter_context(contextlib.closing(experiment.spec.build_trainer(experiment, None)))
            for _ in range(2)
        )
        stack.callback((theirs := config_for(experiment).build_algo()).stop)
        assert [point_of(ours, step) for step in (64, 128)] == [iteration_of(theirs) for _ in "ab"]
        assert ours.export_policy()._files() == theirs.to_policy()._files()
        ours.save(tmp_path)
        restored.load(Path(theirs.save_to_path(tmp_path / "theirs")))
        stack.callback((algorithm := Algorithm.from_checkpoint(str(tmp_path))).stop)
        assert iteration_of(algorithm) == point_of(restored, 192)
        assert algorithm.to_policy()._files() == restored.export_policy()._files()
        assert algorithm.train()["num_env_steps_sampled_lifetime"] == 256


@pytest.mark.parametrize(("steps", "taken"), [(1, 16), (5001, 5008), (4096, 4096)])
def test_the_budget_is_passed_by_less_than_one_step_of_each_env(steps, taken):
    assert finish(trial_of("CartPole-v1", steps=steps))[1].env_steps == taken


def test_a_run_stops_at_the_first_evaluation_that_reaches_the_target():
    trial = trial_of("CartPole-v1", target_return=200, **{"evaluation.every": 2048})
    events, summary = finish(trial)
    steps, returns = zip(*series(events, "eval/return_mean"), strict=True)
    assert steps == tuple(range(2048, summary.env_steps + 1, 2048))
    assert all(value < 200 for value in returns[:-1])
    assert returns[-1] >= 200
    assert summary.policy_env_steps == summary.env_steps < 100_000


def test_expensive_evaluations_are_spaced_out_and_no_return_is_invented():
    events, summary = finish(
        trial_of("tests.known_envs:Endless", steps=20_480, **{"evaluation.max_steps": 1000})
    )
    assert series(events, "eval/return_mean") == [(2048, 1000), (20_480, 1000)]
    assert series(events, "train/return_mean") == []
    assert summary.score.episodes_cut == 5


def test_evaluation_makes_no_more_envs_at_once_than_train():
    finish(trial_of("tests.known_envs:Licensed", steps=256, **{"params.num_envs": 1}))
    # One trains and one evaluates; both are closed before the one that scores is made.
    assert (Licensed.open_at_each_start, Licensed.open) == ([1, 2, 1], 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_card_that_is_used_is_logged():
    config = config_of("CartPole-v1", **{"resources.gpus": 0.5})
    trial = ray.remote(num_gpus=0.5)(TrialActor).remote(config)
    assert next_report(trial).events[0]["facts"]["device"] == "cuda:0"


@pytest.mark.slow
def test_a_reused_actor_gives_exactly_the_curve_of_a_fresh_one():
    def curves(actor):
        reports = []
        while not (last := next_report(actor)).is_last:
            reports.append(last)
        values = [event["values"] for event in events_in(reports) if event["kind"] == "metrics"]
        timeless = [{k: v for k, v in each.items() if "speed" not in k} for each in values]
        return timeless, last.summary and last.summary.score, last.error

    first = config_of("tests.sweep_envs:Moody", steps=2048, **{"params.rollout_steps": 16})
    others = [
        config_of("CartPole-v1", steps=4096, seed=3, **{"policy.memory": "gru"}),
        config_of("tests.sweep_envs:Risky", env_config={"fate": "raises"}),
    ]
    actor = ray.remote(TrialActor).remote(first)
    seen = [curves(actor)]
    for config in (*others, first):
        assert ray.get(actor.reset.remote(config))
        seen.append(curves(actor))
    assert len(seen[0][0]) == 8
    assert "the env's own fault" in seen[2][2]
    assert seen[3] == seen[0]


def test_a_schedule_changes_the_very_next_update_and_nothing_else():
    settings = {"steps": 4096, "params.lr_schedule": "constant"}
    plain, same, other = (
        finish(trial_of("CartPole-v1", **settings, schedule=schedule))[0]
        for schedule in ({}, {2048: {"params.max_grad_norm": 0.5}}, {2048: {"params.lr": 0.01}})
    )
    assert series(same, "update/policy_loss") == series(plain, "update/policy_loss")
    assert [lr for _, lr in series(other, "update/lr")] == [0.001, 0.001, 0.01, 0.01]


def test_a_trial_is_scored_on_the_evaluation_env_and_not_its_own():
    easier = {"env_config": {"bonus": 100}, "evaluation.env_config": {}}
    events, summary = finish(trial_of("tests.known_envs:Dial", steps=2048, **easier))
    assert series(events, "train/return_mean")[-1][1] > 900
    assert max(series(events, "eval/return_mean")[-1][1], summary.score.return_mean) < 0
