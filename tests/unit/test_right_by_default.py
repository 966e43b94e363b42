"""Where training would give a wrong policy, it does the right thing or does not start."""

import contextlib
import importlib.metadata
import pickle

import gymnasium
import numpy as np
import pytest

import rollyard
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import resolve
from rollyard.core.errors import InputError
from rollyard.environment.loading import registry
from rollyard.environment.source import EnvSource
from tests.mistakes import Apprentice, ApprenticeInDatabase, Ferry, Toll, apprentices
from tests.trials import checked, experiment_of, train, trainer_of

M = "tests.mistakes:"


def made(env, *overrides):
    return EnvSource.of(resolve(env, command_line_layer(overrides)).experiment).make()


def reward_of(env):
    env.reset(seed=0)
    return env.step(0)[1]


@pytest.mark.parametrize("env", ["Toll", "Bridge"])
@pytest.mark.parametrize(("word", "is_on"), [("no", False), ("Off", False), ("YES", True)])
def test_a_word_is_a_switch_where_the_env_takes_a_bool(env, word, is_on):
    found = made(M + env, f"env_config={{toll: {word}, rain: {word}, lights: off}}")
    assert (found.toll, found.rain) == (is_on, is_on)
    assert (type(found.toll), type(found.lights), found.lights) == (bool, str, "off")


def test_a_word_works_as_both_where_nothing_says_which_it_is():
    env = made(M + "ConfiguredToll", "env_config={road: {toll: off}, lights: off}")
    assert (reward_of(env), env.lights) == (3, "off")
    assert env.toll in (False, "on")


def test_wrappers_and_registered_envs_take_switches_too():
    assert reward_of(made(M + "Toll", f"wrappers=[{{'{M}Doubled': {{is_on: off}}}}]")) == 3
    lake = made("FrozenLake-v1", "env_config.is_slippery=no").unwrapped
    assert len(lake.P[0][0]) == 1


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg"])
def test_an_action_without_a_bound_is_refused_where_it_would_be_squashed(algorithm):
    with pytest.raises(InputError, match=f"{algorithm} squashes .* Declare the bounds"):
        checked(experiment_of(M + "Throttle", algorithm=algorithm))


def test_text_that_changes_is_refused_until_it_is_left_out():
    with pytest.raises(InputError, match=r"observation\['note'\] is a Text.* it changes") as error:
        checked(experiment_of(M + "Orders"))
    fix = str(error.value).rpartition("with the wrapper ")[2].removesuffix(".")
    experiment = resolve(M + "Orders", command_line_layer([f"wrappers=[{fix}]"])).experiment
    assert checked(experiment).notices == {}


def test_text_that_never_changes_is_left_out_with_a_notice():
    (notice,) = checked(experiment_of(M + "Orders", env_config={"notes": ["a"]})).notices.values()
    assert "It was not seen to change, and is left out" in notice


def test_a_hidden_mask_is_refused_unless_masks_are_off():
    def env():
        toll = Toll()
        toll.observation_space = gymnasium.spaces.Dict(action_mask=gymnasium.spaces.MultiBinary(2))
        return gymnasium.wrappers.TransformObservation(toll, lambda _: 0, Toll.observation_space)

    with pytest.raises(InputError, match=r"no mask is applied.* action_masks=false"):
        checked(experiment_of("python:env"), env)
    assert checked(experiment_of("python:env", action_masks=False), env).notices == {}


def test_a_time_stamp_is_refused_only_if_float32_loses_its_changes():
    with pytest.raises(InputError, match=r"observation\[1\] is about 1.8e\+12 and changes by only"):
        checked(experiment_of(M + "Ticker", env_config={"tick": 60_000}))
    assert checked(experiment_of(M + "Ticker", env_config={"tick": 86_400_000})).notices == {}


def test_a_step_limit_that_no_episode_could_reach_is_refused():
    with pytest.raises(InputError, match=r"no episode would reach 9 steps.* TimeLimit of 5"):
        checked(experiment_of(M + "limited_to_five", max_episode_steps=9))
    assert checked(experiment_of(M + "limited_to_five", max_episode_steps=4)).notices == {}


