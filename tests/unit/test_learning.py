import numpy as np
import pytest

from rollyard import RunError
from rollyard.tasks.env.single.score import ScoreSettings, score
from tests.known_envs import Dial, Endless, TwoSteps
from tests.workbench import Workbench

SMALL = {"num_envs": 4, "rollout_steps": 20, "minibatch_size": 80, "epochs": 4, "lr": 3e-3}


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_time_limit_does_not_end_the_value_of_an_endless_task(engine, normalize):
    bench = Workbench(
        Endless,
        limit=5,
        gamma=0.9,
        engine=engine,
        normalize_rewards=normalize,
        **SMALL | {"lr": 2e-2},
    )
    bench.train(12_000)
    assert bench.values(np.ones((1, 1), np.float32)) == pytest.approx([10], abs=0.05)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_final_reward_reaches_the_step_before_at_lambda_zero(engine):
    bench = Workbench(TwoSteps, gamma=0.99, gae_lambda=0.0, engine=engine, **SMALL)
    bench.train(6000)
    assert bench.values(np.eye(3, dtype=np.float32)[:2]) == pytest.approx([0.99, 1], abs=0.002)


class Flickering(Endless):
    """Pays 0 and 2 in turn."""

    reward = 0.0

    def step(self, action):
        observation, _, *rest = super().step(action)
        self.reward = 2 - self.reward
        return observation, self.reward, *rest


def test_levelling_finds_a_constant_value_in_one_update():
    bench = Workbench(Flickering, gamma=0.9, **SMALL | {"lr": 1e-9})
    bench.train(1)
    assert bench.values(np.ones((1, 1), np.float32)) == pytest.approx([10], abs=1e-4)


@pytest.mark.parametrize("seed", [100, 102])
def test_a_goal_is_found_where_every_other_step_costs_the_same(seed):
    """With the critic levelled from the start, these two seeds never find it."""
    bench = Workbench("Acrobot-v1", seed=seed, epochs=4)
    bench.train(100_000)
    assert score(bench.policy(), bench.source, ScoreSettings(10, seed=0)).return_mean > -200


def test_the_critic_learns_returns_in_the_hundreds():
    reports = Workbench("Pendulum-v1").train(60_000)
    explained = [report["explained_variance"] for report in reports]
    assert reports[-1]["reward_scale"] > 100
    assert explained[0] < 0.5 < 0.9 < np.mean(explained[-5:])


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"scale": 1e-8},
        {"scale": 1e8},
        {"bonus": 200.0},
        {"centre": 0.0, "spread": 1e-6},
        {"centre": 0.0, "spread": 1e6},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_defaults_learn_whatever_the_scale(config):
    bench = Workbench(Dial, config)
    bench.train(60_000)
    result = score(bench.policy(), bench.source, ScoreSettings(20, seed=0))
    miss = config.get("bonus", 0) - result.return_mean / 10 / config.get("scale", 1)
    assert miss < 0.4  # the best constant action misses by 2


def test_the_scale_of_rewards_changes_nothing():
    small, large = (Workbench(Dial, {"scale": scale}, **SMALL) for scale in (2.0**-30, 2.0**30))
    for bench in (small, large):
        bench.train(800)
    np.testing.assert_array_equal(small.network.weights, large.network.weights)


def test_a_batch_that_does_not_divide_evenly_learns():
    bench = Workbench("CartPole-v1", num_envs=7, rollout_steps=73, minibatch_size=170, epochs=4)
    bench.train(50_000)
    assert bench.updater.adam.steps == bench.env_steps // 511 * 4 * 4
    assert score(bench.policy(), bench.source, ScoreSettings(10, seed=0)).return_mean >= 475


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_divergence_is_an_error_and_not_a_policy(engine):
    bench = Workbench(
        Dial, {"scale": 1e30}, engine=engine, normalize_rewards=False, normalize_advantages=False
    )
    with pytest.raises(RunError, match="diverged"):
        bench.train(5000)
