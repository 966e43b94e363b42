"""The offline algorithms: their losses, their two engines, and what they learn from logs."""

import math

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from rollyard import InputError, RunError, load_policy
from rollyard.algorithms.offline import losses
from rollyard.algorithms.offline.loop import OfflineLoop
from rollyard.algorithms.offline.params import IQLParams
from rollyard.data.reading import read_dataset
from rollyard.environment.source import EnvSource
from rollyard.policy.onnx_export import export_onnx
from tests.datasets import logged
from tests.known_envs import Mixer, Throttle
from tests.simulated_gpu import CPU, GPU, simulated_gpu
from tests.trials import experiment_of, train, trained

NAMES = "bc", "marwil", "cql", "iql"
MIXER = "tests.known_envs:Mixer"


class Harvest(gymnasium.Env):
    """It shows the day. Taking much costs on the first, and pays on the second and last."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return np.float32([0]), {}

    def step(self, action):
        self.day += 1
        reward = float(action[0]) * (1 if self.day == 2 else -1)
        return np.float32([self.day]), reward, False, self.day == 2, {}


class Menu(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {"action_mask": np.int8([1, 1])}

    def step(self, action):
        return np.float32([1]), 0.0, True, False, {"action_mask": np.int8([1, 1])}


@pytest.mark.parametrize("name", ["marwil", "cql", "iql"])
def test_a_reward_at_the_time_limit_is_learned_without_next_observations(name, tmp_path):
    logged(Harvest(), 200).filter(regex="^(?!next)").to_csv(tmp_path / "log.csv", index=False)
    params = {"lr": 0.01, "minibatch_size": 128} | ({"tau": 0.5} if name != "marwil" else {})
    trainer, _ = trained(f"{__name__}:Harvest", name, 20_000, dataset=tmp_path, params=params)
    first, last = (trainer.export_policy().act(np.float32([day]))[0] for day in range(2))
    assert first < -0.15 < 0.15 < last


def test_a_clone_prefers_what_the_teacher_took_whenever_it_was_allowed(tmp_path):
    is_offered = np.arange(50) < 10
    rows = {"episode": range(50), "obs": 1, "action": 1 * is_offered, "reward": 0, "terminated": 1}
    masks = {"action_mask_0": True, "action_mask_1": is_offered}
    pd.DataFrame(rows | masks).to_parquet(tmp_path / "log.parquet")
    params = {"lr": 0.01, "minibatch_size": 64}
    trainer, _ = trained(f"{__name__}:Menu", "bc", 2000, dataset=tmp_path, params=params)
    policy = trainer.export_policy()
    assert [policy.act([1], action_mask=mask) for mask in ([1, 1], [1, 0])] == [1, 0]


def mixer_loop(folder, name, kind, device=CPU, steps=512, **params):
    """On logs in which some options were forbidden, if the action has options."""
    logged(Mixer(kind), 5).to_parquet(file := folder / "log.parquet")
    settings = {"dataset": file, "steps": steps, "env_config": {"kind": kind}}
    experiment = experiment_of(
        MIXER, algorithm=name, params={"minibatch_size": 32} | params, **settings
    )
    envs = EnvSource.of(experiment).plain_batch(1)
    dataset, decoder = read_dataset(str(file), envs.encoder, envs.decoder), envs.decoder
    taken = decoder.encoded(dataset.raw_actions)[:, : decoder.num_options] > 0
    dataset.masks = taken | (np.random.default_rng(0).random(taken.shape) < 0.7)
    return OfflineLoop(
        experiment, (envs.encoder.space, decoder.space), dataset, kind != "amounts", device
    )


@pytest.mark.parametrize("kind", ["lever", "levers", "amounts", "both"])
@pytest.mark.parametrize("name", NAMES)
def test_both_engines_give_the_same_gradient(name, kind, tmp_path):
    results = []
    for engine in ("torch", "compiled"):
        loop = mixer_loop(tmp_path, name, kind, engine=engine, squash_actions=kind == "both")
        learner, rng = loop.learner, np.random.default_rng(1)
        for network in (learner.network, learner.target):
            network.weights.copy_(torch.tensor(rng.normal(0, 0.2, len(network.weights))))
        batch = learner.minibatches(loop.sample()[0].steps)[0]
        learner.engine.differentiate(
            learner.with_candidates(batch, rng) if name == "cql" else batch
        )
        results.append((learner.gradient.numpy(), learner.engine.diagnostics()))
    (expected, reported), (gradient, diagnostics) = results
    assert np.abs(expected[-50:]).max() > 1e-4
    np.testing.assert_allclose(gradient, expected, atol=2e-4 * np.abs(expected).max())
    np.testing.assert_allclose(diagnostics, reported, rtol=1e-3, atol=1e-5)


def test_iqls_losses_and_weights_by_hand(tmp_path):
    """V is 1 and each Q is 3 everywhere, apart from the target networks, which give 0 and 2."""
    learner = mixer_loop(tmp_path, "iql", "lever").learner
    for network, values in ((learner.network, (1, 3, 3)), (learner.target, (9, 0, 2))):
        network.weights.zero_()
        for critic, value in zip(network.critic, values, strict=True):
            critic.terms[-1][1].data.fill_(value)
    state, action, one = torch.zeros(1, 1), torch.zeros(1, 1, 3), torch.ones(1)
    batch = losses.Minibatch(state, None, None, action, 0.5 * one, 0.5 * one, state, None)
    params = IQLParams(expectile=0.9, beta=2, normalize_advantages=False)
    judged = losses.iql(learner.network, learner.target, batch, params)
    assert judged.weights.item() == pytest.approx(math.exp(2 * (0 - 1)))
    assert judged.value_loss.item() == pytest.approx(0.1 * 1 + 2 * 0.5 * (3 - (0.5 + 0.5 * 1)) ** 2)


@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_exact_and_a_gpu_learns_the_same(name, tmp_path):
    whole = mixer_loop(tmp_path, name, "both", engine="torch")
    whole.train_until(256)
    whole.save(tmp_path)
    whole.train_until(512)
    (resumed := mixer_loop(tmp_path, name, "both", engine="torch")).load(tmp_path)
    assert resumed.train_until(512).notices == {}
    assert resumed.export_policy()._files() == whole.export_policy()._files()
    with simulated_gpu():
        (on_gpu := mixer_loop(tmp_path, name, "both", GPU)).load(tmp_path)
        on_gpu.train_until(512)
        tensors = on_gpu.export_policy()._network.tensors
    for key, expected in whole.export_policy()._network.tensors.items():
        np.testing.assert_allclose(tensors[key], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["marwil", "iql"])
def test_a_time_limit_is_no_end_of_the_task(name, tmp_path):
    """One a step for ever is worth 5 here. If episodes of three steps ended it, at most 2.44."""
    logged(gymnasium.wrappers.TimeLimit(Throttle(), 3), 20).to_csv(tmp_path / "log.csv")
    params = {"gamma": 0.8, "normalize_rewards": False, "lr": 0.01, "minibatch_size": 8}
    params |= {"weight_decay": 0} | ({"tau": 0.5} if name == "iql" else {})
    trainer, metrics = trained(
        "tests.known_envs:Throttle", name, 3000, dataset=tmp_path, params=params
    )
    network = trainer.learner.network
    assert network.value[0](network.normalize(torch.ones(1, 1))).item() == pytest.approx(5, abs=0.3)
    assert (metrics["train/return_mean"], metrics["train/episode_length_mean"]) == (3, 3)


@pytest.mark.parametrize("name", ["marwil", "cql", "iql"])
def test_the_best_logged_action_wins_beside_a_large_constant_and_no_other(name, tmp_path):
    """Lever 6 is never logged, and the trend would suggest it. Lever 5 is rare, and pays more."""
    levers = np.random.default_rng(0).choice([4, 5], 400, p=[0.8, 0.2])
    rows = {"episode": range(400), "obs": np.linspace(999, 1001, 400), "action": levers}
    pd.DataFrame(rows | {"reward": 1e4 + levers, "terminated": 1}).to_csv(tmp_path / "log.csv")
    trainer, _ = trained(MIXER, name, 60_000, dataset=tmp_path, env_config={"kind": "lever"})
    assert set(trainer.export_policy().act_batch(np.float32([[999], [1000], [1001]]))) == {5}


def test_divergence_is_named(tmp_path):
    with pytest.raises(RunError, match="diverged"), np.errstate(all="ignore"):
        mixer_loop(tmp_path, "iql", "amounts", lr=1e30, weight_decay=0).train_until(512)


@pytest.mark.parametrize("is_squashed", [False, True])
def test_it_acts_the_same_as_onnx(is_squashed, tmp_path):
    loop = mixer_loop(tmp_path, "iql", "amounts", lr=0.05, squash_actions=is_squashed)
    loop.train_until(512)
    export_onnx(policy := loop.export_policy(), file := tmp_path / "policy.onnx")
    observations = np.float32([[950], [999.5], [1001]])
    (actions,) = onnxruntime.InferenceSession(file).run(["action"], {"observation": observations})
    np.testing.assert_allclose(actions, list(map(policy.act, observations)), atol=1e-3)


@pytest.mark.parametrize(
    ("first", "then"), [("bc", "ppo"), ("iql", "ppo"), ("sac", "iql"), ("ppo", "bc")]
)
def test_a_run_starts_as_the_policy_that_it_is_given(first, then, tmp_path):
    logged(Mixer("amounts"), 5).to_csv(file := tmp_path / "log.csv")

    def run(name, **settings):
        settings |= {"dataset": str(file)} if name in NAMES else {}
        return train(MIXER, algorithm=name, steps=256, env_config={"kind": "amounts"}, **settings)[
            0
        ]

    start = run(first)
    later = run(then, init_from=str(start.policy_dir), **{"params.lr": 1e-9})
    observations = np.float32([[999], [1000.2], [1001]])
    before, after = (
        load_policy(each).act_batch(observations, sample=False) for each in (start, later)
    )
    np.testing.assert_allclose(after, before, atol=1e-3)


def test_a_policy_with_memory_is_no_start(tmp_path):
    start, _ = train(MIXER, steps=64, policy={"frames": 2})
    with pytest.raises(InputError, match="trains a plain MLP"):
        train(MIXER, algorithm="bc", dataset=str(tmp_path), init_from=str(start.policy_dir))
