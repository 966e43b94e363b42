"""Agents that come back, wait, are paid after they have left, or are listed nowhere."""

import pytest

import rollyard
from rollyard import InputError
from rollyard.config.agents import AgentSettings
from rollyard.environment.checks.game_survey import survey
from rollyard.environment.multi_agent.source import GameSource
from tests import games, staff
from tests.trials import checked, experiment_of, trainer_of
from tests.unit.test_agent_rollouts import sampled, transitions
from tests.unit.test_teams import trained

ONE_TEAM = {"sides": ["*"], "identity": False}


def check(env, agents=ONE_TEAM, **config):
    settings = {"agents": agents, "env_config": config, "params.num_envs": 1}
    return checked(experiment_of(f"tests.staff:{env}", **settings)).experiment


def test_an_agent_that_ends_and_stays_acts_in_its_new_life_at_once():
    experiment = check("Fuses", times=[[2, 3], [4]])
    (reply,) = replies = sampled(experiment, 6)
    assert (experiment.agents.respawn, reply.episodes[0].returns.tolist()) == (True, [6, 6])
    assert [after for *_, after in transitions(replies, 0)] == [[1], None, None, [4], [5], None]
    assert survey(GameSource(staff.Fuses, {"times": [[2], [4]]})).breaches == []


def test_agents_that_come_back_may_also_all_end_at_once():
    (reply,) = sampled(check("Fuses", times=[[1, 4], [4]]), 6)
    assert [(each.length, each.score) for each in reply.episodes] == [(6, 6)]


@pytest.mark.parametrize("empties", [True, False])
def test_an_agent_that_stays_terminated_gets_no_more_actions(empties):
    experiment = check("Fuses", times=[[2], [4]], is_final=True, empties=empties)
    assert experiment.agents.respawn is None
    assert sampled(experiment, 4)[0].episodes[0].returns.tolist() == [2, 4]


@pytest.mark.parametrize(("respawn", "length"), [(True, 6), (False, 3)])
def test_an_end_that_may_be_a_respawn_of_all_is_refused_until_the_setting_decides(respawn, length):
    with pytest.raises(InputError, match=r"agents\.respawn: .* unclear"):
        check("Fuses", times=[[3], [3]])
    experiment = check("Fuses", ONE_TEAM | {"respawn": respawn}, times=[[3], [3]])
    assert sampled(experiment, 6)[0].episodes[0].length == length


def test_an_empty_mask_is_a_step_without_a_decision_in_training_and_for_the_team():
    slow = transitions(sampled(check("Cranes"), 2, 4), 1)
    assert [(seen[0], reward) for seen, reward, _ in slow] == [(0, 1), (3, 1)]
    with trainer_of("tests.staff:Cranes", "vdn", agents=ONE_TEAM) as trainer:
        trainer.train_until(1)
        team, env, total = trainer.export_policy(), staff.Cranes(), 0
    observations, _ = env.reset()
    while env.agents:
        observations, rewards, *_ = env.step(team.act(observations))
        total += rewards["slow"]
    assert total == 2
    with pytest.raises(InputError, match=r"For slow: observation.*is missing"):
        team.act({"slow": {"action_mask": [0, 0]}})


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("lengths", [[8], [2, 1, 1, 1, 3]])
def test_what_an_agent_is_paid_after_it_left_goes_to_its_last_decision(is_cut, lengths):
    replies = sampled(check("Royalties", is_cut=is_cut), *lengths)
    assert transitions(replies, 0) == [([0], 1 + 2 + 3 + 4, None)] * 2
    steps = rollyard.trajectories(
        games.low, env="tests.staff:Royalties", episodes=1, agents=ONE_TEAM
    )
    assert steps[steps["agent"] == "author"]["reward"].tolist() == [10]


@pytest.mark.slow
def test_agents_with_new_names_train_and_are_scored_and_deployed_by_the_agent():
    result = trained("tests.staff:clinic")
    assert result._folder.experiment().agents.seats == {"nurse": 1, "patient-*": 6}
    assert result.agent_return_means == {"nurse": 7} | {f"patient-{i}": 2 for i in range(6)}
    team, shown = rollyard.load_policy(result), {"patient-a7": 0, "patient-b8": 1, "nurse": 1}
    assert team.act(shown) == shown
    with pytest.raises(InputError, match="no agent 'visitor-1'"):
        team.act({"visitor-1": 0})
    score = rollyard.evaluate(result, episodes=2, **{"agents.seats": {"nurse": 1, "patient-*": 4}})
    assert score.agent_return_means == {"nurse": 7} | {f"patient-{i}": 2 for i in range(4)}


@pytest.mark.slow
def test_rivals_with_new_names_are_scored_from_each_seat():
    score = trained("tests.staff:auction", steps=1024).score
    assert list(score.agent_return_means) == ["bidder_0", "bidder_1"]
    assert (score.losses, score.return_mean) == (0, pytest.approx(score.wins / 20))
    assert score.wins >= 8


def test_too_few_seats_name_the_setting():
    for seats, message in (({"*": 2}, "Raise that number in"), ({"nurse": 1}, "Add a pattern")):
        source = GameSource(staff.clinic, agents=AgentSettings(seats=seats))
        assert message in survey(source).breaches[0].text


@pytest.mark.slow
def test_the_keys_of_the_spaces_name_the_agents():
    result = trained("tests.staff:numbered_spaces", steps=1024)
    assert result.agent_return_means == {"7": 1, "10": 3}
    assert rollyard.load_policy(result).act({7: [0], 10: 1}) == {7: 1, 10: 3}
