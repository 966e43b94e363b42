"""AlphaZero and MuZero: their targets, what they learn, and what they refuse."""

import gc
import weakref

import numpy as np
import pettingzoo
import pytest
import torch
from pettingzoo.utils.wrappers import AssertOutOfBoundsWrapper

import rollyard
from rollyard import InputError
from rollyard.algorithms.planning.networks import symlog_errors
from rollyard.algorithms.planning.replay import Replay, Steps
from rollyard.policy.searching_networks import symexp
from rollyard.tree_search.rules import copy_of, move_in
from tests.duels import Cached, CompiledNim, Nim, PickledAsNew, Retiring
from tests.trials import checked, experiment_of, train, trainer_of
from tests.unit.test_serving import served

NIM = {"steps": 9000, "params": {"num_envs": 16, "simulations": 4, "updates_per_step": 0.1}}
NIM["params"] |= {"minibatch_size": 64, "epsilon": 0.3, "play_simulations": 8, "lr": 5e-3}
NIM |= {"agents": {}, "policy.hidden": [64], "evaluation.periodic_episodes": 2}


def filled(length, rewards, signs, values, is_cut=(), is_random=()):
    replay = Replay(length, envs=1, features=1, actions=1)
    for time, (reward, sign, value) in enumerate(zip(rewards, signs, values, strict=True)):
        flags = time in is_cut, time in is_random, True
        replay.add(Steps(time, 1, value, 0, reward, sign, *flags))
    assert replay.prepare(gamma=0.5, td_lambda=0.5)
    sample = replay.sample(np.random.default_rng(0), 200, 3)
    times = sample.steps.features[0, :, 0].astype(int).tolist()
    returns, lengths = sample.returns[0].tolist(), sample.exists.sum(axis=0).tolist()
    return dict(zip(times, returns, strict=True)), dict(zip(times, lengths, strict=True))


def test_a_return_changes_sign_with_the_turn_and_stops_at_the_end():
    returns, lengths = filled(8, [0, 2, 8, 1, 1], [-1, 1, 0, -1, -1], [9, 4, 2, 9, 6])
    # 8; 2 + (2 + 8) / 4; -(4 + 4.5) / 4; and after the end: 6, which is unfinished; 1 - 6 / 2.
    assert returns == {2: 8, 1: 4.5, 0: -2.125, 4: 6, 3: -2}
    assert lengths == {0: 3, 1: 2, 2: 1, 3: 2, 4: 1}


def test_a_random_move_or_a_time_limit_leaves_the_searchs_value_also_in_a_full_ring():
    returns, lengths = filled(4, [1] * 6, [1] * 6, [0, 0, 2, 4, 6, 8], is_cut=[4], is_random=[3])
    assert returns == {2: 3, 3: 4, 4: 6, 5: 8}
    assert lengths == {2: 3, 3: 2, 4: 1, 5: 1}


