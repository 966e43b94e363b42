"""The envs in envs/, and their heuristics."""

import functools
from pathlib import Path

import numpy as np
import pytest

from envs.ad_auction import AdAuction
from envs.bin_packing import BinPacking, best_fit, sum_of_squares
from envs.dispatch import Dispatch, best_fee_an_hour
from envs.gantry_crane import ANGLE, CABLE, LOAD_MASS, AntiSway, GantryCrane
from envs.inventory import Inventory, base_stock
from envs.transmitters import Transmitters, most_traffic_for_its_conflicts
from rollyard.api.checking import check
from rollyard.config.loading import resolve

TUNING = Path(__file__).parents[2] / "tuning"


def mean_return(env, make_rule, episodes):
    total = 0
    for seed in range(episodes):
        (observation, _), ends, rule = env.reset(seed=seed), [False], make_rule()
        while not any(ends):
            observation, reward, *ends, _ = env.step(rule(observation))
            total += reward
    return total / episodes


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "inventory",
        "bin_packing",
        "gantry_crane",
        "drone_hover",
        "battery",
        "heater",
        "dispatch",
        "transmitters",
    ],
)
def test_each_example_keeps_the_contract(name):
    found = check(resolve(TUNING / f"{name}.yaml"))
    assert (found.breaches, found.notices, found.seeding) == ([], {}, "works")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sides"), [("warehouse", "are one team"), ("ad_auction", "compete")]
)
def test_each_example_with_several_agents_keeps_the_contract(name, sides):
    found = check(resolve(TUNING / f"{name}.yaml"))
    assert (found.breaches, list(found.notices), found.seeding) == ([], ["sides"], "works")
    assert sides in found.notices["sides"]


def test_the_highest_bid_is_paid_and_a_spent_budget_ends_the_day():
    env = AdAuction(advertisers=2, budget=0.1)
    observations, _ = env.reset(seed=0)
    _, rewards, terminations, *_ = env.step({"advertiser_0": [1.0], "advertiser_1": [0.1]})
    assert rewards == {
        "advertiser_0": pytest.approx(observations["advertiser_0"][0] - 0.1),
        "advertiser_1": 0,
    }
    assert (terminations["advertiser_0"], env.agents) == (True, ["advertiser_1"])


@pytest.mark.parametrize("lead_time", [1, 3])
def test_an_order_can_be_sold_after_the_lead_time(lead_time):
    env = Inventory(lead_time, mean_demand=0)
    env.reset(seed=0)
    steps = [env.step(order) for order in (7, 0, 0, 0)]
    assert [-step[1] for step in steps] == [0] * lead_time + [7] * (4 - lead_time)


def test_the_base_stock_level_is_the_best_one():
    lower, chosen, higher = (
        mean_return(Inventory(), lambda: functools.partial(base_stock, **level), 200)  # noqa: B023
        for level in ({"level": 27}, {}, {"level": 29})
    )
    assert chosen > max(lower, higher)


def test_packing_returns_minus_the_room_left_and_its_baseline_is_the_stronger_rule():
    assert mean_return(BinPacking(10, [4], 5), lambda: best_fit, 1) == -(3 * 10 - 5 * 4)
    rules = (lambda: sum_of_squares, lambda: best_fit)
    strong, simple = (mean_return(BinPacking(), rule, 50) for rule in rules)
    assert strong > simple


def test_the_cranes_load_swings_with_a_pendulums_period():
    env = GantryCrane(load_mass=(0, 0), cable=(9.8 / np.pi**2,) * 2)  # two seconds
    env.reset(seed=0)
    start = env.state[ANGLE]
    angles = [env.step([0])[0][1] for _ in range(8)]
    assert (angles[3], angles[7]) == pytest.approx((-start, start), rel=0.02)


def test_the_cranes_physics_are_drawn_anew_and_its_controller_is_tuned():
    env, drawn = GantryCrane(), set()
    for seed in range(3):
        env.reset(seed=seed)
        drawn |= {env.state[LOAD_MASS], env.state[CABLE]}
    assert len(drawn) == 6
    tuned = mean_return(env, AntiSway, 100)
    for factor in (0.5, 2):
        other = type("Other", (AntiSway,), {"GAINS": factor * np.array(AntiSway.GAINS)})
        assert mean_return(env, other, 100) < tuned


def test_a_van_earns_the_fee_and_loses_time_and_its_rule_beats_simpler_ones():
    env = Dispatch(calls=30)
    calls, _ = env.reset(seed=0)
    later, reward, *_ = env.step(1)
    assert (reward, env.now) == pytest.approx((calls[1, 3], calls[1, 2] + 0.05))
    assert (len(later) < 30, later[:, 4].min() >= 0) == (True, True)
    rules = best_fee_an_hour, lambda c: c[:, 2].argmin(), lambda c: c[:, 4].argmin()
    strong, *simple = (mean_return(Dispatch(), lambda rule=rule: rule, 100) for rule in rules)
    assert strong > max(simple)


def test_a_transmitter_silences_its_neighbours_and_its_rule_beats_the_greediest():
    env = Transmitters()
    graph, _ = env.reset(seed=0)
    neighbours = np.count_nonzero(graph.edge_links == 3)
    later, reward, *_ = env.step(3)
    assert (len(later.nodes), reward) == (19 - neighbours, graph.nodes[3, 0])
    rules = most_traffic_for_its_conflicts, lambda graph: graph.nodes.argmax()
    strong, simple = (mean_return(env, lambda rule=rule: rule, 100) for rule in rules)
    assert strong > simple + 0.2
