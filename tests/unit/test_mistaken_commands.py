"""A slip on the command line is answered with its true cause."""

import shutil

import pytest

import rollyard
from rollyard import InputError
from rollyard.api import managing
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import resolve
from rollyard.storage.run_folder import RunFolder
from tests.trials import train


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("algorithm=bc dataset=logs", "algorithm=bc is a setting, and the experiment is missing"),
        ("env=Acrobot-v1", "such as Acrobot-v1 without `env=`"),
        ("logs.jsonl", "logs.jsonl is a dataset.*algorithm=bc dataset=logs.jsonl"),
        ("minari:a/b-v0 model=gpt2", "is a dataset"),
        ("ppo.zip", "rollyard import"),
    ],
)
def test_what_stands_in_the_experiments_place_is_named(line, cause):
    first, *others = line.split()
    with pytest.raises(InputError, match=cause):
        resolve(first, command_line_layer(others))


def test_a_reward_of_another_kind_replaces_the_files(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text("{model: a/b, algorithm: grpo, dataset: d, reward: {check: json, weight: 2}}")

    def reward_with(override):
        (reward,) = resolve(file, command_line_layer([override])).experiment.reward
        return reward.kind, reward.weight

    assert reward_with("reward=mine:f") == reward_with("reward.function=mine:f") == ("function", 1)
    assert reward_with("reward.weight=3") == ("check", 3)


@pytest.fixture(scope="module")
def starved():
    params = {"num_envs": 2, "rollout_steps": 32}
    return train("MountainCar-v0", steps=64, params=params, evaluation={"episodes": 2})


def test_one_rollout_for_the_whole_budget_is_named_before_and_after(starved):
    result, notices = starved
    for texts in (notices, result.warnings):
        assert any("One rollout of 2 envs x 32 steps uses the whole" in text for text in texts)


def test_an_experiments_folder_means_its_newest_run(starved, tmp_path):
    folder = tmp_path / "runs/MountainCar-v0"
    older, newest = (shutil.copytree(starved[0].run_dir, folder / name) for name in "12")
    shutil.rmtree(older / "policy")
    assert rollyard.evaluate(folder).return_mean == starved[0].eval_return_mean
    assert rollyard.load_policy(folder).env_steps == 64
    for keys in (["init_from"], ["reward_from"], ["options.a", "options.b"]):
        asked = command_line_layer([f"{key}={folder}" for key in keys])
        experiment = resolve("CartPole-v1", asked).experiment
        assert (experiment.init_from or experiment.other_policies[0]) == str(newest)
    managing.tag(str(folder), ["kept=yes"])
    assert [RunFolder(run).tags() for run in (older, newest)] == [{}, {"kept": "yes"}]
    with pytest.raises(InputError, match=f"cannot be undone.*{newest}"):
        managing.delete(str(folder), bool)
    with pytest.raises(InputError, match="is a stored run"):
        resolve(str(folder))
