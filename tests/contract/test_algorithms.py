"""Every algorithm as a trial: trained, saved, resumed and exported."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import ray

from rollyard import load_policy
from rollyard.config.registry import ALGORITHMS
from rollyard.storage.journal import series
from rollyard.storage.run_folder import RunFolder
from rollyard.training.trial import Trial
from tests.contract.test_more_families import CASES as OF_MORE_FAMILIES
from tests.datasets import logged
from tests.language import ROWS as OF_MODELS
from tests.trials import experiment_of, finish, scratch_run
from tests.unit.test_teams import PARAMS as OF_TEAMS

ROLLOUTS = {"num_envs": 4, "rollout_steps": 16}
REPLAY = ROLLOUTS | {"learning_starts": 64, "minibatch_size": 32}
DREAMS = {"model_size": "mini", "training_ratio": 2, "sequences": 4, "sequence_steps": 8}
# An env, a budget and params that take a second or two.
QUICK = {
    **dict.fromkeys(("ppo", "a2c", "reinforce", "trpo"), ("CartPole-v1", 1024, ROLLOUTS)),
    **dict.fromkeys(("rllib_ppo", "appo", "impala"), ("CartPole-v1", 1024, ROLLOUTS)),
    **dict.fromkeys(("dqn", "rainbow"), ("CartPole-v1", 1024, REPLAY)),
    **dict.fromkeys(("ddpg", "td3", "sac"), ("Pendulum-v1", 1024, REPLAY | {"num_envs": 2})),
    "dreamerv3": ("CartPole-v1", 256, DREAMS | {"horizon": 3}),
    **dict.fromkeys(("bc", "marwil"), ("CartPole-v1", 2048, {"minibatch_size": 64})),
    **dict.fromkeys(("cql", "iql"), ("Pendulum-v1", 2048, {"minibatch_size": 64})),
    "muzero": ("CartPole-v1", 1024, ROLLOUTS | {"simulations": 2, "play_simulations": 2}),
    **dict.fromkeys(("gail", "airl"), ("CartPole-v1", 1024, ROLLOUTS)),
    **dict.fromkeys(("q_learning", "sarsa"), ("FrozenLake-v1", 20_000, {})),
    "value_iteration": ("FrozenLake-v1", 40, {}),
    "policy_iteration": ("Taxi-v3", 8, {}),
}
SHARED_METRICS = {
    *("train/return_mean", "train/episode_length_mean", "train/episodes", "eval/return_mean"),
    *("final/return_mean", "final/random_return_mean", "speed/steps_per_second"),
}
OWN_METRICS = {
    **dict.fromkeys(("dqn", "rainbow", "q_learning", "sarsa"), "update/epsilon"),
    **dict.fromkeys(("ddpg", "td3", "sac", "cql"), "value/q_mean"),
    **dict.fromkeys(("value_iteration", "policy_iteration"), "value/residual"),
    "dreamerv3": "update/model_loss",
    "muzero": "update/turn_loss",
    **dict.fromkeys(("gail", "airl"), "train/learned_reward"),
}
METRICS_PAGE = Path(__file__).parents[2] / "docs/metrics.md"
ACT_ALONE = """
import json, sys, gymnasium, rollyard
for line in sys.stdin:
    folder, name = json.loads(line)
    policy, env = rollyard.load_policy(folder), gymnasium.make(name)
    policy.reset(seed=0)
    observation, info = env.reset(seed=0)
    action = policy.act(observation, action_mask=info.get("action_mask"))
    assert action in env.action_space and not {"ray", "torch"} & sys.modules.keys()
    print(json.dumps(action, default=lambda array: array.tolist()), flush=True)
