"""The defaults that follow the env: what they become, and that they yield and are kept."""

import math

import pytest

from rollyard.api.arguments import settings_layer
from rollyard.api.checking import check
from rollyard.cli import check_report
from rollyard.config.changes import setting_of
from rollyard.config.loading import from_yaml, resolve, to_yaml
from rollyard.config.search import with_search
from tests.trials import checked, experiment_of


def chosen(env, **settings):
    return checked(experiment_of(env, preset="none", **settings)).experiment


def assert_has(experiment, expected):
    assert {key: setting_of(experiment, key) for key in expected} == expected


def test_ppo_with_one_control_starts_with_pink_noise():
    expected = {"policy.activation": "relu", "policy.log_std_init": 0, "params.epochs": 10}
    expected |= {"params.action_noise": "pink", "params.pink_steps": 10_000}
    assert_has(chosen("Pendulum-v1", steps=50_000), expected | {"params.exploration": "auto"})


def test_ppo_with_many_controls_has_less_noise_in_each():
    experiment = chosen("tests.known_envs:Joints")
    assert experiment.policy.log_std_init == pytest.approx(-math.log(6) / 2, abs=0.01)
    expected = {"policy.activation": "tanh", "params.action_noise": "white", "params.epochs": 5}
    assert_has(experiment, expected)


def test_off_policy_sizes_follow_the_env_and_the_budget():
    small = {"policy.hidden": [64, 64], "steps": 50_000, "params.buffer_size": 100_000}
    assert_has(chosen("Pendulum-v1", algorithm="sac"), small | {"params.action_noise": "pink"})
    large = {"policy.hidden": [128, 128], "steps": 300_000, "params.buffer_size": 300_000}
    large |= {"params.action_noise": "white", "params.target_entropy": -3}
    assert_has(chosen("tests.known_envs:Joints", algorithm="sac"), large)
    assert chosen("CartPole-v1", algorithm="dqn", steps=10**7).params.buffer_size == 10**6


@pytest.mark.parametrize(
    ("env", "noise", "n_step"), [("HalfCheetah-v5", "pink", 1), ("Ant-v5", "white", 2)]
)
def test_sac_with_many_controls_gets_long_pushes_only_where_nothing_falls(env, noise, n_step):
    assert chosen(env, algorithm="td3").params.action_noise == "white"
    params = chosen(env, algorithm="sac").params
    assert (params.action_noise, params.n_step) == (noise, n_step)


def test_a_time_limit_counts_also_where_the_env_truncates_its_own_episodes():
    assert chosen("tests.known_envs:Dial", algorithm="sac").params.atoms == 1  # after 10 steps
    assert chosen("Pendulum-v1", algorithm="sac", max_episode_steps=50).params.atoms == 1
    assert chosen("Pendulum-v1", algorithm="sac").params.atoms is None
    assert chosen("tests.known_envs:Joints", algorithm="sac").params.atoms is None  # it terminates
    assert chosen("tests.known_envs:Endless", algorithm="dqn").params.gamma == 0.995
    assert chosen("tests.known_envs:TwoSteps", algorithm="dqn").params.gamma == 0.99


def test_check_shows_what_was_chosen_and_not_what_was_given():
    given = settings_layer({"algorithm": "sac", "policy.hidden": [8]})
    survey = check(resolve("tests.known_envs:Joints", given))
    assert check_report.as_json(survey)["chosen"]["steps"] == 300_000
    assert "params.target_entropy: -3.0\n" in check_report.as_text(survey)
    assert "policy.hidden" not in survey.chosen


def test_what_the_user_or_a_preset_sets_wins_also_at_the_plain_default():
    given = {"policy.activation": "tanh", "params.epochs": 10, "params.exploration": "none"}
    assert_has(chosen("Pendulum-v1", **given), given)
    assert chosen("Pendulum-v1", **{"params.action_noise": "pink"}).params.pink_steps is None
    assert checked(experiment_of("CartPole-v1", steps=10**6)).experiment.params.epochs == 4


def test_a_stored_run_has_nothing_left_to_choose(tmp_path):
    experiment = chosen("Pendulum-v1", steps=50_000)
    text = to_yaml(experiment)
    assert "undecided" not in text
    (file := tmp_path / "experiment.yaml").write_text(text)
    assert resolve(file).experiment == experiment
    longer = resolve(file, settings_layer({"steps": 10**6})).experiment
    assert checked(longer).experiment.params == experiment.params


def test_a_run_that_is_checked_on_another_machine_takes_its_open_choices_along():
    sent = from_yaml(to_yaml(experiment_of("Pendulum-v1", preset="none")), "sent")
    assert checked(sent).experiment == chosen("Pendulum-v1")


def test_each_algorithm_of_a_search_gets_its_own_defaults():
    search = {"space": {"algorithm": {"choice": ["ppo", "sac", "td3"]}}}
    search["per_algorithm"] = {"td3": {"policy": {"hidden": [8]}}}
    resolved = resolve("tests.known_envs:Joints", settings_layer({"search": search}))
    experiment = checked(with_search(resolved).experiment, kind="tune").experiment
    starts = experiment.search["per_algorithm"]
    assert [starts[name]["policy"]["hidden"] for name in ("sac", "td3")] == [[128, 128], [8]]
    assert (experiment.policy.hidden, experiment.undecided) == ([64, 64], [])


@pytest.mark.parametrize("algorithm", ["ddpg", "td3", "sac"])
def test_a_run_of_an_earlier_release_keeps_its_plain_critics(algorithm):
    own = "{n_step: 3, tau: 0.01" + (", policy_delay: 2}" if algorithm == "td3" else "}")
    old = from_yaml(f"env: Pendulum-v1\nalgorithm: {algorithm}\nparams: {own}", "stored")
    expected = {"atoms": 1, "value_limit": 10, "critic_norm": False, "unit_weights": False}
    expected["level_critic"] = False
    expected["policy_delay"] = 2 if algorithm == "td3" else 1
    assert old.params.model_dump(include=set(expected)) == expected
    assert getattr(old.params, "pessimism", "always") == "always"
    assert getattr(old.params, "saturation_cost", 0) == 0
    assert checked(old).experiment.params == old.params
