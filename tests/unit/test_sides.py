"""Which agents share a policy, and who is on which side."""

import numpy as np
import pytest
from gymnasium import spaces

from rollyard import InputError
from rollyard.config.agents import AgentSettings
from rollyard.config.loading import from_yaml, to_yaml
from rollyard.tasks.env.multi.roster import Roster
from rollyard.tasks.env.multi.sides import relations_in
from tests import games
from tests.unit.test_games import check


def roster_of(agents, **settings):
    """An agent whose name has "big" has other spaces."""
    both = {a: (games.CLOCK, spaces.Discrete(3 if "big" in a else 2)) for a in agents.split()}
    return Roster.of(both, AgentSettings(**settings))


def test_agents_share_a_policy_by_their_names_or_as_they_are_told():
    agents = "car_0 car_1 car_big bus-1 bus-2 7 8"
    assert roster_of(agents).policies == {
        "car": ["car_0", "car_1"],
        "car_big": ["car_big"],
        "bus": ["bus-1", "bus-2"],
        "agent": ["7", "8"],
    }
    told = roster_of(
        agents, policies={"road": ["car_?", "bus*"]}, fixed={7: "random", "*2": "random"}
    )
    assert told.policies == {
        "road": ["car_0", "car_1", "bus-1"],
        "car_big": ["car_big"],
        "agent": ["8"],
    }
    assert told.fixed == {"7": "random", "bus-2": "random"}


def test_in_self_play_the_seats_of_each_side_share_policies_in_their_order():
    roster = roster_of("red_a red_big blue_a blue_big", sides=["red*", "blue*"], self_play="league")
    assert list(roster.policies.values()) == [["red_a", "blue_a"], ["red_big", "blue_big"]]


@pytest.mark.parametrize(
    ("env", "settings", "sides"),
    [
        ("Repeat", {}, [["*"]]),
        ("Repeat", {"env_config": {"count": 6, "own_rewards": True}}, [["*"]]),
        ("Higher", {}, []),
        ("pettingzoo.classic.tictactoe_v3", {}, []),
        ("mpe2.simple_spread_v4:env", {}, [["*"]]),
        ("mpe2.simple_tag_v4", {}, [["adversary_*"]]),
        ("mpe2.simple_adversary_v3", {}, [["agent_*"]]),
    ],
)
def test_random_play_shows_who_competes(env, settings, sides):
    found = check(env, **settings)
    assert found.experiment.agents.sides == sides
    assert ("are one team" in found.notices["sides"]) == (sides == [["*"]])
    assert from_yaml(to_yaml(found.experiment), "stored") == found.experiment


@pytest.mark.slow
def test_a_rare_zero_sum_reward_shows_rivals_or_else_the_sides_are_asked_for():
    assert check("Lock").experiment.agents.sides == []
    unreachable = {"code": [0, 3, 1, 2] * 3}
    with pytest.raises(InputError, match=r"agents\.sides: .* nothing shows who competes"):
        check("Lock", env_config=unreachable)
    found = check("Lock", env_config=unreachable, agents={"self_play": "latest"})
    assert found.experiment.agents.sides == []


def test_play_that_the_clock_cuts_short_does_not_make_a_team(monkeypatch):
    monkeypatch.setattr("rollyard.tasks.env.multi.sides._MOST_SECONDS", 0)
    with pytest.raises(InputError, match=r"agents\.sides: this env is too slow"):
        check("Lock")


def test_rewards_that_only_drift_make_no_rivals():
    rng = np.random.default_rng(0)
    for _ in range(50):
        pairs = rng.standard_t(2, size=(40, 2, 25, 5)).cumsum(axis=2)
        assert not relations_in(list(pairs), []).rivals.any()


def test_luck_that_rivals_share_does_not_make_them_a_team():
    class Market(games.Higher):
        def reset(self, seed=None, options=None):
            self.demand = np.random.default_rng(seed).uniform(0, 100)
            return super().reset()

        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {a: r + self.demand for a, r in rewards.items()}, *rest

    assert check("Higher", Market).experiment.agents.sides == []
