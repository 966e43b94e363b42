import importlib
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from envs.drone_hover import DroneHover
from rollyard import CompiledEnv, InputError, RunError
from rollyard.config.loading import resolve
from rollyard.environment.batch.compiled import CompiledBatch
from rollyard.environment.batch.python import PythonBatch
from rollyard.environment.classic.acrobot import Acrobot
from rollyard.environment.classic.cart_pole import CartPole
from rollyard.environment.classic.mountain_car import MountainCar, MountainCarContinuous
from rollyard.environment.classic.pendulum import Pendulum
from rollyard.environment.source import EnvSource
from rollyard.tasks.env.single.score import ScoreSettings, score
from tests.workbench import Workbench

TWINS = [
    ("CartPole-v1", CartPole, {}),
    ("CartPole-v1", CartPole, {"sutton_barto_reward": True}),
    ("Acrobot-v1", Acrobot, {}),
    ("Pendulum-v1", Pendulum, {}),
    ("Pendulum-v1", Pendulum, {"g": 3.7}),
    ("MountainCar-v0", MountainCar, {}),
    ("MountainCar-v0", MountainCar, {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", MountainCarContinuous, {}),
]


def pump(space, observation):
    """Mostly push along the motion, which reaches the goals, walls and speed limits."""
    if space.np_random.random() < 0.15:
        return space.sample()
    forward = observation[-1] > 0
    if isinstance(space, spaces.Discrete):
        return int(space.n - 1 if forward else 0)
    return 1.5 * (space.high if forward else space.low)


@pytest.mark.parametrize(("name", "twin", "config"), TWINS)
def test_a_twin_matches_gymnasium_step_for_step(name, twin, config):
    theirs, ours = gymnasium.make(name, **config), twin(**config)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    theirs.action_space.seed(0)
    terminations = 0
    for seed in range(8):
        observation, _ = theirs.reset(seed=seed)
        np.testing.assert_allclose(ours.reset(seed=seed)[0], observation, atol=1e-7)
        terminated = truncated = False
        while not (terminated or truncated):
            action = pump(theirs.action_space, observation)
            observation, reward, terminated, truncated, _ = theirs.step(action)
            step = ours.step(action)
            np.testing.assert_allclose(step[0], observation, atol=2e-6, rtol=1e-6)
            assert step[1:3] == (pytest.approx(reward, abs=1e-6), terminated)
            # The swinging ones are chaotic, and would amplify the last bit of each step.
            np.testing.assert_allclose(ours.state, theirs.unwrapped.state, atol=1e-6)
            ours.state[:] = theirs.unwrapped.state
        terminations += terminated
    assert terminations > 0 or name == "Pendulum-v1"


@pytest.mark.parametrize("name", sorted({name for name, _, _ in TWINS} | {"CartPole-v0"}))
def test_an_id_trains_on_its_twin_with_the_same_time_limit(name):
    envs = EnvSource(name).fastest_batch(2)
    assert isinstance(envs, CompiledBatch)
    assert envs.time_limit == gymnasium.spec(name).max_episode_steps
    assert EnvSource(name, {}, 7).fastest_batch(2).time_limit == 7


def test_a_compiled_envs_own_time_limit_holds_in_either_batch():
    source = EnvSource(DroneHover)
    assert source.plain_batch(1).time_limit == source.fastest_batch(1).time_limit == 200


class DoubledReward(CartPole):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 2 * reward, *rest


@pytest.mark.parametrize(
    "source",
    [
        EnvSource(DoubledReward),
        EnvSource(
            lambda: gymnasium.wrappers.TransformReward(CartPole(), lambda reward: 2 * reward)
        ),
        EnvSource(lambda: gymnasium.make("CartPole-v1")),
        EnvSource("CartPole-v1", {"render_mode": "rgb_array"}),
    ],
)
def test_python_that_might_change_the_task_is_never_compiled_away(source):
    assert isinstance(source.fastest_batch(1), PythonBatch)


@pytest.mark.parametrize("env", [DroneHover, CartPole])
def test_the_batch_and_the_gymnasium_face_play_the_same_episodes(env):
    source = EnvSource(env, {}, 15)
    compiled, plain = source.fastest_batch(1), source.plain_batch(1)
    rng, ends = np.random.default_rng(0), np.zeros(2)
    for envs in (compiled, plain):
        envs.reset([5])
    for _ in range(200):
        values = plain.decoder.to_values(plain.decoder.random_decisions(rng, plain.inputs.masks))
        for envs in (compiled, plain):
            envs.step(values.astype(np.float32).astype(float))
        names = ["inputs", "rewards", "terminated", "truncated"]
        for name in names + ["final_inputs"] * int(plain.truncated[0]):
            np.testing.assert_equal(getattr(compiled, name), getattr(plain, name))
        ends += plain.terminated[0], plain.truncated[0]
    assert ends[1] > 0
    assert ends[0] > 0 or env is DroneHover


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_users_compiled_env_is_a_valid_gymnasium_env_and_learns():
    check_env(DroneHover(), skip_render_check=True)
    experiment = resolve(Path(__file__).parents[2] / "tuning/drone_hover.yaml").experiment
    bench = Workbench(experiment.env, experiment.env_config)
    assert isinstance(bench.envs, CompiledBatch)
    bench.train(100_000)
    assert score(bench.policy(), bench.source, ScoreSettings(20, seed=0)).return_mean > 185


def _start(state, parameters, rng, observation):
    pass


def _overrun(state, action, parameters, rng, observation):
    state[1] = 1
    return 0, False


def _blow_up(state, action, parameters, rng, observation):
    state[0] += 1
    observation[1] = np.nan if state[0] == 5 else 0
    return 0, False


def _mistyped(state, action, parameters, rng, observation):
    return "reward"


def compiled(step):
    box, choice = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
    return lambda: CompiledEnv(
        observation_space=box, action_space=choice, state_size=1, reset=_start, step=step
    )


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize(
    ("step", "message"),
    [(_overrun, "IndexError"), (_blow_up, r"nan for observation\[1\] at its step 5\.")],
)
def test_a_fault_in_compiled_code_is_reported(step, message, engine):
    with pytest.raises(RunError, match=message):
        Workbench(compiled(step), engine=engine).collect()


def test_a_function_that_does_not_compile_is_bad_input():
    with pytest.raises(InputError, match="No conversion from"):
        EnvSource(compiled(_mistyped)).make()


CACHED_ENV = """
import numpy as np, gymnasium, rollyard, physics
from physics import push

def reset(state, parameters, rng, observation):
    pass

def step(state, action, parameters, rng, observation):
    return push(1.0) + physics.OFFSETS[1], False

box, choice = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
env = rollyard.CompiledEnv(
    observation_space=box, action_space=choice, state_size=1, reset=reset, step=step
)
"""
PHYSICS = """
import numba, numba.extending, numpy as np
GAIN, OFFSETS = {gain}, np.array([0, {offset}.0])

@{decorator}
def push(force):
    return GAIN * force
"""


def test_a_compiled_env_is_cached_until_a_helper_or_a_constant_elsewhere_changes(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "cached_env.py").write_text(CACHED_ENV)

    def reward_and_hits(gain, offset, decorator="numba.njit"):
        (tmp_path / "physics.py").write_text(PHYSICS.format(**locals()))
        importlib.invalidate_caches()
        try:
            env = importlib.import_module("cached_env").env
        finally:
            del sys.modules["cached_env"], sys.modules["physics"]
        env.reset()
        return env.step(0)[1], sum(env._step.stats.cache_hits.values())

    assert [reward_and_hits(2, 10), reward_and_hits(2, 10)] == [(12, 0), (12, 1)]
    assert [reward_and_hits(3, 10), reward_and_hits(3, 20)] == [(13, 0), (23, 0)]
    # The code of these helpers is not what their globals show, so nothing that uses one is kept.
    for unknown in ("extending.register_jitable", "njit('f8(f8)')", "njit(cache=True)"):
        assert [reward_and_hits(4, 20, f"numba.{unknown}") for _ in range(2)] == [(24, 0)] * 2
