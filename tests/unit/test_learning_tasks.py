"""Each kind of action space, mask, memory and image is learned, and acts the same once saved."""

import numpy as np
import pytest
from gymnasium import spaces

import rollyard
from rollyard.algorithms.on_policy.learner import coefficients_at
from rollyard.tasks.env.single.score import ScoreSettings, score
from tests.tasks import Echo, Recall, Shelves, Spot
from tests.workbench import Workbench

QUICK = {"num_envs": 8, "rollout_steps": 32, "minibatch_size": 128, "epochs": 4, "lr": 5e-3}
MEMORIES = "lstm", "gru", "transformer"

ANSWERS = {
    "Discrete from -1": (spaces.Discrete(3, start=-1), [-1, 1]),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 5, 3], start=[0, -2, 7]), [[0, -2, 9], [1, 1, 7]]),
    "MultiBinary": (spaces.MultiBinary(3), [[1, 0, 1], [0, 1, 1]]),
    "scalar Box": (spaces.Box(0, 5, ()), [1, 4.5]),
    "half-bounded Box": (
        spaces.Box(np.float32([0, -np.inf]), np.float32([5, np.inf])),
        [[5, -1.5], [1, 0.5]],
    ),
    "small integer Box": (spaces.Box(-2, 2, (2, 1), np.int8), [[-2, 0], [1, 2]]),
    "wide integer Box": (spaces.Box(0, 40, (1,), np.int32), [10, 33]),
    "nested": (
        spaces.Dict(
            arm=spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)]),
            gears=spaces.MultiDiscrete([2, 4]),
        ),
        [{"arm": (-0.5, 1), "gears": [0, 3]}, {"arm": (0.5, 0), "gears": [1, 1]}],
    ),
}


def saved(bench, folder):
    bench.policy().save(folder)
    return rollyard.load_policy(folder)


def replay(policy, env, episodes=20):
    """The mean return of a plain loop, as a user would write it."""
    total = 0
    for seed in range(episodes):
        policy.reset()
        (observation, info), ended = env.reset(seed=seed), False
        while not ended:
            mask = env.action_masks() if hasattr(env, "action_masks") else info.get("action_mask")
            observation, reward, ended, _, info = env.step(
                policy.act(observation, action_mask=mask)
            )
            total += reward
    return total / episodes


@pytest.mark.parametrize(
    ("kind", "engine"), [*((kind, "compiled") for kind in ANSWERS), ("nested", "torch")]
)
def test_each_kind_of_action_space_is_learned(kind, engine, tmp_path):
    bench = Workbench(lambda: Echo(*ANSWERS[kind]), engine=engine, **QUICK)
    bench.train(30_000 if "Box" in kind else 8000)
    assert replay(saved(bench, tmp_path), Echo(*ANSWERS[kind])) > 0.9


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("convention", ["observation", "info", "method"])
def test_the_best_legal_action_is_learned_under_each_kind_of_mask(convention, engine, tmp_path):
    bench = Workbench(Shelves, {"convention": convention}, engine=engine, **QUICK)
    bench.train(5000)
    assert replay(saved(bench, tmp_path), Shelves(convention)) == pytest.approx(1)
    result = score(bench.policy(), bench.source, ScoreSettings(100, seed=0))
    assert result.random_return_mean == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize(
    "policy", [*({"memory": kind} for kind in MEMORIES), {"frames": 6}], ids=str
)
def test_a_cue_is_recalled_and_forgotten_between_episodes(policy, tmp_path):
    bench = Workbench(Recall, policy=policy, **QUICK)
    bench.train(8000)
    assert replay(saved(bench, tmp_path), Recall()) == 1
    assert score(bench.policy(), bench.source, ScoreSettings(50, seed=0)).return_mean == 1


# Each of the transformer's two layers looks that many steps back.
@pytest.mark.parametrize(
    "policy", [{}, {"frames": 5}, {"memory": "transformer", "memory_steps": 2}], ids=str
)
def test_without_enough_memory_the_cue_is_a_guess(policy):
    bench = Workbench(Recall, policy=policy, **QUICK)
    bench.train(8000)
    assert score(
        bench.policy(), bench.source, ScoreSettings(400, seed=0)
    ).return_mean == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("memory", MEMORIES)
def test_sequences_in_the_update_give_the_probabilities_of_the_steps_taken(memory):
    settings = QUICK | {"lr": 1e-12, "minibatch_size": 37, "normalize_observations": False}
    bench = Workbench(Recall, limit=4, policy={"memory": memory}, sequence_steps=3, **settings)
    bench.network.actor[-1].weight.data *= 300  # so that the memory matters
    bench.collect()
    rollout = bench.collect()
    report = bench.updater.update(rollout, coefficients_at(bench.params, 0), 0)
    assert rollout.log_probs.std() > 0.3
    assert report["approx_kl"] == pytest.approx(0, abs=1e-7)


def test_a_time_limit_bootstraps_from_the_frames_and_memory_of_its_own_episode():
    policy = {"memory": "lstm", "frames": 3}
    cut, whole = (
        Workbench(Recall, limit=limit, policy=policy, num_envs=2, rollout_steps=4).collect()
        for limit in (3, None)
    )
    np.testing.assert_equal(cut.final_inputs, whole.inputs.at(3))
    assert not cut.inputs.memory[3].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{"axes": "hwc"}, {"axes": "chw"}, {"axes": "hw", "flip": True}], ids=str
)
def test_a_faint_spot_in_an_image_is_found(config, tmp_path):
    bench = Workbench(Spot, config, **QUICK | {"lr": 2e-3})
    assert bench.collect().inputs.pixels.dtype == np.uint8
    bench.train(20_000 if "flip" in config else 5000)
    assert bench.updater.engine_name == "torch"
    assert replay(saved(bench, tmp_path), Spot(**config), episodes=50) > 0.9


def test_clipped_rewards_are_learned_from_and_true_ones_reported():
    bench = Workbench(Spot, {"axes": "hw"}, clip_rewards=0.25, normalize_rewards=True, **QUICK)
    rollout = bench.collect()
    assert (rollout.returns.max(), rollout.discounted_returns.max()) == (1, 0.25)
    bench.updater.update(rollout, coefficients_at(bench.params, 0), 0)
    engine = bench.updater.engine
    values = engine.values(engine.hold(rollout.inputs.at(0))) * bench.updater.reward_scale
    assert values.mean() == pytest.approx(0.25 / 4, abs=0.04)
