import subprocess
import sys

import cloudpickle
import gymnasium
import pytest

from rollyard import InputError
from rollyard.environment.batch import time_limit_of
from rollyard.environment.check import quick_check
from rollyard.environment.references import portable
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
        raise gymnasium.error.DependencyNotInstalled("Box2D is not installed")

    with pytest.raises(InputError, match="pip install Box2D pygame-ce"):
        EnvSource(needs_box2d).make()


@pytest.mark.parametrize("name", ["LunarLander-v3", "Hopper-v5", "FrozenLake-v1", "Blackjack-v1"])
def test_gymnasiums_other_envs_pass_the_check_unchanged(name):
    assert portable(name) == name
    assert quick_check(EnvSource(name)) == []


def test_the_check_shows_the_envs_own_traceback():
    with pytest.raises(InputError) as error:
        quick_check(EnvSource(Faulty, {"fault": "boom", "at": 2}))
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
    (tmp_path / "tasks/base.py").write_text("from gymnasium import Env")
    (tmp_path / "tasks/shop.py").write_text(
        f"from {'' if package else '.'}base import Env\nclass Shop(Env): pass"
    )
    script = "from rollyard.environment.source import EnvSource as S\n"
    script += "print(type(S('tasks/shop.py:Shop').make()).__module__)"
    module = subprocess.check_output([sys.executable, "-P", "-c", script], cwd=tmp_path, text=True)
    assert module.startswith("env_" if package else "tasks.shop")


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_an_unbounded_action_gets_a_notice(dtype):
    class Unbounded(Counter):
        action_space = gymnasium.spaces.Box(0, float("inf"), (1,), dtype)

    (notice,) = quick_check(EnvSource(Unbounded))
    assert notice.startswith("action is not bounded")
