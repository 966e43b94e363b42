"""Intrinsic rewards and pink noise, and what a run says when it found no reward."""

import numpy as np
import pytest

from rollyard import InputError
from rollyard.sampling.bonuses import bonus_named
from rollyard.sampling.noise import pink_noise, start_pink_noise
from tests.known_envs import Counter, Dial, Simulator
from tests.tasks import Lock
from tests.trials import checked, experiment_of, train, trained
from tests.unit.test_learning_tasks import replay
from tests.workbench import Workbench

LOCK, BONUSES = "tests.tasks:Lock", ["count", "rnd", "icm"]
ON_THE_LOCK = {"num_envs": 8, "rollout_steps": 64, "minibatch_size": 128, "epochs": 4}
ON_THE_LOCK |= {"entropy_coef": 0.03}


def test_by_default_ppo_opens_the_lock():
    assert train(LOCK, steps=80_000, params=ON_THE_LOCK)[0].eval_return_mean == 1


@pytest.mark.parametrize(("env", "ties"), [("MountainCar-v0", True), ("CartPole-v1", False)])
def test_the_automatic_bonus_is_only_for_returns_that_tie(env, ties):
    found = {}
    for bonus in ("auto", "none"):
        trainer, metrics = trained(env, "ppo", 8192, params={"exploration": bonus, "epochs": 1})
        found[bonus] = trainer.learner.network.weights.tolist()
        assert ("train/novelty" in metrics) == (ties and bonus == "auto")
    assert (found["auto"] != found["none"]) == ties


def test_pink_noise_turns_white_after_its_steps():
    def correlation(rollout):
        actions = rollout.raw_actions[..., 0]
        return np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1]

    bench = Workbench(Dial, action_noise="pink", pink_steps=2048)
    assert correlation(bench.collect()) > 0.6
    assert abs(correlation(bench.collect())) < 0.1


def test_without_a_bonus_ppo_never_opens_the_lock_and_says_what_would_help():
    result, _ = train(LOCK, steps=80_000, params=ON_THE_LOCK | {"exploration": "none"})
    assert result.eval_return_mean == 0
    (warning,) = (text for text in result.warnings if "Every reward in training was 0" in text)
    assert "params.exploration (rnd, count or icm)" in warning
    assert "params.action_noise=pink" in warning


@pytest.mark.parametrize("bonus", BONUSES)
def test_ppo_opens_it_with_each_bonus_which_no_return_includes(bonus):
    trainer, metrics = trained(LOCK, "ppo", 80_000, params=ON_THE_LOCK | {"exploration": bonus})
    assert replay(trainer.export_policy(), Lock(), 1) == metrics["train/return_max"] == 1
    assert metrics["train/novelty"] > 0


def test_dqn_opens_it_by_counting():
    trainer, metrics = trained(LOCK, "dqn", 40_000, params={"exploration": "count"})
    assert replay(trainer.export_policy(), Lock(), 1) == metrics["train/return_max"] == 1


@pytest.mark.parametrize(
    ("env", "algorithm", "ending"),
    [
        ("CartPole-v1", "ppo", None),  # its reward is always 1, but not its return
        ("MountainCar-v0", "dqn", "params.action_noise=pink."),
        (
            LOCK,
            "q_learning",
            "These have them: ppo, a2c, reinforce, trpo, dqn, rainbow, ddpg, td3, sac.",
        ),
    ],
)
def test_only_a_run_with_nothing_to_learn_from_is_told_to_explore(env, algorithm, ending):
    warnings = train(env, algorithm=algorithm, steps=1200)[0].warnings
    said = [text.endswith(ending) for text in warnings if text.startswith("Every reward")]
    assert said == ([] if ending is None else [True])


def test_counts_worked_by_hand():
    # It shows 1, 2 and, as it is cut short, 3. Seven steps see the 1 three times.
    config = {"terminates": False, "truncates": True}
    bench = Workbench(Counter, config, num_envs=1, rollout_steps=7)
    bonuses = bonus_named("count", bench.network, 0).rewards(bench.collect(), gamma=0.9)[:, 0]
    novelties = np.array([3, 2, 2, 3, 2, 2, 3]) ** -0.5
    assert bonuses == pytest.approx(0.1 * (novelties / novelties.mean() - 1), 1e-5)


@pytest.mark.parametrize("name", BONUSES)
def test_a_bonus_takes_any_space_and_is_restored_exactly(name):
    bench = Workbench(Simulator, policy={"frames": 2}, num_envs=2, rollout_steps=20)
    first, second = (bonus_named(name, bench.network, 0) for _ in range(2))
    known = bench.collect()
    first.rewards(known, 0.9)
    second.set_state(first.get_state())
    for rollout in (known, bench.collect()):
        bonuses = first.rewards(rollout, 0.9)
        np.testing.assert_array_equal(second.rewards(rollout, 0.9), bonuses)
        assert bonuses[~rollout.terminated].all()
        assert not bonuses[rollout.terminated].any()


def test_pink_noise_is_standard_normal_and_its_power_falls_with_the_frequency():
    rng = np.random.default_rng(0)
    state = start_pink_noise(rng, 400)
    noise = np.concatenate([pink_noise(rng, state, 16) for _ in range(64)])
    assert (noise.mean(), noise.std(), noise[0].std()) == pytest.approx((0, 1, 1), abs=0.08)
    power = (np.abs(np.fft.rfft(noise, axis=0)) ** 2).mean(axis=1)[1:256]
    assert np.polyfit(np.log(np.arange(1, 256)), np.log(power), 1)[0] == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize(("noise", "correlation"), [("white", 0), ("pink", 0.77)])
def test_ppos_actions_carry_the_noises_correlation_from_one_rollout_to_the_next(noise, correlation):
    bench = Workbench("Pendulum-v1", num_envs=2000, rollout_steps=1, action_noise=noise)
    first, second = (bench.collect().raw_actions.ravel() for _ in range(2))
    assert np.corrcoef(first, second)[0, 1] == pytest.approx(correlation, abs=0.06)


def test_pink_noise_is_refused_where_no_action_would_have_it():
    with pytest.raises(InputError, match=r"params\.action_noise: this is for continuous actions"):
        checked(experiment_of("CartPole-v1", params={"action_noise": "pink"}))
