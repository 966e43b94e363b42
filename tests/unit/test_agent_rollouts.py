"""Each agent's transitions and returns, against numbers that were worked out by hand."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from rollyard.algorithms.multi_agent.collector import TeamWeights
from rollyard.algorithms.multi_agent.league import LATEST, League
from rollyard.algorithms.multi_agent.states import state_rows
from rollyard.algorithms.on_policy.advantages import generalized_advantages
from tests.trials import experiment_of


def experiment_on(env, agents=None, **settings):
    settings = {"params.num_envs": 1, "params.gamma": 0.5} | settings
    return experiment_of(f"tests.games:{env}", agents=agents or {}, **settings)


def sampled(experiment, *lengths, league=None):
    """What each of the rollouts of those lengths gave."""
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as loop:
        snapshots, league = loop.learner.weights(0).snapshots, league or League()
        for version in league.versions:
            league.versions[version] = snapshots
        weights, rounds = TeamWeights(snapshots, league.opponents()), []
        for length, start in zip(lengths, np.cumsum(lengths) - lengths, strict=True):
            params = experiment.params.model_copy(update={"rollout_steps": length})
            loop.sampler._settings = replace(loop.sampler._settings, params=params)
            rounds.append(loop.sampler.collect(weights, start)[0].steps)
        return rounds


def with_states(inputs, table):
    own, states = inputs.features[..., :-1], table[state_rows(inputs)]
    return inputs._replace(features=np.concatenate([own, states], axis=-1))


def transitions(replies, policy, column=0):
    """Each as what was seen, the reward, and what came next: None after a termination."""
    found = []
    for reply in replies:
        rollout = reply.rollouts[policy]
        if reply.states.size:
            parts = (with_states(each, reply.states) for each in (rollout[0], rollout[-1]))
            rollout = rollout._make([next(parts), *rollout[1:-1], next(parts)])
        reached = rollout.inputs.features[1:].copy()
        reached[rollout.truncated] = rollout.final_inputs.features
        for t in np.flatnonzero(rollout.is_transition[:, column]):
            after = None if rollout.terminated[t, column] else reached[t, column].tolist()
            found.append(
                (rollout.inputs.features[t, column].tolist(), rollout.rewards[t, column], after)
            )
    return found


def returns_to_go(rollout, value):
    """With gamma 0.5, where a critic gives `value` for everything."""
    values = np.full(rollout.rewards.shape, value, np.float32)
    flags = rollout.terminated, rollout.truncated
    advantages = generalized_advantages(rollout.rewards, values, values, *flags, 0.5, 1.0)
    return (advantages + value)[rollout.is_transition].tolist()


@pytest.mark.parametrize("lengths", [[10], [1] * 10, [3, 4, 3]])
def test_an_agent_that_leaves_early_and_one_that_joins_late(lengths):
    replies = sampled(experiment_on("Shifts"), *lengths)
    assert transitions(replies, 0) == [([0], 1, [1]), ([1], 2, None)] * 2
    assert transitions(replies, 1) == [([t], 10 * t + 10, [t + 1]) for t in range(5)] * 2
    assert transitions(replies, 2) == [([3], 400, [4]), ([4], 500, [5])] * 2
    episodes = [episode for reply in replies for episode in reply.episodes]
    assert [(e.length, e.score, e.returns.tolist()) for e in episodes] == [
        (5, 351, [3, 150, 900])
    ] * 2


def test_only_a_truncated_agent_bootstraps():
    early, _, late = sampled(experiment_on("Shifts"), 5)[0].rollouts
    assert returns_to_go(early, 8) == [1 + 2 / 2, 2]
    assert returns_to_go(late, 8) == [400 + 500 / 2 + 8 / 4, 500 + 8 / 2]
    assert late.discounted_returns[late.is_transition].tolist() == [400, 400 / 2 + 500]


@pytest.mark.parametrize("env", ["Turns", "rllib_turns"])
@pytest.mark.parametrize("lengths", [[10], [1] * 10, [2, 5, 3]])
def test_a_reward_on_the_others_turn_goes_to_the_decision_before(env, lengths):
    agents = {"policies": {"first": "[w0]*", "second": "[b1]*"}}
    replies = sampled(experiment_on(env, agents), *lengths)
    assert transitions(replies, 0) == [([0], 1 - 20, [2]), ([2], 3 - 40, [4]), ([4], 5, None)] * 2
    # The -10 that came before its first move is in its return, and no decision's doing.
    assert transitions(replies, 1) == [([1], 2 - 30, [3]), ([3], 4 - 50, None)] * 2
    assert replies[-1].episodes[-1].returns.tolist() == [-51, -84]


def test_a_turn_is_discounted_once():
    white, black = sampled(experiment_on("Turns"), 5)[0].rollouts
    assert returns_to_go(white, 8) == [-19 - 37 / 2 + 5 / 4, -37 + 5 / 2, 5]
    assert returns_to_go(black, 8) == [-28 - 46 / 2, -46]


def test_a_time_limit_truncates_both_players():
    replies = sampled(experiment_on("Turns", max_episode_steps=3), 3)
    assert transitions(replies, 0) == [([0], -19, [2]), ([2], 3, [3])]
    assert transitions(replies, 1) == [([1], -28, [3])]
    # RLlib's env shows the end to one player. The other is valued by what it last saw.
    replies = sampled(
        experiment_on("rllib_turns", {"identity": False}, env_config={"cut": True}), 5
    )
    assert transitions(replies, 0, column=0)[-1] == ([4], 5, [4])
    assert transitions(replies, 0, column=1)[-1] == ([3], -46, [5])


def test_frames_are_an_agents_own_turns_and_a_central_critic_also_gets_the_state():
    replies = sampled(experiment_on("Turns", **{"policy.frames": 2}), 3, 7)
    assert [seen for seen, *_ in transitions(replies, 1)] == [[1, 1], [1, 3]] * 2
    replies = sampled(experiment_on("Shifts", algorithm="mappo", **{"policy.frames": 2}), 4, 1)
    assert transitions(replies, 2) == [([3, 3, -3], 400, [3, 4, -4]), ([3, 4, -4], 500, [4, 5, -5])]


def test_memory_moves_only_on_an_agents_own_turns_and_training_replays_it():
    settings = {"policy.memory": "gru", "env_config.moves": 7, "params.num_envs": 2}
    settings |= {
        "params.rollout_steps": 5,
        "params.lr": 1e-30,
        "params.normalize_observations": False,
    }
    experiment = experiment_on("Turns", {"policies": {"both": "*"}, "identity": False}, **settings)
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
        (network,) = trainer.learner.networks
        network.actor.linears[-1].weight.data *= 100  # so that a wrong memory would show
        for step in (10, 20, 30, 40):
            metrics = trainer.train_until(step).metrics
            assert metrics["update/approx_kl"] < 1e-9 < metrics["update/grad_norm"]


def test_the_whole_team_is_one_row_for_the_joint_algorithms():
    (rollout,) = sampled(experiment_on("Shifts", algorithm="qmix"), 5)[0].rollouts
    # Each one's time, whether each acts, and the state.
    assert rollout.inputs.features[:, 0].tolist() == [
        [0, 0, 0, 1, 1, 0, 0],
        [1, 1, 0, 1, 1, 0, -1],
        [0, 2, 0, 0, 1, 0, -2],
        [0, 3, 3, 0, 1, 1, -3],
        [0, 4, 4, 0, 1, 1, -4],
        [0, 0, 0, 1, 1, 0, 0],
    ]
    assert rollout.final_inputs.features.tolist() == [[0, 5, 5, 0, 1, 1, -5]]
    assert (3 * rollout.rewards[:, 0]).tolist() == pytest.approx([11, 22, 30, 440, 550])
    assert (rollout.truncated[:, 0].tolist(), rollout.terminated.any()) == ([0, 0, 0, 0, 1], False)


def test_a_past_versions_moves_are_not_learned_from():
    league = League()
    league.add(7, [], most=5)
    agents = {"self_play": "league", "sides": []}
    (reply,) = sampled(experiment_on("Turns", agents), 5 * 200, league=league)
    against_past = [each for each in reply.episodes if each.opponent != LATEST]
    as_white = [each for each in against_past if each.score == -51]
    assert 80 < len(against_past) < 120
    assert 0.3 < len(as_white) / len(against_past) < 0.7
    assert {(each.score, each.outcome) for each in against_past} == {(-51, 1), (-84, 0)}
    missing = 2 * len(as_white) + 3 * (len(against_past) - len(as_white))
    assert reply.rollouts[0].env_steps == 5 * 200 - missing
    assert {(seen[0], reward) for seen, reward, _ in transitions([reply], 0, 1)} == {
        (1, -28),
        (3, -46),
    }


def test_the_league_favours_the_versions_that_win_and_drops_the_one_that_is_beaten():
    league, rng = League(), np.random.default_rng(0)
    for version, outcome in ((0, 0.5), (10, 1), (20, 0)):
        league.add(version, [], most=3)
        for _ in range(9):
            league.record(version, outcome)
    assert league.win_rates == pytest.approx({0: 0.5, 10: 0.95, 20: 0.05})
    weights = np.array([0.25, 0.0025, 0.9025]) + 0.01
    drawn = [league.opponents().draw(rng) for _ in range(4000)]
    shares = [drawn.count(each) / 4000 for each in (LATEST, 0, 10, 20)]
    assert shares == pytest.approx([0.5, *weights / weights.sum() / 2], abs=0.025)
    league.add(30, [], most=3)
    assert list(league.versions) == [0, 20, 30]
