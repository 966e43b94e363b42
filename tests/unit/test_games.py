"""Envs with several agents: their APIs, their compiled twins, and bad input."""

import contextlib

import numpy as np
import pettingzoo
import pytest
from pettingzoo.utils import OrderEnforcingWrapper

from rollyard import InputError
from rollyard.cli import check_report
from rollyard.config.agents import AgentSettings
from rollyard.environment.checks.game_survey import survey
from rollyard.environment.multi_agent.source import GameSource
from tests import games
from tests.trials import checked, experiment_of


def check(env, factory=None, **settings):
    name = env if "." in env else f"tests.games:{env}"
    return checked(experiment_of(name, **{"agents": {}} | settings), factory)


def batch_of(env, size=1, is_fastest=False, groups=None, **settings):
    source = GameSource(env, **settings)
    make = source.fastest_batch if is_fastest else source.plain_batch
    return contextlib.closing(make(source.game(), size, groups, with_states=True))


def test_a_compiled_batch_equals_the_same_env_called_from_python():
    groups, rng = [["a_0", "a_1"], ["b_0"]], np.random.default_rng(0)
    with (
        batch_of(games.Walkers, 4, True, groups) as fast,
        batch_of(games.Walkers, 4, False, groups) as plain,
    ):
        assert (fast.kind, plain.kind) == ("compiled", "python")
        fast.reset(range(4))
        plain.reset(range(4))
        ends = np.zeros(2)
        for _ in range(30):
            for one, other in zip(fast.groups, plain.groups, strict=True):
                one.values[:] = other.values[:] = rng.integers(2, size=one.values.shape)
            fast.step()
            plain.step()
            for name in ("rewards", "terminated", "truncated", "ended", "acting", "states"):
                assert np.array_equal(getattr(fast, name), getattr(plain, name)), name
            cut = plain.truncated[0]
            assert np.array_equal(fast.final_states[cut], plain.final_states[cut])
            for one, other in zip(fast.seats, plain.seats, strict=True):
                assert np.array_equal(one.inputs.features, other.inputs.features)
                assert np.array_equal(
                    one.final_inputs.features[cut], other.final_inputs.features[cut]
                )
            assert repr(fast.finished) == repr(plain.finished)
            ends += cut.sum(), plain.terminated[0].sum()
    assert ends.min() > 3


@pytest.mark.parametrize("config", [{}, {"N": 4, "continuous_actions": True, "local_ratio": 0.2}])
def test_the_compiled_simple_spread_equals_the_original(config):
    from mpe2 import simple_spread_v4

    from rollyard.environment.classic.simple_spread import SimpleSpread

    twin, original, collisions = SimpleSpread(**config), simple_spread_v4.parallel_env(**config), 0
    assert twin.observation_space("agent_0") == original.observation_space("agent_0")
    assert twin.action_space("agent_0") == original.action_space("agent_0")
    (space := twin.action_space("agent_0")).seed(0)
    for seed in range(8):
        ours, theirs = twin.reset(seed), original.reset(seed)
        while original.agents:
            actions = {agent: space.sample() for agent in original.agents}
            ours, theirs = twin.step(actions), original.step(actions)
            for agent in actions:
                assert ours[0][agent] == pytest.approx(theirs[0][agent], abs=1e-4)
            assert ours[1] == pytest.approx(theirs[1], abs=1e-4)
            assert ours[2:4] == (theirs[2], theirs[3])
            collisions += len(set(ours[1].values())) > 1
        assert twin.agents == []
    assert collisions > 3


def test_only_the_unchanged_simple_spread_trains_on_its_twin():
    def kind(env="mpe2.simple_spread_v4", **settings):
        with batch_of(env, is_fastest=True, **settings) as envs:
            return envs.kind

    assert kind() == kind("mpe2.simple_spread_v4:parallel_env", config={"N": 2}) == "compiled"
    assert kind("mpe2.simple_spread_v4:env") == kind(config={"radius": 1.0}) == "python"
    assert kind(wrappers=["pettingzoo.utils:BaseParallelWrapper"]) == "python"
    assert kind(max_episode_steps=50) == "python"


