"""Bounds that teach: the costs, their prices, and what is said of the result."""

import numpy as np
import pytest

import rollyard
from rollyard import InputError, RunError
from rollyard.api.policies import broken_bounds
from rollyard.cli.summary import run_text
from rollyard.config.goals import Objective
from rollyard.core.records import MeanAndError
from rollyard.sampling.costs import CostMeter
from rollyard.storage.journal import series
from rollyard.training.multipliers import Multipliers
from tests.trials import checked, experiment_of, train

OFFERS, THROTTLE = "tests.plants:Offers", "tests.plants:Throttle"
QUICK = {"num_envs": 8, "rollout_steps": 40, "lr": 3e-3, "epochs": 4, "gamma": 0.9}
SMALL = {"policy": {"hidden": [16]}, "evaluation": {"episodes": 200}}


def bounded(limit, measure="info.cost"):
    return {"subject_to": {measure: f"<= {limit}"}}


def measured(meter, costs, ended, prices=None):
    """Of one env whose steps each pay 1."""
    costs, ended = np.float64(costs)[:, None], np.array(ended, bool)[:, None]
    return meter.measure(np.ones_like(costs), costs[..., None], np.ones_like(ended), ended, prices)


def test_the_steps_costs_add_up_to_each_measure_across_rollouts():
    bounds = {"info.cost": "<= 3", "length": ">= 2", "chance(info.cost > 4)": "<= 0.1"}
    meter = CostMeter(Objective(subject_to=bounds).bounds, 1)
    first = measured(meter, [1, 2, 3], [0, 1, 0])
    second = measured(meter, [2, 5, 1], [0, 1, 0], np.array([1.0, 10, 100]))
    assert first.episodes.tolist() == [[3, -2, 0]]
    assert second.episodes.tolist() == [[10, -3, 1]]
    assert second.steps[:, 0].tolist() == [[2, -1, 1.25], [5, -1, 1.25], [1, -1, 0]]
    assert second.charges[:, 0].tolist() == [117, 120, -9]
    with pytest.raises(RunError, match=r"gave nan for info\.cost"):
        measured(meter, [np.nan], [0])


def steered(scale, limit, rounds=400):
    """A policy that lags behind its best answer, at which a price of 1 costs 10 an episode."""
    bounds, rng = Objective(**bounded(limit * scale)).bounds, np.random.default_rng(0)
    meter, multipliers, cost = (
        CostMeter(bounds, 1),
        Multipliers(bounds, 20 * rounds, lambda _: 30),
        20,
    )
    for _ in range(rounds):
        cost += 0.2 * (20 / (1 + scale * multipliers.prices[0]) - cost)
        costs = scale * cost * rng.uniform(0.5, 1.5, 20)
        multipliers.update([measured(meter, costs, [1] * 20)], 20)
    return cost, multipliers


def test_the_price_settles_just_inside_the_bound_at_any_scale_and_is_zero_if_that_is_slack():
    (cost, usual), (tiny_cost, tiny), (free_cost, free) = (
        steered(1, 10),
        steered(1e-4, 10),
        steered(1, 30),
    )
    assert 8 < cost < 9.5
    assert (tiny_cost, 1e-4 * tiny.prices[0]) == pytest.approx((cost, usual.prices[0]), rel=0.01)
    assert (free_cost, free.prices[0]) == (20, 0)


def test_the_aim_moves_if_the_deployed_policy_clearly_costs_more_than_the_exploring_one():
    cost, multipliers = steered(1, 10)
    (before,) = multipliers.aims
    multipliers.correct({"info.cost": MeanAndError(cost + 0.5, 3.0)})
    assert multipliers.aims[0] == pytest.approx(before, abs=0.05)
    multipliers.correct({"info.cost": MeanAndError(2 * cost, 0.1)})
    assert multipliers.aims[0] < before - 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "limit", "least"),
    [
        (OFFERS, {"steps": 30_000, "params": QUICK}, 5, 3.2),
        (OFFERS, {"steps": 20_000, "algorithm": "dqn", "env_config.price": 1000}, 5000, 3.1),
        (THROTTLE, {"steps": 40_000, "params": QUICK, "env_config.drag": 0.001}, 0.0025, 4.6),
        (THROTTLE, {"steps": 8000, "algorithm": "sac"}, 2.5, 4.3),
        ("tests.plants:Pumps", {"steps": 30_000, "params": QUICK, "agents": {}}, 2.5, 4.3),
    ],
    ids=["ppo", "dqn", "ppo, compiled", "sac", "a team"],
)
def test_a_policy_learns_to_spend_its_budget_and_no_more(env, settings, limit, least):
    result, _ = train(env, objective=bounded(limit), **settings, **SMALL)
    judged, events = result.score.objective, result._folder.events()
    low, high = judged.constraints_ci95["info.cost"]
    assert low <= judged.constraints["info.cost"] <= min(high, limit)
    assert result.score.return_mean > least
    assert not any("constraint" in warning for warning in result.warnings)
    assert series(events, "train/bound/info.cost")[-1][1] == limit
    assert max(price for _, price in series(events, "train/price/info.cost")) > 0


