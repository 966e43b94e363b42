"""A bound such as 1e7 may be a real amount, or stand for none."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.schema import PolicySettings
from rollyard.core.records import Plan
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.structure import describe
from rollyard.policy.starting import settings_to_start_from
from rollyard.tasks.env.multi import preflight as game_preflight
from rollyard.tasks.env.single.preflight import check_here
from tests.games import Repeat
from tests.workbench import Workbench


class Order(gymnasium.Env):
    """The best action is the observation times `unit`. With a `fee`, it is to do nothing."""

    observation_space = spaces.Box(-1e7, 1e7, (1,))
    action_space = spaces.Box(-1e7, 1e7, (1,))

    def __init__(self, unit=1.0, fee=False, noise=0.0):
        self.unit, self.fee, self.noise = unit, fee, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.need = self.np_random.uniform(1, 3, 1).astype(np.float32)
        return self.need, {}

    def step(self, action):
        miss = abs(action[0] / self.unit - (0 if self.fee else self.need[0]))
        return self.need, -miss + np.random.default_rng().normal(0, self.noise), True, False, {}


class Pushing(Repeat):
    def action_space(self, agent):
        return Order.action_space

    def step(self, actions):
        return super().step(dict.fromkeys(actions, 0))


def checked(plan=None, settings=None, **config):
    overrides = keyword_layer({"env_config": config} | (settings or {}))
    experiment = resolve(f"{__name__}:Order", overrides).experiment
    return check_here(experiment, None, plan or Plan()).experiment


def bench_of(experiment):
    settings = {"huge_bound": experiment.policy.huge_bound}
    shape = {"num_envs": 32, "rollout_steps": 8, "minibatch_size": 64, "lr": 3e-3}
    return Workbench(EnvSource.of(experiment), policy=settings, **shape)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "huge_bound"), [(1.0, 1e6), (3e6, 1e30)])
def test_the_rewards_decide_the_scale_and_the_policy_learns_on_it(unit, huge_bound, tmp_path):
    experiment = checked(unit=unit)
    assert experiment.policy.huge_bound == huge_bound
    bench = bench_of(experiment)
    bench.train(8000)
    bench.policy().save(tmp_path)
    policy = rollyard.load_policy(tmp_path)
    assert [policy.act([need])[0] / unit for need in (1.3, 2.7)] == pytest.approx(
        [1.3, 2.7], abs=0.3
    )
    fixed = settings_to_start_from(policy, PolicySettings(), ["distribution"])
    assert fixed["policy.huge_bound"] == (1e6 if unit == 1 else None)


@pytest.mark.parametrize("config", [{"unit": 3e3}, {"fee": True}, {"noise": 1.0}])
def test_without_evidence_the_user_must_say(config):
    with pytest.raises(InputError, match=r"policy\.huge_bound: action has a bound of a million"):
        checked(**config)
    assert checked(settings={"policy.huge_bound": 1e6}, **config).policy.huge_bound == 1e6


def test_a_game_with_a_huge_bound_needs_the_setting():
    def check(**settings):
        overrides = keyword_layer({"agents.sides": [["*"]]} | settings)
        experiment = resolve(f"{__name__}:Pushing", overrides).experiment
        return game_preflight.check_here(experiment, None, Plan()).experiment

    with pytest.raises(InputError, match=r"policy\.huge_bound=1e6"):
        check()
    assert check(**{"policy.huge_bound": 1e6}).policy.huge_bound == 1e6


def test_what_was_stored_without_the_setting_keeps_the_scale_of_its_bounds(tmp_path):
    experiment = checked(Plan(spaces=[describe(Order.action_space)] * 2))
    assert experiment.policy.huge_bound is None
    policy = bench_of(experiment).policy()
    policy._network.tensors["layers.2.weight"][:] = 0
    policy._network.tensors["layers.2.bias"][:] = 0.25
    policy.save(tmp_path)
    description = json.loads((tmp_path / "policy.json").read_text())
    assert (description["format_version"], "huge_bound" in description) == (1, False)
    assert rollyard.load_policy(tmp_path).act([2.0]) == [2.5e6]
    fixed = settings_to_start_from(policy, PolicySettings(huge_bound=1e6), ["distribution"])
    assert fixed["policy.huge_bound"] is None
