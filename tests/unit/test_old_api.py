import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rollyard import InputError
from rollyard.environment.checks.quick import quick_check
from rollyard.environment.source import EnvSource
from tests.workbench import Workbench


class Discrete:
    """Shaped like old gym's, which is no Gymnasium space."""

    def __init__(self, n):
        self.n = n


class Plain:
    observation_space, action_space = Discrete(100), Discrete(2)

    def seed(self, seed):
        self.start = seed % 50

    def reset(self):
        self.time = 0
        return self.start

    def step(self, action):
        self.time += 1
        timed_out = self.time == 3
        done = timed_out or (self.time == 2 and action == 1)
        return self.start + self.time, 1, done, {"TimeLimit.truncated": timed_out}


class Subclass(Plain, gymnasium.Env):
    observation_space, action_space = spaces.Discrete(100), spaces.Discrete(2)


class HalfPorted(Subclass):
    start = 7

    def reset(self, *, seed=None, options=None):
        return super().reset(), {}


@pytest.mark.parametrize("env", [Plain, Subclass, HalfPorted, EnvSpec("Old-v0", Plain)], ids=str)
def test_an_old_env_is_adapted_with_one_notice(env):
    (notice,) = quick_check(EnvSource(env, {}, 10).plain_batch(2)).values()
    assert "old gym API" in notice
    rollout = Workbench(env, limit=10, num_envs=4, rollout_steps=30).collect()
    assert set(rollout.lengths[rollout.terminated]) == {2}
    assert set(rollout.lengths[rollout.truncated]) == {3}


def test_the_seed_reaches_an_old_envs_seed_method():
    assert EnvSource(Plain).make().reset(seed=53) == (3, {})


def test_an_old_observation_that_is_a_pair_is_not_taken_for_observation_and_info():
    class Pair(Subclass):
        observation_space = spaces.Tuple([spaces.Discrete(2), spaces.Dict(x=spaces.Discrete(2))])

        def reset(self):
            return 1, {"x": 0}

    assert EnvSource(Pair).make().reset() == ((1, {"x": 0}), {})


@pytest.mark.parametrize("result", [(0, 1.0, False), (0, 1.0, False, False)])
def test_a_step_of_neither_api_names_the_two_signatures(result):
    class Odd(HalfPorted):
        def step(self, action):
            return result

    with pytest.raises(InputError, match=r"(?s)reset\(self, \*, seed.*terminated, truncated, info"):
        quick_check(EnvSource(Odd).plain_batch(1))


def test_a_users_wrapper_still_finds_the_envs_attributes():
    env = EnvSource(HalfPorted).make()
    env.set_wrapper_attr("start", np.int64(9))
    assert env.start == env.unwrapped.start == 9


def test_an_id_from_old_gyms_registry_is_found(monkeypatch):
    spec = SimpleNamespace(entry_point=f"{__name__}:Plain", max_episode_steps=1, kwargs={})
    monkeypatch.setitem(sys.modules, "gym", SimpleNamespace(spec={"Old-v3": spec}.__getitem__))
    env = EnvSource(f"{__name__}:Old-v3").make()
    assert (env.reset(seed=4), env.step(0)[:4]) == ((4, {}), (5, 1, False, True))


def test_a_reset_that_swallows_the_seed_is_seeded_the_old_way():
    class Swallows(Subclass):
        def reset(self, **ignored):
            return super().reset()

    assert EnvSource(Swallows).make().reset(seed=53) == (3, {})