def test_episodes_in_flight_are_played_again_unless_the_env_does_not_repeat_itself():
    def state_after_six_steps(envs):
        envs.reset([5, 6])
        for _ in range(6):
            envs.step()
        return envs.get_state()

    with batch_of(games.Repeat, 2) as first, batch_of(games.Repeat, 2) as second:
        assert second.set_state(state_after_six_steps(first))
        for _ in range(2):
            first.step()
            second.step()
        assert repr(first.finished) == repr(second.finished) != "[]"

    class Unseeded(games.Repeat):
        def reset(self, seed=None, options=None):
            return super().reset(None)

    with batch_of(Unseeded, 2, config={"count": 20}) as envs:
        assert not envs.set_state(state_after_six_steps(envs))


@pytest.mark.parametrize(
    ("env", "api", "kind", "name"),
    [
        ("classic/tictactoe-v3", "PettingZoo AEC", "python", "tictactoe_v3"),
        ("classic/rps", "PettingZoo Parallel", "python", "rps"),
        ("mpe/simple_spread-v4", "PettingZoo Parallel", "compiled", "simple_spread_v4"),
    ],
)
def test_a_name_in_pettingzoos_registry_is_found(env, api, kind, name):
    experiment = experiment_of(env)
    with batch_of(env, is_fastest=True) as envs:
        assert (GameSource.of(experiment).game().api, envs.kind) == (api, kind)
    assert (experiment.name, experiment.agents) == (name, AgentSettings())


def test_a_registry_name_has_its_modules_preset_takes_settings_and_may_be_the_users_own():
    named = "classic/connect_four-v3", "pettingzoo.classic.connect_four_v3"
    assert [experiment_of(each, algorithm="alphazero").steps for each in named] == [600_000] * 2
    assert GameSource("classic/rps-v2", {"num_actions": 5}).game().spaces["player_0"][1].n == 5
    with pytest.raises(InputError, match="Available version: v3"):
        GameSource("classic/tictactoe-v2").game()
    pettingzoo.register("parallel", "yard/docks-v0", games.Docks, kwargs={"count": 2})
    try:
        assert list(GameSource("tests.games:yard/docks-v0").game().ids) == ["truck_1", "truck_2"]
    finally:
        del pettingzoo.parallel_registry["yard/docks-v0"]


def test_rllibs_agents_have_one_order_in_every_process():
    def make():
        env = games.rllib_turns({})
        env.possible_agents = ["car_10", "bus", "car_9"]
        env.get_observation_space = env.get_action_space = lambda agent: games.CLOCK
        return env

    assert list(GameSource(make).game().ids) == ["bus", "car_9", "car_10"]


def test_a_state_that_is_data_is_none_and_one_that_needs_its_agents_ends_as_it_was():
    class Keeping(games.Turns):
        def reset(self, seed=None, options=None):
            self.state = {}
            super().reset()

    class Listing(games.Shifts):
        def state(self):
            return np.stack([np.full(1, self.time) for _ in self.agents]).max(axis=0)

    with batch_of(lambda: OrderEnforcingWrapper(Keeping())) as envs:
        assert (envs.has_own_state, envs.states.shape) == (False, (1, 2))
    with batch_of(Listing) as envs:
        envs.reset([0])
        for _ in range(5):
            envs.step()
        assert (envs.final_states.item(), envs.states.item()) == (4, 0)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (
            "Repeat",
            {"agents": {"policies": {"a": "eko_*"}}},
            r"eko_\* matches no agent.*echo_0, echo_1",
        ),
        ("Repeat", {"agents": {"fixed": {"echo_2": "random"}}}, "echo_2 matches no agent"),
        ("Repeat", {"agents": {"fixed": {"*": "random"}}}, "Leave at least one"),
        ("Repeat", {"agents": {"policies": {"a": "*", "b": "*1"}}}, "echo_1 is matched by both"),
        (
            "Unequal",
            {"agents": {"policies": {"all": "*"}}},
            "dial has the observation space.*share",
        ),
        (
            "Higher",
            {"algorithm": "qmix"},
            "north competes with south.*fit this env: ppo, dqn, mappo",
        ),
        (
            "Repeat",
            {"algorithm": "vdn", "env_config": {"own_rewards": True}},
            "common to the trained agents, and here each has its own",
        ),
        ("Unequal", {"agents": {"self_play": "latest"}}, "self_play needs seats that are alike"),
        ("mpe2.simple_tag_v4", {"agents": {"self_play": "league"}}, "needs seats that are alike"),
        ("Repeat", {"agents": {"self_play": "latest"}}, "all on one side"),
        ("Repeat", {"evaluation": {"opponent": "random"}}, "all the agents are on one side"),
        ("Unequal", {"algorithm": "dqn"}, "dial has continuous actions.*ppo, mappo, maddpg"),
        ("Turns", {"algorithm": "maddpg", "agents": {"sides": []}}, "act at the same time"),
        ("rllib_turns", {"algorithm": "vdn", "agents": {"sides": ["*"]}}, "act at the same time"),
        (
            "Repeat",
            {"algorithm": "sac"},
            "sac trains one agent.*ppo, dqn, mappo, vdn, qmix, maddpg",
        ),
        (
            "Higher",
            {"algorithm": "maddpg", "agents": {"self_play": "league"}},
            "Use ppo, mappo or dqn",
        ),
        ("Repeat", {"agents": {"league_size": 3}}, "is for self_play: league"),
        (
            "Shifts",
            {"objective": {"maximize": "info.tim"}, "agents": {"sides": ["*"]}},
            "Did you mean info.time",
        ),
        ("Repeat", {"resources": {"learners": 2}}, "learners: with several agents"),
        (
            "Repeat",
            {"agents": {"fixed": {"echo_0": "no/such/run"}}},
            "agents.fixed: .*does not exist",
        ),
        (
            "Turns",
            {"agents": {"fixed": {"black": "tests.games:high"}}},
            "rule for black.*an action",
        ),
        ("Repeat", {"curriculum": [{"env_config": {"count": 3}}]}, "must stay the same"),
        (
            "Repeat",
            {"algorithm": "qmix", "steps": 1e9, "params.buffer_size": 1e8, "policy.frames": 64},
            "GiB",
        ),
        ("tests.known_envs:Dial", {"algorithm": "mappo"}, "is no env of several agents"),
    ],
)
def test_bad_input_is_refused_before_training(env, settings, message):
    with pytest.raises(InputError, match=message):
        check(env, **settings)


