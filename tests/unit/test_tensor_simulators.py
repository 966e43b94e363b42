"""Batched simulators in torch and JAX, on a CPU and on the simulated GPU."""

import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import rollyard
from rollyard import InputError, RunError
from rollyard.environment.source import EnvSource
from rollyard.storage.journal import series
from tests.simulated_gpu import CPU, GPU, simulated_gpu
from tests.trials import checked, experiment_of, train
from tests.workbench import Workbench

HEATERS = "benchmarks.torch_heaters:Heaters"


class Clocks:
    """Each copy shows its time, in one tensor that it reuses. Copy i ends after 2 + i steps.

    Copy 0 terminates, and the others are truncated.
    """

    def __init__(self, num_envs=3, device="cpu", tells_last=False, resets=True):
        self.num_envs, self.device, self.tells_last, self.resets = (
            num_envs,
            device,
            tells_last,
            resets,
        )
        self.single_observation_space = spaces.Box(0.0, 99.0, (1,))
        self.single_action_space = spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.time = torch.zeros(num_envs, 1, device=device)
        self.limits = 2 + torch.arange(num_envs, device=device)

    def reset(self, *, seed=None, options=None):
        return self.time.zero_(), {}

    def step(self, action):
        assert (action.dtype, action.device.type) == (torch.int64, self.device)
        self.time += 1
        ended, info = self.time[:, 0] >= self.limits, {"cost": 2.0 * action}
        if self.tells_last:
            info |= {"final_observation": self.time.clone(), "_final_observation": ended}
        self.time *= ~(ended[:, None] & self.resets)
        terminated = ended & (self.limits == 2)
        return self.time, action.float(), terminated, ended & ~terminated, info


class IsaacClocks(Clocks, gymnasium.Env):
    pass


class ManiSkillClocks(Clocks, gymnasium.vector.VectorEnv):
    pass


@pytest.mark.parametrize("env", [IsaacClocks, ManiSkillClocks])
@pytest.mark.parametrize(("tells_last", "lasts"), [(True, [3, 4]), (False, [2, 3])])
def test_a_time_limit_is_no_termination_with_or_without_a_last_observation(env, tells_last, lasts):
    rollout = Workbench(env, {"tells_last": tells_last}, num_envs=3, rollout_steps=4).collect()
    assert rollout.inputs.features[..., 0].T.tolist() == [
        [0, 1, 0, 1, 0],
        [0, 1, 2, 0, 1],
        [0, 1, 2, 3, 0],
    ]
    assert (rollout.terminated.sum(0).tolist(), rollout.truncated.sum(0).tolist()) == (
        [2, 0, 0],
        [0, 1, 1],
    )
    assert rollout.final_inputs.features[:, 0].tolist() == lasts
    assert rollout.rewards.tolist() == rollout.raw_actions[..., 0].tolist()


def test_a_simulator_that_does_not_reset_its_copies_is_refused():
    with pytest.raises(RunError, match="does not reset its copies"):
        Workbench(IsaacClocks, {"resets": False}, num_envs=3).collect()


def test_the_group_named_critic_stays_out_of_the_policy_and_costs_are_read_from_tensors():
    params = {"num_envs": 32, "rollout_steps": 30, "gamma": 0.97, "lr": 3e-3, "epochs": 4}
    objective = {"subject_to": {"info.cost": "<= 10"}}
    settings = {"params": params, "policy.hidden": [16], "evaluation.episodes": 32}
    result, _ = train(HEATERS, steps=38_400, objective=objective, info_metrics=["cost"], **settings)
    assert list(rollyard.load_policy(result.run_dir).observation_space) == ["policy"]
    assert result.score.return_mean > result.score.random_return_mean + 10
    assert series(result._folder.events(), "train/constraint/info.cost")[0][1] > 10
    assert rollyard.evaluate(result.run_dir).return_mean == result.score.return_mean