"""


def quick_experiment(name, folder, share=1, **settings):
    env, steps, params = QUICK[name]
    steps //= share
    if ALGORITHMS[name].needs_dataset:
        logged(gymnasium.make(env), 5).to_parquet(folder / "log.parquet")
        settings["dataset"] = str(folder / "log.parquet")
    evaluation = {"every": steps // 4, "periodic_episodes": 2}
    return experiment_of(
        env, algorithm=name, steps=steps, params=params, evaluation=evaluation, **settings
    )


@pytest.fixture(scope="module")
def act_alone():
    """A policy's first action in another process, which must import neither Ray nor torch."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ACT_ALONE], **pipes) as process:

        def act_alone(folder, env):
            print(json.dumps([str(folder), env]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield act_alone


@pytest.mark.parametrize("name", QUICK)
def test_it_trains_saves_resumes_and_exports(name, act_alone, tmp_path):
    (env, steps, _), experiment = QUICK[name], quick_experiment(name, tmp_path)
    first = Trial(experiment, store := RunFolder(tmp_path).checkpoints)
    while not ((report := first.advance()).checkpoint and report.env_steps >= steps // 2):
        pass
    store.commit(report.checkpoint)
    saved = first.trainer.export_policy()
    first.close()

    resumed, events = Trial(experiment, store), []
    assert resumed.trainer.export_policy()._files() == saved._files()
    while not (step := resumed.advance()).is_milestone:
        events += step.events
    events += step.events
    before, after = saved._network.tensors, resumed.trainer.export_policy()._network.tensors
    assert any((before[key] != after[key]).any() for key in before)
    later, summary = finish(resumed)
    events += later

    logged_names = {key for event in events for key in event.get("values", ())}
    assert logged_names >= SHARED_METRICS | {OWN_METRICS.get(name, "update/lr")}
    assert logged_names <= set(re.findall(r"^\| `(\w+/\w+)`", METRICS_PAGE.read_text(), re.M))
    assert report.env_steps < series(events, "train/episodes")[0][0]
    assert steps <= summary.env_steps <= steps + 128
    # A schedule goes on from where it was, and does not start again.
    rates = [rate for _, rate in series(events, "update/lr")]
    if dict(experiment.params).get("lr_schedule") == "linear":
        assert rates[0] < 0.55 * experiment.params.lr
        assert rates == sorted(rates, reverse=True)

    resumed.best.save(tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    assert policy.algorithm == experiment.algorithm
    policy.reset(seed=0)
    observation, info = gymnasium.make(env).reset(seed=0)
    first_action = policy.act(observation, action_mask=info.get("action_mask"))
    assert np.array_equal(act_alone(tmp_path / "policy", env), first_action)


def test_every_algorithm_is_tried_here():
    """The others are in the modules that their tables come from."""
    assert {*QUICK, *OF_TEAMS, *OF_MODELS, *OF_MORE_FAMILIES} >= ALGORITHMS.keys()


@pytest.mark.parametrize("name", ["sac", "impala", "marwil", "sarsa"])
def test_a_seed_repeats_its_run(name, tmp_path):
    def weights(seed):
        trial = Trial(
            quick_experiment(name, tmp_path, seed=seed, share=4), scratch_run().checkpoints
        )
        finish(trial)
        return trial.best._files()["weights.safetensors"]

    assert weights(0) == weights(0) != weights(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trpo", "impala", "rainbow"])
def test_remote_runners_share_the_budget(name, tmp_path):
    experiment = quick_experiment(name, tmp_path, **{"resources.env_runners": 2})
    events, summary = finish(Trial(experiment, scratch_run().checkpoints))
    assert 1024 <= summary.env_steps <= 1024 + 256
    (_, episodes), (_, length) = (
        series(events, f"train/{each}")[-1] for each in ("episodes", "episode_length_mean")
    )
    assert 0.7 * summary.env_steps < episodes * length <= summary.env_steps
    assert series(events, "update/lr")


@pytest.mark.slow
def test_off_policy_runners_resume_exactly_and_survive_the_loss_of_one(tmp_path):
    experiment = quick_experiment("sac", tmp_path, **{"resources.env_runners": 2})
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
        trainer.train_until(256)
        trainer.save(tmp_path)
        trainer.train_until(512)
        expected = trainer.export_policy()._files()
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
        trainer.load(tmp_path)
        trainer.train_until(512)
        assert trainer.export_policy()._files() == expected
        runner = trainer.sampler.pool.actors[0]
        os.kill(ray.get(runner.apply.remote(lambda _: os.getpid())), signal.SIGKILL)
        progress = trainer.train_until(1024)
    assert progress.env_steps >= 1024
    assert any("Env runner 1 was lost" in text for text in progress.notices.values())
