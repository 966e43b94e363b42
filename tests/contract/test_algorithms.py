"""Every algorithm as a trial: trained, saved, resumed and exported."""

import json
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rollyard import load_policy
from rollyard.experiment.algorithms import ALGORITHMS
from rollyard.experiment.loading import from_yaml
from rollyard.sweep.trial import Trial
from rollyard.tracking.journal import series
from rollyard.tracking.run_folder import RunFolder
from tests.contract.test_trial import config_of
from tests.datasets import logged

ROLLOUTS = {"num_envs": 4, "rollout_steps": 16}
REPLAY = ROLLOUTS | {"learning_starts": 64, "minibatch_size": 32}
DREAMS = {"model_size": "mini", "training_ratio": 2, "sequences": 4, "sequence_steps": 8}
# An env, a budget and params that take a second or two.
QUICK = {
    **dict.fromkeys(("ppo", "a2c", "reinforce"), ("CartPole-v1", 1024, ROLLOUTS)),
    **dict.fromkeys(("rllib_ppo", "appo", "impala"), ("CartPole-v1", 1024, ROLLOUTS)),
    "dqn": ("CartPole-v1", 1024, REPLAY),
    "sac": ("Pendulum-v1", 1024, REPLAY | {"num_envs": 2, "updates_per_step": 0.05}),
    "dreamerv3": ("CartPole-v1", 256, DREAMS | {"horizon": 3}),
    **dict.fromkeys(("bc", "marwil"), ("CartPole-v1", 2048, {"minibatch_size": 64})),
    **dict.fromkeys(("cql", "iql"), ("Pendulum-v1", 2048, {"minibatch_size": 64})),
    **dict.fromkeys(("q_learning", "sarsa"), ("FrozenLake-v1", 20_000, {})),
    "value_iteration": ("FrozenLake-v1", 40, {}),
    "policy_iteration": ("Taxi-v3", 8, {}),
}
SHARED_METRICS = {
    *("train/return_mean", "train/episode_length_mean", "train/episodes", "eval/return_mean"),
    *("final/return_mean", "final/random_return_mean", "speed/steps_per_second"),
}
OWN_METRICS = {
    **dict.fromkeys(("dqn", "q_learning", "sarsa"), "update/epsilon"),
    **dict.fromkeys(("sac", "cql"), "value/q_mean"),
    **dict.fromkeys(("value_iteration", "policy_iteration"), "value/residual"),
    "dreamerv3": "update/model_loss",
}
METRICS_PAGE = Path(__file__).parents[2] / "docs/metrics.md"
ACT_ALONE = """
import json, sys, gymnasium, rollyard
policy, env = rollyard.load_policy(sys.argv[1]), gymnasium.make(sys.argv[2])
policy.reset(seed=0)
action = policy.act(env.reset(seed=0)[0])
assert action in env.action_space and not {"ray", "torch"} & sys.modules.keys()
print(json.dumps(action, default=lambda array: array.tolist()))
"""


def quick_config(name, folder, **settings):
    env, steps, params = QUICK[name]
    if ALGORITHMS[name].family == "offline":
        logged(gymnasium.make(env), 5).to_parquet(folder / "log.parquet")
        settings["dataset"] = str(folder / "log.parquet")
    evaluation = {"every": steps // 4, "periodic_episodes": 2}
    return config_of(
        env, algorithm=name, steps=steps, params=params, evaluation=evaluation, **settings
    )


def policy_in(trial):
    return trial._training._learning.agent.to_policy()


def run_to_end(trial, folder):
    """Its events and its summary. Its best policy goes into `folder`."""
    events, result = [], {"done": False}
    while not result["done"]:
        result = trial.train()
        events += result["events"]
        for name, content in result.get("policy", []):
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    trial.stop()
    assert "error" not in result, result["error"]
    return events, result["summary"]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_trains_saves_resumes_and_exports(name, tmp_path):
    (env, steps, _), config = QUICK[name], quick_config(name, tmp_path)
    first = Trial(config)
    while not ("checkpoint" in (result := first.train()) and result["env_steps"] >= steps // 2):
        assert "error" not in result, result["error"]
    RunFolder(tmp_path).checkpoints.add(result["checkpoint"])
    saved = policy_in(first)
    first.stop()

    resumed = Trial(config | {"folder": str(tmp_path)})
    assert policy_in(resumed)._files() == saved._files()
    while not (step := resumed.train()).get("is_milestone"):
        assert "error" not in step, step["error"]
    before, after = saved._network.tensors, policy_in(resumed)._network.tensors
    assert any((before[key] != after[key]).any() for key in before)
    resumed.stop()

    events, summary = run_to_end(Trial(config | {"folder": str(tmp_path)}), tmp_path / "policy")
    logged_names = {key for event in events for key in event.get("values", ())}
    assert logged_names >= SHARED_METRICS | {OWN_METRICS.get(name, "update/lr")}
    assert logged_names <= set(re.findall(r"^\| `(\w+/\w+)`", METRICS_PAGE.read_text(), re.M))
    assert result["env_steps"] < series(events, "train/episodes")[0][0]
    assert steps <= summary["env_steps"] <= steps + 128
    # A schedule goes on from where it was, and does not start again.
    rates = [rate for _, rate in series(events, "update/lr")]
    if ALGORITHMS[name].family != "planning" and name != "dreamerv3":
        assert rates[0] < 0.55 * from_yaml(config["experiment"], "the test").params.lr
        assert rates == sorted(rates, reverse=True)

    policy = load_policy(tmp_path / "policy")
    alone = subprocess.check_output([sys.executable, "-c", ACT_ALONE, tmp_path / "policy", env])
    assert policy.algorithm == name
    policy.reset(seed=0)
    assert np.array_equal(json.loads(alone), policy.act(gymnasium.make(env).reset(seed=0)[0]))


@pytest.mark.parametrize("name", ["dqn", "impala", "marwil", "sarsa"])
def test_a_seed_repeats_its_run(name, tmp_path):
    def weights(seed):
        run_to_end(Trial(quick_config(name, tmp_path, seed=seed)), tmp_path / "policy")
        return (tmp_path / "policy/weights.safetensors").read_bytes()

    assert weights(0) == weights(0) != weights(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reinforce", "impala", "dqn"])
def test_remote_runners_share_the_budget(name, tmp_path):
    config = quick_config(name, tmp_path, **{"resources.env_runners": 2})
    events, summary = run_to_end(Trial(config), tmp_path / "policy")
    assert 1024 <= summary["env_steps"] <= 1024 + 256
    (_, episodes), (_, length) = (
        series(events, f"train/{each}")[-1] for each in ("episodes", "episode_length_mean")
    )
    assert 0.7 * summary["env_steps"] < episodes * length <= summary["env_steps"]
    assert series(events, "update/lr")
