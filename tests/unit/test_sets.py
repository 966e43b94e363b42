"""Training on sets and graphs, and using the policy on more items than it has ever seen."""

import contextlib
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import rollyard
from rollyard import InputError
from rollyard.api.serving import application
from rollyard.environment.batch.base import Reading
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.marking import Marks
from rollyard.storage.journal import series
from rollyard.training.trial import Trial
from tests.sets import ITEM, ITEMS, Largest
from tests.trials import checked, experiment_of, finish, scratch_run, train
from tests.unit.test_set_networks import GRAPH, LARGER, picking

LARGEST = "tests.sets:Largest"
QUICK = {"num_envs": 8, "rollout_steps": 32, "lr": 0.01, "epochs": 4, "gamma": 0.1}
REPLAY = {"learning_starts": 200, "gamma": 0.1, "lr": 0.005}
PICKS = {"picks": "observation", "hidden": [16]}


def run(env, steps=4000, policy=PICKS, params=QUICK, **settings):
    evaluation = {"episodes": 30, "every": steps} | settings.pop("evaluation", {})
    return train(env, steps=steps, policy=policy, params=params, evaluation=evaluation, **settings)[
        0
    ]


@pytest.fixture(scope="module")
def result():
    return run(LARGEST, evaluation={"scenarios": {"large": {"fewest": 20, "most": 30}}})


def test_a_policy_trained_on_six_items_picks_among_a_thousand(result):
    assert (result.score.return_mean > 2.8, result.score.random_return_mean < 1.5) == (True, True)
    assert result.scenarios["large"].return_mean > 2
    policy, items = rollyard.load_policy(result.run_dir), np.full((1000, 2), 1.2)
    items[777, 0] = 1.9
    assert [policy.act(items), policy.act(items[770:].tolist()), policy.act([])] == [777, 7, 0]
    assert policy.act_batch([items, items[775:780]]).tolist() == [777, 2]
    assert policy.act(items[775:778], action_mask=[0, 1, 0, 0, 0]) == 1
    assert (
        rollyard.evaluate(result.policy_dir, env=lambda: Largest(9, 9), episodes=20).return_mean > 2
    )
    client = TestClient(application(policy), base_url="http://localhost")
    assert client.post("/act", json={"observation": items.tolist()}).json()["action"] == 777


def test_the_pooling_policy_loads_without_torch(result):
    script = f"import sys, rollyard; print(rollyard.load_policy({str(result.policy_dir)!r})"
    script += ".act([[1, 1], [2, 1]]), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 False\n"


def test_a_recorded_step_has_a_list_for_each_of_an_items_numbers(result, tmp_path):
    table = pd.read_parquet(
        rollyard.record(result.run_dir, output=tmp_path / "logs", episodes=20).file
    )
    assert (table["obs_0"].map(np.argmax) == table["action"]).tolist() == (
        table["reward"] == 1
    ).tolist()
    assert set(table["obs.index"].map(len)) == {2, 3, 4, 5, 6}
    assert table["next_obs_1"][0].tolist() == table["obs_1"][1].tolist()


def test_it_starts_another_run(result):
    again, _ = train(
        LARGEST, init_from=str(result.run_dir), steps=64, policy={"picks": "observation"}
    )
    assert again.score.return_mean > 2.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "least"),
    [
        (LARGEST, {"env_config.form": "dicts"}, 2.7),
        (LARGEST, {"env_config": {"form": "zeros", "room": 20}}, 2.7),
        (
            LARGEST,
            {"env_config.form": "flagged", "policy": {"picks": "rows", "sets": {"rows": "here"}}},
            2.6,
        ),
        (LARGEST, {"policy": PICKS | {"set_encoder": "attention", "memory": "gru"}}, 2.5),
        (LARGEST, {"algorithm": "trpo", "params": {"rollout_steps": 16, "gamma": 0.1}}, 2.5),
        (LARGEST, {"algorithm": "dqn", "params": REPLAY, "steps": 2500}, 2.4),
        ("tests.sets:NotTheLargest", {}, 2.7),
        ("tests.sets:Neighbour", {"steps": 2000}, 0.99),
        (
            "tests.sets:Average",
            {"algorithm": "sac", "params": REPLAY, "policy": {}, "steps": 1000},
            -0.08,
        ),
        ("tests.sets:Pickers", {"agents": {}, "policy": PICKS | {"picks": "items"}}, 2.6),
        ("tests.sets:Pickers", {"algorithm": "mappo", "policy": PICKS | {"picks": "items"}}, 2.6),
    ],
    ids=[
        "dicts",
        "zeros",
        "flagged",
        "attention",
        "trpo",
        "dqn",
        "mask",
        "graph",
        "sac",
        "team",
        "mappo",
    ],
)
def test_each_form_and_family_learns(env, settings, least):
    assert run(env, **settings).score.return_mean > least