def test_a_prediction_settles_at_the_mean_of_a_rare_large_reward():
    targets, output = np.float32([40] + [0] * 19), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([output], lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        symlog_errors(output.expand(20), targets).square().mean().backward()
        optimizer.step()
    assert symexp(output.item()) == pytest.approx(2, rel=1e-4)


def test_a_search_goes_on_when_one_player_is_out():
    (env := Retiring(stones=6)).reset()
    assert [move_in(env, taken) for taken in (3, 1, 2)] == [(0, -1), (0, 1), (0.5, 0)]


def test_a_cache_on_the_games_spaces_keeps_no_copy_alive():
    (env := AssertOutOfBoundsWrapper(Cached())).reset()
    copied, references = env, []
    for _ in range(3):
        move_in(copied := copy_of(copied), 2)
        references.append(weakref.ref(copied.unwrapped))
    gc.collect()
    assert [each() for each in references] == [None, None, copied.unwrapped]
    assert (env.stones, copied.stones) == (10, 4)


def test_muzero_searches_in_the_model_that_it_trains():
    with trainer_of("CartPole-v1", "muzero", steps=512, params={"simulations": 2}) as trainer:
        trainer.train_until(512)
        network, sample = (
            trainer.learner.network(),
            trainer.learner.replay.sample(np.random.default_rng(0), 1, 2),
        )
    inputs = trainer.sampler.arena.inputs.at([0])._replace(features=sample.steps.features[0])
    features, q = torch.from_numpy(network.normalized(sample.steps.features)), []
    parts = trainer.learner.networks._parts
    with torch.no_grad():
        for action in range(2):
            steps = sample.steps._replace(actions=np.full((2, 1), action))
            states, _ = trainer.learner.networks._unrolled(features, sample._replace(steps=steps))
            outputs = parts["dynamics"](torch.cat([states[0, 0], torch.eye(2)[action]]))
            other, _, same = outputs[-3:].softmax(0).tolist()
            value = symexp(parts["prediction"](states[1, 0])[-1].item())
            q.append(symexp(outputs[-4].item()) + network.gamma * (same - other) * value)
    found = network.search(inputs, np.zeros((1, 2)))
    assert found.values[0] == pytest.approx(found.policies[0] @ q, rel=1e-4)


@pytest.mark.parametrize(("algorithm", "env"), [("alphazero", "CompiledNim"), ("muzero", "Nim")])
def test_it_learns_the_best_move_of_nim_from_every_seat(algorithm, env):
    result, _ = train(f"tests.duels:{env}", algorithm=algorithm, **NIM)
    team = rollyard.load_policy(result.run_dir)
    for stones in (1, 2, 3, 5, 6, 7, 9, 10):
        mask = np.arange(3) < stones
        if env == "Nim":
            taken = team.for_agent("south").act(stones, action_mask=mask)
        else:
            seen = {"observation": np.eye(11)[stones], "action_mask": mask}
            taken = 1 + team.act({"player_1": seen})["player_1"]
        assert taken == stones % 4


@pytest.mark.parametrize("make", [Nim, PickledAsNew, CompiledNim])
def test_an_untrained_alphazero_finds_the_best_move_only_with_the_live_env(make):
    settings = {"params.play_simulations": 100, "agents.sides": []}
    with trainer_of(f"tests.duels:{make.__name__}", "alphazero", **settings) as trainer:
        team, env, first = trainer.export_policy(), make(), int(make is not CompiledNim)
    alone, searched = [], []
    for opening in ([3], [3, 1], [3, 2]):  # which leave 7, 6 and 5
        env.reset()
        for taken in opening:
            env.step(taken - 1 + first)
        observation, *_, info = env.last()
        policy, mask = team.for_agent(env.agent_selection), info.get("action_mask")
        alone.append(policy.act(observation, action_mask=mask) + 1 - first)
        searched.append(policy.act(observation, action_mask=mask, env=env) + 1 - first)
    assert searched == [3, 2, 1] != alone
    with pytest.raises(InputError, match="needs the live PettingZoo AEC env"):
        policy.act(observation, action_mask=mask, env="env")


def untrained_alphazero(env, folder, **params):
    with trainer_of(env, "alphazero", params=params, **{"agents.sides": []}) as trainer:
        trainer.export_policy().save(folder)
    return rollyard.load_policy(folder)


def test_a_served_alphazero_searches_in_a_game_whose_rules_it_carries(tmp_path):
    team = untrained_alphazero("classic/connect_four-v3", tmp_path)
    with served(team) as ask:
        for column in range(1, 7):  # three of the mover's pieces lie there
            (env := pettingzoo.make("aec", "classic/connect_four-v3")).reset()
            for move in (column, 0) * 3:
                env.step(move)
            seen = {key: part.tolist() for key, part in env.observe("player_0").items()}
            reply = ask(json={"observation": {"player_0": seen}})
            assert reply.json() == {"action": {"player_0": column}}


def test_alphazero_is_scored_with_the_live_env_only_if_it_refuses_to_act_without(tmp_path):
    def moves_in_the_score(folder):
        steps = rollyard.trajectories(folder, env="tests.duels:Nim", episodes=40)
        return set(steps[steps["is_scored"]][["obs", "action"]].itertuples(index=False))

    def move(team, stones):
        return team.act({"south": stones}, action_mask={"south": np.arange(3) < stones})["south"]

    team = untrained_alphazero("tests.duels:Nim", tmp_path / "alone")
    alone = moves_in_the_score(tmp_path / "alone")
    assert alone == {(stones, move(team, stones)) for stones, _ in alone}
    team = untrained_alphazero("tests.duels:Nim", tmp_path / "searching", play_with_env=True)
    searched = moves_in_the_score(tmp_path / "searching")
    assert all(taken == stones % 4 for stones, taken in searched if stones in (2, 3, 5, 6, 7))
    assert searched - alone
    with pytest.raises(InputError, match=r"call act\(\.\.\., env=env\)"):
        move(team, 7)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("Locked", "making a copy failed:(?s:.*)cannot pickle"),
        ("Shared", "changed the env itself"),
        ("Forgetful", "the copy and the env differ"),
        ("Slippery", "chance or hidden information"),
        ("SlipperyAtLast", "a move drew a random number"),
    ],
)
def test_a_game_that_cannot_be_copied_fairly_is_pointed_to_muzero(env, reason):
    with pytest.raises(InputError, match=f"{reason}(?s:.*)Use muzero"):
        checked(experiment_of(f"tests.duels:{env}", algorithm="alphazero"))
    found = checked(experiment_of(f"tests.duels:{env}", algorithm="muzero", agents={}))
    assert found.experiment.spec.task.chosen_by == "agents"


def test_a_search_may_not_see_a_rivals_secret_move():
    with pytest.raises(InputError, match=r"with other results.*hidden information"):
        checked(experiment_of("pettingzoo.classic.rps_v2:env", algorithm="alphazero"))


def test_a_searching_policy_is_no_start_for_another_algorithm(tmp_path):
    with trainer_of("CartPole-v1", "muzero") as trainer:
        trainer.export_policy().save(tmp_path)
    with pytest.raises(
        InputError, match="a policy of muzero acts in a way that this network cannot"
    ):
        train("CartPole-v1", algorithm="dqn", init_from=str(tmp_path))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("tests.games:Higher", {}, "two players who move in turn.*These fit this env: ppo"),
        ("tests.duels:Nim", {"agents.sides": [["*"]]}, "both are on one side"),
        ("tests.duels:Nim", {"agents.self_play": "league"}, "both seats with its latest network"),
        ("tests.duels:Nim", {"agents.fixed.south": "random"}, "set evaluation.opponent"),
        ("tests.duels:Nim", {"policy.memory": "gru"}, "no use for this"),
    ],
)
def test_what_is_no_duel_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        checked(experiment_of(env, algorithm="alphazero", **settings))


def test_a_compiled_game_refuses_an_illegal_move():
    (env := CompiledNim(stones=4)).reset()
    env.step(2)
    with pytest.raises(ValueError, match="1 is not a legal move of player_1"):
        env.step(1)
    env.step(0)
    assert env.rewards == {"player_1": 1, "player_0": -1}