def broken(change, base=games.Shifts):
    """`change` edits the list of what a step returns."""

    class Broken(base):
        def step(self, actions):
            result = list(super().step(actions))
            return change(self, result) or result

    return Broken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda env, result: result[:4], r"`step` must return \(observations, rewards"),
        (lambda env, result: result.__setitem__(1, 0.5), "the rewards from `step` must be a dict"),
        (
            lambda env, result: result[0].clear(),
            "early is to act, and the env gave it no observation",
        ),
        (lambda env, result: result[1].update(ghost=1), "'ghost', who is not among its possible"),
        (
            lambda env, result: result[1].update(steady=[1, 2]),
            "reward of steady is .* not one number",
        ),
        (lambda env, result: result[1].update(steady=np.nan), "nan for the reward of steady"),
        (
            lambda env, result: result[0].update(steady=[1, 2]),
            r"for steady, observation has shape \(2,\)",
        ),
        (
            lambda env, result: result[0].update(steady=[np.inf]),
            r"inf for observation\[0\] of steady",
        ),
        (lambda env, result: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_check_names_a_breach_that_stops_training(change, message):
    found = survey(GameSource(broken(change)))
    assert not found.can_train
    with pytest.raises(InputError, match=message):
        check("Shifts", broken(change))
    with pytest.raises(InputError, match=message):
        raise InputError(found.breaches[0].text)


def test_check_names_the_breaches_that_training_lives_with():
    class Forgetful(games.Turns):
        def _accumulate_rewards(self):
            self._cumulative_rewards = dict.fromkeys(self.agents, 7)

    def sloppy(env, result):
        result[2].clear()
        result[0]["steady"] = np.array([-1.0])

    texts = [each.text for each in survey(GameSource(broken(sloppy))).breaches if not each.fatal]
    assert [text[:40] for text in texts] == [
        "early left `agents` with no termination ",
        "for steady, observation is float64 and i",
        "for steady, observation[0] is -1, below ",
    ]
    found = survey(GameSource(Forgetful))
    assert "`last()` gave" in found.breaches[0].text
    assert set(found.agents["black"].episode_returns) == {21}


def test_check_reports_on_each_agent():
    found = survey(GameSource(games.Shifts))
    fields, text = check_report.as_json(found), check_report.as_text(found)
    means = {name: agent["episode_return"]["mean"] for name, agent in fields["agents"].items()}
    assert means == {"early": 3, "steady": 150, "late": 900}
    assert (fields["ok"], fields["breaches"], fields["state_size"]) == (True, [], 1)
    assert "PettingZoo Parallel, with 3 agents" in text
    assert "late, which acted" in text
    masked = survey(GameSource(games.Repeat))
    assert (masked.agents["echo_1"].action_masks, masked.seeding) == (
        "info['action_mask']",
        "works",
    )