def test_a_chance_is_taught_too():
    objective = bounded(0.2, "chance(info.cost > 5)")
    score = train(OFFERS, objective=objective, steps=30_000, params=QUICK, **SMALL)[0].score
    assert score.objective.constraints["chance of info.cost above 5"] <= 0.2
    assert score.return_mean > 2


def test_a_policy_that_always_passes_a_threshold_learns_to_stop_and_not_to_wait():
    objective = bounded(0.1, "chance(info.cost > 0.4)")
    result, _ = train(THROTTLE, objective=objective, steps=40_000, params=QUICK, **SMALL)
    assert (result.score.objective.broken, result.score.return_mean > 1) == ([], True)
    assert "'env_kind': 'compiled'" in str(result._folder.events())


def test_a_bound_that_does_not_teach_leaves_training_as_it_is():
    settings = {"steps": 1600, "params": QUICK, "policy": {"activation": "tanh"}}
    free, _ = train(OFFERS, **settings)
    choosing, _ = train(OFFERS, objective=bounded(1) | {"teach": False}, **settings)
    curves = [series(each._folder.events(), "train/return_mean") for each in (free, choosing)]
    assert curves[0] == curves[1] != []


def test_a_bound_that_nothing_met_is_named_wherever_the_policy_is_offered():
    result, _ = train(OFFERS, objective=bounded(-1), steps=1600, params=QUICK)
    assert "breaks a constraint: info.cost is" in run_text(result)
    assert "must be <= -1" in broken_bounds(result.run_dir)[0]
    assert rollyard.evaluate(result.run_dir, episodes=5).objective.broken


def test_an_algorithm_that_cannot_learn_from_a_cost_says_so():
    _, notices = train(
        "FrozenLake-v1", algorithm="value_iteration", objective=bounded(90, "length")
    )
    assert any("does not learn to keep length within bounds" in notice for notice in notices)


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (bounded(1, "info.cots"), "cots.*cost"),
        (bounded(5, "chance(info.cost > 1)"), "For 5%, write 0.05"),
        (bounded(0.1, "chance(cost > 1)"), r"a chance is of return, length or info\.KEY"),
    ],
)
@pytest.mark.parametrize("env", [OFFERS, THROTTLE])
def test_a_bound_that_cannot_be_measured_is_refused_before_training(env, objective, cause):
    with pytest.raises(InputError, match=f"(?s){cause}"):
        checked(experiment_of(env, objective=objective))


def test_smoothness_is_paid_in_training_alone():
    def run(smoothness):
        params = QUICK | {"action_smoothness": smoothness, "action_noise": "white"}
        settings = {"steps": 12_000, "params": params, "evaluation.every": 12_000}
        settings["policy.log_std_init"] = -1.5  # so that little of the noise is clipped
        result, _ = train("tests.plants:Flicker", **settings)
        policy = rollyard.load_policy(result.run_dir)
        low, high = (policy.act(np.float32([target]))[0] for target in (0, 1))
        assert result.score.return_mean == pytest.approx(-5 * (low**2 + (1 - high) ** 2), abs=1e-4)
        return high - low

    # A swing s costs (1 - s)² / 4 of the reward, and 0.25 (2 s)² on nine steps of ten.
    assert (run(0) > 0.9, run(0.25)) == (True, pytest.approx(0.22, abs=0.1))
    with pytest.raises(InputError, match="this is for continuous actions"):
        checked(experiment_of(OFFERS, params={"action_smoothness": 1}))
