"""`serve --log --explore` and `POST /reward` write a dataset."""

import os

import numpy as np
import pytest
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.api.serving_log import LoggingPlayer, explored
from rollyard.config.columns import Columns
from rollyard.data.reading import read_dataset
from rollyard.data.tables.logs import read_logs
from rollyard.environment.spaces.actions import ActionDecoder
from tests.trials import train
from tests.unit.test_onnx import untrained
from tests.unit.test_serving import served
from tests.unit.test_tables import SHOP, shop

ROW = {"region": "east", "age": None, "may_call": True}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    shop(200).to_csv(file := tmp_path_factory.mktemp("shop") / "shop.csv", index=False)
    return train(file, columns=SHOP | {"mask": {"call": "may_call"}}, steps=1024)[0]


def serving(policy, folder, share=0.0):
    return served(policy, player=LoggingPlayer(policy, folder, share))


def test_a_choices_probability_is_how_often_it_is_made():
    decoder, rng = ActionDecoder(spaces.Discrete(4)), np.random.default_rng(0)
    greedy, masks = np.array([[0, 1, 0, 0.0]]), np.array([[True, True, False, True]])
    draws = [explored(decoder, np.ones((1, 1)), greedy, masks, 0.3, rng) for _ in range(3000)]
    actions = np.array([action.item() for action, _ in draws])
    assert {(action.item(), round(p, 9)) for action, p in draws} == {(0, 0.1), (1, 0.8), (3, 0.1)}
    assert (actions == 1).mean() == pytest.approx(0.8, abs=0.025)


def test_an_amounts_density_integrates_to_its_range():
    decoder, rng, nothing = (
        ActionDecoder(spaces.Box(10, 30)),
        np.random.default_rng(0),
        np.ones((1, 0)),
    )
    draws = [
        explored(decoder, np.full((1, 1), 0.8), nothing, nothing, 0.4, rng) for _ in range(3000)
    ]
    assert all(abs(action.item()) < 1 for action, _ in draws)
    assert np.mean([1 / density for _, density in draws]) == pytest.approx(20, rel=0.05)


def test_sessions_rewards_and_masks_come_back_also_across_servers(run, tmp_path):
    policy = rollyard.load_policy(run)
    with serving(policy, tmp_path, share=0.5) as ask:
        bodies = [{"session": "a"}, {}, {"session": "a", "observation": ROW | {"may_call": False}}]
        answers = [ask(json={"observation": ROW} | body).json() for body in bodies]
        assert "esat" in ask(json={"observation": ROW | {"region": "esat"}}).json()["detail"]
    with next(tmp_path.iterdir()).open("a") as killed:
        killed.write('{"id": "half a li')
    with serving(policy, tmp_path) as ask:
        for body in ({"session": "a"}, {"session": "b"}, {"session": "b"}):
            answers.append(ask(json={"observation": ROW} | body).json())
            ask("/sessions/b", "DELETE")
        ask("/reward", json={"id": answers[0]["id"], "reward": -5})
        for number, answer in enumerate(answers[:-1]):
            body = {"id": answer["id"], "reward": 2**number, "terminated": number == 2}
            assert ask("/reward", json=body).status_code == 200
    logs = read_logs([str(tmp_path)], Columns(), policy.layout)
    assert sorted(logs.returns) == [2, 1 + 4, 8, 16]
    assert "1 of the 5 episodes lack a reward" in "".join(logs.notices)
    order = np.argsort(logs.steps.rewards)
    assert logs.steps.terminated[order].tolist() == [False, True, True, False, False]
    assert logs.steps.masks[order, 0].tolist() == [True, True, False, True, True]
    assert logs.probabilities[order].tolist() == [each["probability"] for each in answers[:-1]]
    assert policy.actions_of(logs.steps.raw_actions[order]) == [
        each["action"] for each in answers[:-1]
    ]


def test_a_bad_reward_names_its_field(run, tmp_path):
    with serving(rollyard.load_policy(run), tmp_path) as ask:
        known = ask(json={"observation": ROW}).json()["id"]
        for body, status, text in [
            ({"id": known + "0", "reward": 1}, 404, f"id '{known}0' is that of no decision"),
            ({"id": "../../etc/passwd", "reward": 1}, 404, "is that of no decision"),
            ({"id": known, "reward": "1"}, 400, "reward must be a number"),
            ({"reward": 1}, 400, "id must be that of an answer"),
            ({"id": known, "reward": 1, "terminate": True}, 400, "Did you mean terminated"),
        ]:
            reply = ask("/reward", json=body)
            assert (reply.status_code, text in reply.json()["detail"]) == (status, True)
    with served(rollyard.load_policy(run)) as ask:
        assert list(ask(json={"observation": ROW}).json()) == ["action"]
        assert "--log" in ask("/reward", json={"id": known, "reward": 1}).json()["detail"]


def test_a_decision_that_cannot_be_kept_is_not_answered(run, tmp_path, monkeypatch):
    def full_disk(file):
        raise OSError(28, "No space left on device")

    with serving(rollyard.load_policy(run), tmp_path) as ask:
        with monkeypatch.context() as broken:
            broken.setattr(os, "fsync", full_disk)
            assert ask(json={"observation": ROW}).status_code == 503
        ask("/reward", json={"id": ask(json={"observation": ROW}).json()["id"], "reward": 3})
    layout = rollyard.load_policy(run).layout
    assert read_logs([str(tmp_path)], Columns(), layout).returns.tolist() == [3]


def test_rewards_for_successes_alone_are_refused_until_the_rest_are_explained(run, tmp_path):
    policy = rollyard.load_policy(run)
    player = LoggingPlayer(policy, tmp_path)
    for number in range(10):
        name = player.answer(policy, ROW, None, None, False)["id"]
        if number % 3 == 0:
            player.log.add_reward(name, 1, False)
    with pytest.raises(InputError, match=r"decision .*: reward is empty.*columns\.empty_reward"):
        read_logs([str(tmp_path)], Columns(), policy.layout)
    assert (
        read_logs([str(tmp_path)], Columns(empty_reward="zero"), policy.layout).returns.mean()
        == 0.4
    )
    with pytest.raises(InputError, match="a policy with other columns"):
        LoggingPlayer(untrained(spaces.Discrete(2), spaces.Discrete(2)), tmp_path)


def test_the_log_of_an_envs_policy_trains_with_the_env_and_without_it(tmp_path):
    start, _ = train("FrozenLake-v1", steps=64)
    policy = rollyard.load_policy(start)
    player = LoggingPlayer(policy, tmp_path, share=1.0)
    for number in range(401):
        answer = player.answer(policy, number % 2, None, None, False)
        if number < 400:
            player.log.add_reward(answer["id"], answer["action"] == 1 + number % 2, False)
    dataset = read_dataset(str(tmp_path), policy._encoder, policy._decoder)
    assert (len(dataset.rewards), dataset.terminated.all()) == (400, True)
    settings = {"steps": 60_000, "evaluation": {"every": 60_000}}
    later = rollyard.load_policy(train(tmp_path, init_from=str(start.policy_dir), **settings)[0])
    assert (later.observation_space, later.act(0), later.act(1)) == (spaces.Discrete(16), 1, 2)