def test_a_mask_is_asked_for_only_if_it_has_said_more_than_which_items_are_there():
    masked = rollyard.load_policy(run("tests.sets:NotTheLargest", 256).run_dir)
    with pytest.raises(InputError, match="action_mask is missing"):
        masked.act([[1, 1], [2, 1]])
    policy = {"picks": "observation"}
    assert not rollyard.load_policy(run("benchmarks.jobs:WaitingJobs", 256, policy).run_dir).masked


@pytest.mark.parametrize(
    ("algorithm", "params"), [("ppo", {}), ("dqn", {"learning_starts": 50, "buffer_size": 100})]
)
def test_a_resume_is_exact(algorithm, params):
    params = {"num_envs": 2, "rollout_steps": 8} | params
    experiment = experiment_of(LARGEST, algorithm=algorithm, steps=320, policy=PICKS, params=params)
    original = Trial(experiment, store := scratch_run().checkpoints)
    while not ((report := original.advance()).checkpoint and report.env_steps > 150):
        pass
    store.commit(report.checkpoint)
    (events, _), (later, _) = finish(original), finish(Trial(experiment, store))
    assert series(later, "value/loss") == series(events, "value/loss") != []


@pytest.mark.parametrize("form", ["stacked", "flagged"])
def test_a_vector_env_and_other_processes_give_the_steps_of_plain_copies(form):
    marks = Marks({"rows": "here"}, "rows") if form == "flagged" else Marks(picks="observation")
    plain = EnvSource(LARGEST, {"form": form}, reading=Reading(marks=marks))
    vector = replace(
        plain,
        config={},
        env=lambda: SyncVectorEnv([lambda: Largest(form=form)] * 2, autoreset_mode="SameStep"),
    )
    seen = []
    for source in (plain, vector, replace(plain, processes=2)):
        with contextlib.closing(source.array_batch(2)) as envs:
            envs.reset([0, 1])
            for step in range(3):
                envs.step_at_random(np.random.default_rng(step))
            seen.append(envs.step_as_bytes() + envs.final_inputs.as_bytes())
    assert seen[0] == seen[1] == seen[2]


def test_check_suggests_the_setting_for_padded_rows():
    notices = checked(experiment_of(LARGEST, env_config={"form": "zeros"})).notices
    assert "set policy.picks=observation" in notices["padded rows"]
    assert checked(experiment_of(LARGEST, env_config={"form": "zeros"}, policy=PICKS)).notices == {}
    notices = checked(experiment_of(LARGEST, env_config={"form": "flagged", "fewest": 6})).notices
    assert "set policy.picks=rows policy.sets.rows=here" in notices["padded rows"]
    assert "set policy.picks=observation" in checked(experiment_of(LARGEST)).notices["padded rows"]


