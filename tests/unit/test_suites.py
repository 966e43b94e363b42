"""The standard suites run by name, with their presets."""

import contextlib
import importlib.util

import numpy as np
import pytest

import rollyard
from rollyard import InputError
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.fields import ImageLayout
from rollyard.environment.spaces.pictures import square_pictures
from tests.trials import experiment_of, train

NETHACK = pytest.param(
    "NetHackScore-v0",
    marks=pytest.mark.skipif(
        not importlib.util.find_spec("nle"), reason="pip install --no-deps nle"
    ),
)
PROCGEN = pytest.param("envpool:StarpilotEasy-v0", marks=pytest.mark.slow)  # it needs Qt 5
OTHERS = ["dm_control/walker-walk-v0", "MinAtar/Breakout-v1", "MiniGrid-MultiRoom-N4-S5-v0"]


@pytest.mark.parametrize("name", [*OTHERS, "CrafterReward-v1", NETHACK, PROCGEN])
def test_it_trains_by_name_with_its_preset(name):
    assert experiment_of(name).params != experiment_of(name, preset="none").params
    params = {"num_envs": 2, "rollout_steps": 16, "minibatch_size": 32, "epochs": 1}
    evaluation = {"episodes": 2, "periodic_episodes": 1, "max_steps": 8, "every": 64}
    result, _ = train(name, steps=64, params=params, evaluation=evaluation)
    policy = rollyard.load_policy(result.run_dir)
    assert result.env_steps >= 64
    assert 0 < result.score.episode_length_mean <= 8
    assert policy.act(policy.observation_space.sample()) in policy.action_space


@pytest.mark.parametrize("name", ["CrafterReward-v1", NETHACK])
def test_an_adapter_follows_the_seed_and_its_time_limit_is_no_termination(name):
    limit = {"length": 3} if name.startswith("Crafter") else {}
    experiment = experiment_of(name, env_config=limit)
    with contextlib.closing(EnvSource.of(experiment).plain_batch(3)) as envs:
        for env in envs.envs * (not limit):
            env.unwrapped._game._max_episode_steps = 3
        envs.reset([1, 2, 1])
        seen = np.hstack(envs.inputs[:2])
        assert (seen[0] == seen[2]).all()
        assert (seen[0] != seen[1]).any()
        for _ in range(3):
            envs.step(np.zeros((3, 1)))
        assert envs.truncated.all()
        assert not envs.terminated.any()


@pytest.mark.parametrize(
    ("name", "command"),
    [("dm_control/cheetah-run-v0", "dm-control shimmy"), ("NetHackScore-v0", "--no-deps nle")],
)
def test_a_missing_package_gives_the_command(name, command, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    with pytest.raises(InputError, match=f"pip install {command}$"):
        EnvSource(name).make()


@pytest.mark.parametrize("layout", [(1, 16, 32, 3), (3, 16, 32, 1), (1, 210, 160, 1)])
def test_dreamers_picture_keeps_each_channels_mean_and_even_a_thin_line(layout):
    image = np.zeros(layout, np.uint8)
    image[-1, 5, :, -1] = 255
    (picture,) = square_pictures(image.reshape(1, -1), ImageLayout(*layout))
    line, is_grey = 2 / layout[1] - 1, layout[0] * layout[3] == 1
    assert picture.shape == (64, 64, 3)
    np.testing.assert_allclose(
        picture.mean(axis=(0, 1), dtype=float), [line if is_grey else -1] * 2 + [line], atol=1e-5
    )
    assert picture[:, 0, 2].argmax() == 64 * 5 // layout[1]