def test_a_root_entry_point_registers_ids_in_any_namespace(monkeypatch, tmp_path):
    (tmp_path / "roads.py").write_text(
        f"import gymnasium\ndef register():\n    gymnasium.register('roads/Toll-v0', '{M}Toll')\n"
    )
    (tmp_path / "roads-1.0.dist-info").mkdir()
    (tmp_path / "roads-1.0.dist-info/METADATA").write_text("Name: roads\nVersion: 1.0\n")
    points = "[gymnasium.envs]\n__root__ = roads:register\n"
    (tmp_path / "roads-1.0.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gymnasium.envs.registration, "registry", dict(gymnasium.registry))
    monkeypatch.setattr(gymnasium, "registry", gymnasium.envs.registration.registry)
    only_ours = importlib.metadata.distribution("roads").entry_points
    monkeypatch.setattr(registry, "entry_points", only_ours.select)
    monkeypatch.setattr(registry, "_load_plugins", registry._load_plugins.__wrapped__)
    assert reward_of(EnvSource("roads/Toll-v0").make()) == 3


def test_a_secret_in_info_is_hidden_in_the_table_of_steps(monkeypatch):
    monkeypatch.setenv("TOLL_API_KEY", "zq81-77aa")
    steps = rollyard.trajectories("tests.orders:take_all", env=M + "Chatty", episodes=2)
    assert steps[["info.sent", "info.lane"]].to_numpy().tolist() == [["key <hidden>", "a"]] * 2


HER = {"algorithm": "dqn", "params": {"her": True, "gamma": 0.9, "learning_starts": 200}}


@pytest.mark.slow
def test_hindsight_gives_compute_reward_the_info_of_each_step():
    result, _ = train(M + "Ferry", steps=4000, policy={"hidden": [32]}, **HER)
    assert result.eval_return_mean == -2


def test_hindsight_is_refused_where_compute_reward_differs_from_any_steps_reward():
    with pytest.raises(InputError, match=r"a step's reward was .* make the two agree"):
        checked(experiment_of(M + "Ferry", env_config={"tip": 0.5}, **HER))


def test_hindsight_is_refused_where_compute_reward_ignores_the_goals():
    class Flat(Ferry):
        def compute_reward(self, achieved, desired, info):
            return -1.0

    with pytest.raises(InputError, match="gives the same whether the goal is reached or not"):
        checked(experiment_of("python:Flat", **HER), Flat)


def stepped(envs, steps):
    seen = []
    for _ in range(steps):
        envs.step(np.zeros((envs.size, 1)))
        seen.append((envs.inputs.features.tolist(), envs.step_infos(["steps"])))
    return seen


def saved_and_restored(before, after):
    """What the first batch and the restored one go on to show, and whether it was restored."""
    with (
        contextlib.closing(before.training_batch(4)) as first,
        contextlib.closing(after.training_batch(4)) as second,
    ):
        first.reset(range(4))
        stepped(first, 10)
        state = pickle.dumps(first.get_state())
        assert len(state) < 50_000  # the catalogue that each copy has built is not in it
        if not second.set_state(pickle.loads(state)):
            return second.take_report().notices
        return stepped(first, 10) == stepped(second, 10)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_env_goes_on_from_a_checkpoint_with_all_that_it_has_counted(processes):
    source = EnvSource(Apprentice, processes=processes)
    assert saved_and_restored(source, source) is True


def test_an_env_is_not_restored_over_other_settings():
    assert saved_and_restored(EnvSource(Apprentice), EnvSource(Apprentice, {"pay": 2.0})) == {}


@pytest.mark.parametrize(
    ("env", "reason"),
    [(ApprenticeInDatabase, "does not go on as the original"), (apprentices, "start anew")],
)
def test_an_env_that_cannot_be_restored_faithfully_starts_anew_with_a_notice(env, reason):
    assert reason in saved_and_restored(EnvSource(env), EnvSource(env))["env state"]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "q_learning"])
def test_a_restored_trainer_equals_one_that_was_never_stopped(algorithm, tmp_path):
    settings = {"steps": 2048, "info_metrics": ["steps"], "params.num_envs": 2}
    with trainer_of(M + "Apprentice", algorithm, **settings) as whole:
        whole.train_until(1024)
        whole.save(tmp_path)
        expected = whole.train_until(2048).metrics
    with trainer_of(M + "Apprentice", algorithm, **settings) as resumed:
        resumed.load(tmp_path)
        found = resumed.train_until(2048).metrics
    assert found["info/steps/mean"] == expected["info/steps/mean"] == 768.5
    assert found["train/return_mean"] == expected["train/return_mean"]