def loop_on(device, env, steps, config=(), **settings):
    params = {"num_envs": 3, "rollout_steps": steps, "minibatch_size": 3 * steps, "epochs": 2}
    params |= {"engine": "torch", "exploration": "none"}
    settings |= {"objective": {"subject_to": {"info.cost": "<= 1"}}, "info_metrics": ["cost"]}
    config = {"device": device.type, **dict(config)}
    experiment = experiment_of(env, env_config=config, params=params, **settings)
    return contextlib.closing(experiment.spec.build_loop(experiment, device))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (HEATERS, {"policy": {"frames": 2, "critic_only": ["critic"]}}),
        (f"{__name__}:IsaacClocks", {"policy": {"frames": 3}}),
        (
            f"{__name__}:ManiSkillClocks",
            {"policy": {"memory": "gru"}, "config": {"tells_last": True}},
        ),
    ],
    ids=["heaters", "frames", "memory"],
)
def test_a_rollout_on_the_gpu_teaches_what_one_on_the_cpu_does(env, settings):
    with loop_on(CPU, env, 25, **settings) as on_cpu:
        expected = on_cpu.train_until(225).metrics
    with simulated_gpu(), loop_on(GPU, env, 25, **settings) as on_gpu:
        metrics, weights = on_gpu.train_until(225).metrics, on_gpu.learner.network.arrays()
    for name in ("train/return_mean", "train/price/info.cost", "info/cost/mean"):
        assert metrics[name] == pytest.approx(expected[name], rel=1e-4)
    for name, values in on_cpu.learner.network.arrays().items():
        np.testing.assert_allclose(weights[name], values, rtol=1e-4, atol=1e-4, err_msg=name)


def test_no_step_waits_for_the_gpu_and_no_observation_or_action_leaves_it():
    def crossings(steps, frames):
        with (
            simulated_gpu() as counts,
            loop_on(GPU, HEATERS, steps, policy={"frames": frames}) as loop,
        ):
            loop.train_until(3 * steps)
            counts.clear()
            loop.train_until(6 * steps)
            return counts

    short, long, wide, wide_and_long = (crossings(s, f) for f in (1, 8) for s in (5, 25))
    assert long["waits"] == short["waits"]
    for way in ("bytes up", "bytes down"):
        added = long[way] - short[way]
        assert wide_and_long[way] - wide[way] == added <= 20 * 3 * 10 * 4  # ten numbers a step


@pytest.mark.slow
def test_gymnax_is_played_as_gymnasium_would_be_and_is_learned():
    source = EnvSource("gymnax:CartPole-v1", {"gravity": 5.0}, 3)
    rollout = Workbench(source, num_envs=4, rollout_steps=3).collect()
    twin = gymnasium.make("CartPole-v1").unwrapped
    twin.gravity, twin.state = 5.0, rollout.inputs.features[2, 0].astype(float)
    last = twin.step(int(rollout.raw_actions[2, 0, 0]))[0]
    assert rollout.final_inputs.features[0] == pytest.approx(last, abs=1e-5)
    assert (rollout.truncated[2].all(), rollout.terminated.any()) == (True, False)
    assert len(np.unique(rollout.inputs.features[[0, 3]].reshape(8, 4), axis=0)) == 8
    assert (
        train("gymnax:CartPole-v1", steps=40_000, max_episode_steps=100)[0].score.return_mean > 90
    )
    with pytest.raises(InputError, match=r"gymnax has no Cartpole-v1.*CartPole-v1"):
        checked(experiment_of("gymnax:Cartpole-v1"))


@pytest.mark.slow
def test_brax_starts_each_episode_anew_and_ends_it_where_the_pole_falls():
    rollout = Workbench("brax:inverted_pendulum", num_envs=2, rollout_steps=60).collect()
    starts = rollout.inputs.features[1:][rollout.terminated]
    assert len(np.unique(starts, axis=0)) == len(starts) > 3
    assert np.abs(starts).max() <= 0.01 < np.abs(rollout.inputs.features[..., 1]).max() <= 0.2
    assert (rollout.rewards == 1).all()
