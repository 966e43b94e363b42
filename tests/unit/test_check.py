"""What `rollyard check` finds, and what training does with the same faults."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rollyard import InputError, RunError
from rollyard.algorithms.on_policy.learner import coefficients_at
from rollyard.api.checking import check
from rollyard.cli import check_report
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.environment.batch.base import Reading
from rollyard.environment.checks.quick import quick_check
from rollyard.environment.checks.survey import survey
from rollyard.environment.source import EnvSource
from tests.known_envs import Counter, Dial, Endless, Faulty
from tests.tasks import Shelves, Spot
from tests.trials import checked, experiment_of
from tests.workbench import Workbench


class Sensors(gymnasium.Env):
    """Episodes of ten steps. From step `at` on, `changes` replace its fields."""

    action_space = spaces.Discrete(2)

    def __init__(self, at=5, declared="float32", **changes):
        self.at, self.changes, self.total = at, changes, 0
        self.observation_space = spaces.Dict(
            heat=spaces.Box(0, 0.1, (2, 2), declared), mode=spaces.Discrete(3)
        )

    def reset(self, *, seed=None, options=None):
        return {"heat": np.zeros((2, 2), np.float32), "mode": 0}, {}

    def step(self, action):
        self.total += 1
        fields = self.reset()[0] | {"reward": 1.0} | (self.changes if self.total >= self.at else {})
        reward = fields.pop("reward")
        return fields, reward, self.total % 10 == 0, False, {}


@pytest.mark.parametrize(("declared", "given"), [("float32", "float64"), ("float64", "float32")])
def test_a_harmless_dtype_is_cast_and_its_rounding_is_no_breach_of_bounds(declared, given):
    bench = Workbench(Sensors, {"declared": declared, "heat": np.full((2, 2), 0.1, given)})
    assert bench.collect().inputs.features[5, 0, :4].tolist() == [np.float32(0.1)] * 4
    assert bench.envs.take_report().notices == {}


def test_a_value_past_its_bound_is_noted_once_and_used_as_it_is():
    bench = Workbench(Sensors, {"heat": np.float32([[0, 0], [7.5, 0]])})
    assert bench.collect().inputs.features[5, 0, 2] == 7.5
    (notice,) = bench.envs.take_report().notices.values()
    assert notice.startswith(
        "observation['heat'][1, 0] is 7.5, above its upper bound of 0.1, at the env's step 5."
    )
    bench.collect()
    assert bench.envs.take_report().notices == {}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"at": 500, "heat": np.full((2, 2), np.nan)}, r"\['heat'\]\[0, 0\] at its step 500"),
        ({"at": 500, "reward": np.nan}, "nan for the reward at its step 500"),
        ({"reward": [1, 2]}, r"step 5, the reward is \[1, 2\], not one number"),
        ({"heat": np.zeros(5)}, r"step 5, observation\['heat'\] has shape \(5,\)"),
    ],
)
def test_what_cannot_be_learned_from_stops_training_at_its_step(config, message):
    with pytest.raises(RunError, match=message):
        Workbench(Sensors, config, num_envs=1, rollout_steps=600).collect()


def test_one_enormous_reward_leaves_the_weights_finite():
    class Jackpot(Counter):
        total = 0

        def step(self, action):
            observation, reward, *rest = super().step(action)
            self.total += 1
            return observation, 1e30 if self.total == 200 else reward, *rest

    bench = Workbench(Jackpot, num_envs=1)
    before = bench.network.weights.clone()
    for steps in range(3):
        bench.updater.update(bench.collect(), coefficients_at(bench.params, 0), steps)
    assert 0 < (bench.network.weights - before).abs().max() < 200


def test_an_image_of_fractions_is_not_silently_rounded_to_black():
    class Dim(Spot):
        def reset(self, **options):
            return super().reset(**options)[0] / 255, {}

    with pytest.raises(InputError, match=r"observation\[0, 0, 0\] holds 0.\d+, which is not in"):
        quick_check(EnvSource(Dim).plain_batch(1))


def test_every_breach_is_listed_with_its_field_index_value_and_step():
    heat = np.float64([[0, 7.5], [np.nan, 0]])
    found = survey(EnvSource(Sensors, {"heat": heat, "mode": 3, "reward": None, "extra": 1}))
    assert {(b.field, b.kind, b.fatal, b.step, str(b.index), b.value) for b in found.breaches} == {
        ("observation['heat']", "not finite", True, 5, "[1, 0]", "nan"),
        ("observation['heat']", "bounds", False, 5, "[0, 1]", "7.5"),
        ("observation['heat']", "dtype", False, 5, "None", None),
        ("observation['mode']", "bounds", True, 5, "[]", "3"),
        ("observation['extra']", "undeclared", False, 5, "None", None),
        ("reward", "value", True, 5, "None", "None"),
    }
    assert "cannot train" in check_report.as_text(found)
    assert not check_report.as_json(found)["ok"]


def test_an_exception_is_reported_with_the_envs_own_traceback():
    (breach,) = survey(EnvSource(Faulty, {"fault": "boom", "at": 77})).breaches
    assert (breach.step, breach.kind, breach.fatal) == (77, "ZeroDivisionError", True)
    assert "known_envs.py" in breach.text
    assert "inspector.py" not in breach.text


def test_a_sound_env_is_measured():
    reading = Reading(info_keys=["paid.now", "paid", "typo"])
    report = check_report.as_json(
        survey(EnvSource(Shelves, {"convention": "method"}, None, (), reading))
    )
    assert (report["ok"], report["breaches"], report["seeding"]) == (True, [], "works")
    assert report["action_masks"] == "action_masks()"
    assert report["episode_length"] == {"mean": 5, "std": 0, "min": 5, "max": 5}
    assert (report["reward"]["min"], report["reward"]["max"]) == (0, 0.2)
    assert report["steps_per_second"] > 0
    assert report["notices"] == [
        "info_metrics: paid is a dict, and only numbers count.",
        "info_metrics: no step's info had a number under typo.",
    ]


class Careless(Dial):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([random.random()]), {}


class Unseeded(Dial):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize(
    ("env", "verdict"),
    [(Counter, "no randomness"), (Careless, "global generators"), (Unseeded, "broken")],
)
def test_seeding_is_judged(env, verdict):
    assert survey(EnvSource(env)).seeding == verdict


def test_an_endless_env_is_pointed_to_the_time_limit():
    assert "max_episode_steps" in survey(EnvSource(Endless)).notices["endless"]
    assert set(survey(EnvSource(Endless, {}, 7)).episode_lengths) == {7}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"evaluation.baseline": "tests.tasks:lowest_shelf"},
            "must return an action: -1 is not in",
        ),
        ({"evaluation.baseline": "tests.tasks:highest_open"}, r"(?s)tasks.py.*IndexError"),
        ({"policy.custom": "tests.networks:TwoOutputs"}, "must return one tensor"),
        ({"policy.convolutions": [[8, 3, 1]]}, "Nothing here would use them"),
    ],
)
@pytest.mark.slow
def test_the_rest_of_the_users_code_is_tried_too(settings, message):
    with pytest.raises(InputError, match=message):
        check(resolve("tests.known_envs:Dial", keyword_layer(settings)))


def test_a_signal_that_float32_would_lose_is_refused():
    class Clock(Counter):
        observation_space = spaces.Box(0, np.inf, (1,), np.float64)

        def step(self, action):
            count, *rest = super().step(action)
            return 1.7e9 + 30 * count.astype(float), *rest

        def reset(self, **options):
            return 1.7e9 + super().reset()[0].astype(float), {}

    (notice,) = quick_check(EnvSource(Clock).plain_batch(1)).values()
    assert notice.startswith("observation[0] is about 1.7e+09 and changes by only 30")


def test_an_env_that_fails_to_close_keeps_its_report():
    class Stuck(Counter):
        def close(self):
            raise OSError("stuck")

    with pytest.warns(UserWarning, match="(?s)failed to close.*stuck"):
        assert survey(EnvSource(Stuck)).can_train


def rectangle(width=None, height=None):
    return Counter() if width is None else Counter(length=width * height)


def test_searched_arguments_may_need_each_other_but_must_exist():
    def search(*names):
        space = {f"env_config.{name}": {"choice": [2, 3]} for name in names}
        return checked(experiment_of(f"{__name__}:rectangle", search={"space": space}), kind="tune")

    assert search("width", "height").experiment.env_config == {}
    with pytest.raises(InputError, match=r"search\.space: .*hieght: the env takes no such"):
        search("width", "hieght")
