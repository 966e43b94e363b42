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