def past_the_end(observation):
    return 5


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (LARGEST, {"env_config": {"fewest": 6, "room": 4}}, "observation has 6 items.*only 4"),
        (
            LARGEST,
            {
                "env_config.room": 9,
                "env_config.most": 3,
                "evaluation.baseline": f"{__name__}:past_the_end",
            },
            "observation has no item at index 5",
        ),
        (LARGEST, {"env_config.form": "flagged", "policy": {"picks": "row"}}, "no field row.*rows"),
        (LARGEST, {"env_config.form": "flagged", "policy": {"picks": "here"}}, "not a 2-D Box"),
        (LARGEST, {"env_config.form": "flagged", "policy": {"picks": "rows"}}, "sets.rows=here"),
        (LARGEST, {"policy": {"picks": {1: "observation"}}}, "the action has no field 1"),
        (LARGEST, {"algorithm": "muzero", "policy": {}}, "takes no sets or graphs"),
        (LARGEST, {"algorithm": "sac"}, "policy.picks"),
        (LARGEST, {"params.exploration": "rnd"}, "params.exploration: this does not work"),
        ("tests.sets:Average", {}, "an item's index is a Discrete"),
        ("CartPole-v1", {"policy": {"set_encoder": "attention"}}, "the observation has none"),
    ],
)
def test_what_cannot_work_is_named_before_training(env, settings, cause):
    with pytest.raises(InputError, match=f"(?s){cause}"):
        checked(experiment_of(env, **{"policy": PICKS} | settings))


@pytest.mark.parametrize(
    ("space", "value", "mask", "cause"),
    [
        (
            ITEMS,
            np.ones((3, 2)),
            [1, 0, 0, 1],
            r"allows index 3, and observation\['x'\] has no item",
        ),
        (ITEMS, np.ones((3, 2)), [1, 1], r"observation\['x'\] has 3 items.*only 2"),
        (ITEMS, np.ones((50_001, 2)), None, r"\['x'\] has 50,001 items, past the limit of 50,000"),
        (ITEMS, [[1, 2], [3, np.nan]], None, r"item 1 of observation\['x'\] holds nan"),
        (ITEMS, np.ones((3, 5)), None, r"\['x'\] has shape \(3, 5\)"),
        (GRAPH, {"nodes": [[1, 1]], "edge_index": [[0], [0]]}, None, "has the key edge_index"),
        (GRAPH, {"nodes": [[1, 1]], "edges": [0]}, None, "has edges, and no edge_links"),
        (spaces.Sequence(spaces.Dict(k=ITEM)), [{"v": 1}], None, "an item of it lacks 'k'"),
        (ITEMS, 7, None, r"\['x'\] is missing, or is not in Sequence"),
        (
            GRAPH,
            (np.ones((2, 2)), [0], [[0, 2]]),
            None,
            r"\['x'\] has an edge to node 2, but only 2",
        ),
        (GRAPH, (np.ones((2, 2)), [0], [[0, -1]]), None, "edge to node -1"),
        (GRAPH, (np.ones((2, 2)), [0, 0], [[0, 1]]), None, r"\['edges'\] has shape \(2,\)"),
    ],
)
def test_a_faulty_set_is_named(space, value, mask, cause):
    with pytest.raises(InputError, match=cause):
        picking(spaces.Dict(x=space), picks="x").act({"x": value}, action_mask=mask)


def test_a_pick_among_several_choices_is_named_and_its_mask_may_be_nested():
    with pytest.raises(InputError, match=r"several Discrete parts, a, item.*\{a: observation\}"):
        picking(ITEMS, LARGER)
    policy, items = picking(ITEMS, LARGER, {"item": "observation"}), np.ones((20, 2))
    flags = np.arange(20) == 15
    action = policy.act(items, action_mask={"a": [0, 0, 1], "item": flags})
    assert (action["a"], action["item"]) == (2, 15)
    assert policy.act([], action_mask={"item": []})["item"] == 0
    assert policy.act([], action_mask=[0, 1, 0, 1, 1, 1, 1])["a"] == 1
    assert picking(ITEMS).act([], action_mask=[]) == 0
    masks = [[1, 0, 0, *flags, 1, 0, 0, 1], [0, 1, 0, 0, 1, 0, 1, 1, 0]]
    actions = policy.act_batch([items, items[:2]], masks)
    assert [(each["a"], each["item"], list(each["z"])) for each in actions] == [
        (0, 15, [0, 1]),
        (1, 1, [1, 0]),
    ]
