import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import gymnasium
import pytest

from rollyard import InputError
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.environment.batch.python import time_limit_of
from rollyard.environment.checks.quick import quick_check
from rollyard.environment.loading.references import portable
from rollyard.environment.loading.registry import is_known_everywhere
from rollyard.environment.source import EnvSource
from tests.known_envs import Counter, Dial, Faulty

FILE = """
from shop_prices import PRICE
from tests.known_envs import Counter

class Shop(Counter):
    def __init__(self, length=PRICE):
        super().__init__(length)

def rllib_style(config):
    return Shop(config["length"])

def broken():
    return Shop(1 / 0)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "shop_prices.py").write_text("PRICE = 7")
    (tmp_path / "random.py").write_text(FILE)
    return tmp_path / "random.py"


def test_a_file_may_import_its_siblings_and_be_named_like_a_standard_module(file):
    assert EnvSource(f"{file}:Shop").make().length == 7
    assert hasattr(sys.modules["random"], "Random")


@pytest.mark.parametrize("name", ["Shop", "rllib_style"])
def test_settings_go_in_as_keywords_or_as_one_dict(file, name):
    assert EnvSource(f"{file}:{name}", {"length": 4}).make().length == 4


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ("CartPol-v1", {}, "Did you mean: `CartPole`"),
        ("{file}:Shpo", {}, "Did you mean Shop"),
        ("{file}", {}, "It defines: Shop, rllib_style, broken"),
        ("{file}x.py:Shop", {}, "there is no file"),
        ("{file}:Shop", {"lenght": 1}, "env_config.lenght.*It takes: length"),
        ("{file}:broken", {}, r"(?s)line 13, in broken.*ZeroDivisionError"),
        ("no_such_module:Env", {}, "No module named 'no_such_module'"),
        ("decimal:Decimal", {}, "gave a Decimal"),
    ],
)
def test_an_env_that_cannot_be_made_is_bad_input(file, env, config, message):
    with pytest.raises(InputError, match=message):
        EnvSource(env.format(file=file), config).make()


def test_a_missing_extra_gives_its_install_command():
    def needs_box2d():
        raise gymnasium.error.DependencyNotInstalled from ModuleNotFoundError(name="Box2D")

    with pytest.raises(InputError, match="pip install Box2D pygame-ce"):
        EnvSource(needs_box2d).make()


@pytest.mark.parametrize("name", ["LunarLander-v3", "Hopper-v5", "FrozenLake-v1", "Blackjack-v1"])
def test_gymnasiums_other_envs_pass_the_check_unchanged(name):
    assert portable(name) == name
    assert quick_check(EnvSource(name).plain_batch(1)) == {}


def test_the_check_shows_the_envs_own_traceback():
    with pytest.raises(InputError) as error:
        quick_check(EnvSource(Faulty, {"fault": "boom", "at": 2}).plain_batch(1))
    assert "known_envs.py" in str(error.value)
    assert "batch.py" not in str(error.value)


def test_the_tightest_time_limit_is_read_from_gymnasiums_wrappers():
    wrapped = gymnasium.wrappers.TimeLimit(gymnasium.wrappers.TimeLimit(Dial(), 4), 9)
    assert (time_limit_of(wrapped), time_limit_of(Dial())) == (4, None)


def test_a_class_travels_by_name_where_it_has_one():
    assert portable(Dial) == "tests.known_envs:Dial"


def test_an_id_registered_only_here_travels_whole():
    gymnasium.register("OnlyHere-v0", Counter, max_episode_steps=2, kwargs={"length": 9})
    try:
        pickled = cloudpickle.dumps(portable("OnlyHere-v0"))
    finally:
        del gymnasium.registry["OnlyHere-v0"]
    env = EnvSource(cloudpickle.loads(pickled)).make()
    assert (env.unwrapped.length, time_limit_of(env)) == (9, 2)


def test_a_lone_argument_under_any_name_takes_the_whole_dict():
    assert EnvSource(lambda options: Counter(options["length"]), {"length": 4}).make().length == 4


def test_each_env_gets_settings_of_its_own():
    def make(stock):
        stock.append(0)
        return Counter(len(stock))

    source = EnvSource(make, {"stock": [5]})
    assert [env.length for env in source.plain_batch(3).envs] == [2, 2, 2]
    assert source.config == {"stock": [5]}


def test_an_rllib_style_constructor_finds_its_place_and_keeps_its_defaults():
    def make(config={"size": 5}):  # noqa: B006
        return Counter((config["size"], config.worker_index, config.vector_index))

    envs = EnvSource(make, worker_index=3).plain_batch(2).envs
    assert [env.length for env in envs] == [(5, 3, 0), (5, 3, 1)]


@pytest.mark.parametrize("package", [None, "", "raise RuntimeError"])
def test_a_file_is_the_module_that_the_user_would_import(tmp_path, package):
    (tmp_path / "tasks").mkdir()
    if package is not None:
        (tmp_path / "tasks/__init__.py").write_text(package)
    (tmp_path / "tasks/base.py").write_text("from tests.known_envs import Dial as Env")
    (tmp_path / "tasks/shop.py").write_text(
        f"from {'' if package else '.'}base import Env\nclass Shop(Env): pass"
    )
    script = "from rollyard.environment.source import EnvSource as S\n"
    script += "print(type(S('tasks/shop.py:Shop').make().unwrapped).__module__)"
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-P", "-c", script]
    module = subprocess.check_output(command, cwd=tmp_path, text=True, env=variables)
    assert module.startswith("env_" if package else "tasks.shop")


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_an_unbounded_action_gets_a_notice(dtype):
    class Unbounded(Counter):
        action_space = gymnasium.spaces.Box(0, float("inf"), (1,), dtype)

    (notice,) = quick_check(EnvSource(Unbounded).plain_batch(1)).values()
    assert notice.startswith("action is not bounded")


def test_wrappers_are_applied_in_order_and_found_from_the_experiment_file(file):
    (file.parent / "extra.py").write_text(
        "from gymnasium.wrappers import TransformReward\n"
        "def times(env, factor): return TransformReward(env, lambda reward: factor * reward)"
    )
    (file.parent / "shop.yaml").write_text(
        "env: CartPole-v1\nwrappers:\n- extra.py:times: {factor: 5}\n"
        "- ClipReward: {max_reward: 3}\n- gymnasium.wrappers.TimeAwareObservation"
    )
    envs = EnvSource.of(resolve(file.parent / "shop.yaml").experiment).fastest_batch(2)
    quick_check(envs)
    assert (envs.rewards.tolist(), envs.inputs.features[:, 4].tolist()) == ([3, 3], [3, 3])


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("ClipRewrad", "wrappers: .*ClipRewrad"),
        ({"ClipReward": {"most": 1}}, "(?s)wrappers: cannot make.*'most'"),
        ("builtins:id", "must give an env"),
    ],
)
def test_a_wrapper_that_cannot_be_made_is_bad_input(wrapper, message):
    with pytest.raises(InputError, match=message):
        EnvSource(Dial, wrappers=[wrapper]).make()


def test_minigrid_loads_from_an_id_without_a_version_and_leaves_out_its_mission():
    envs = EnvSource("MiniGrid-Empty-5x5").plain_batch(1)
    (notice,) = quick_check(envs).values()
    assert notice.startswith("observation['mission'] is a MissionSpace")
    assert (envs.encoder.num_features, envs.encoder.num_pixels) == (4 + 7 * 7 * 3, 0)


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "ale_py:ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_atari_gets_its_preprocessing_from_the_preset(name):
    experiment = resolve(name).experiment
    env = EnvSource.of(experiment).make()
    start = env.reset(seed=0)[1]["episode_frame_number"]
    observation, *_, info = env.step(0)
    assert (observation.shape, observation.dtype, experiment.policy.frames) == (
        (84, 84),
        "uint8",
        4,
    )
    assert info["episode_frame_number"] == start + 4


def test_ataris_memory_is_not_replaced_by_its_screen():
    experiment = resolve("ALE/Pong-v5", keyword_layer({"env_config.obs_type": "ram"})).experiment
    assert EnvSource.of(experiment).make().observation_space.shape == (128,)


def test_a_constructors_own_default_is_kept_where_no_settings_are_given():
    own = SimpleNamespace(length=6)
    for make in (
        lambda config=None: Counter((own if config is None else config).length),
        lambda cfg=own: Counter(cfg.length),
        lambda context=6: Counter(context),
        lambda config=None: Counter(config.get("length", 6)),
    ):
        assert EnvSource(make).make().length == 6


def test_a_files_sibling_comes_before_a_module_of_that_name_in_the_current_folder(tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "prices.py").write_text("ID = 'Wrong-v0'")
    (tmp_path / "tasks/prices.py").write_text("ID = 'Shop-v0'")
    (tmp_path / "tasks/shop.py").write_text(
        "import gymnasium, prices\n"
        "gymnasium.register(prices.ID, 'gymnasium.envs.toy_text:FrozenLakeEnv')"
    )
    script = "from rollyard.environment.source import EnvSource as S\n"
    script += "print(S('tasks/shop.py:Shop-v0').make().observation_space)"
    printed = subprocess.check_output([sys.executable, "-P", "-c", script], cwd=tmp_path, text=True)
    assert printed == "Discrete(16)\n"


def test_gymnasiums_own_ids_are_known_and_a_users_id_for_its_class_is_not():
    script = "import gymnasium; print(*gymnasium.registry)"
    ids = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    usable = [each for each in ids if isinstance(gymnasium.spec(each).entry_point, str)]
    assert len(usable) > 35
    assert [each for each in usable if not is_known_everywhere(gymnasium.spec(each))] == []
    assert not is_known_everywhere(replace(gymnasium.spec("CartPole-v1"), id="CartPole-v7"))
