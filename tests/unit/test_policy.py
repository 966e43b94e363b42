import json
import random
import subprocess
import sys

import imageio.v2
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.algorithms.on_policy.learner import tensors_to_start_from
from rollyard.api.training import with_initial_policy
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.environment.batch.python import PythonBatch
from rollyard.environment.source import EnvSource
from rollyard.reports.statistics import mean_interval
from rollyard.tasks.env.single.episodes import acting, play
from rollyard.tasks.env.single.score import ScoreSettings, score
from tests.known_envs import Counter, Dial, Endless
from tests.trials import trial_of
from tests.workbench import Workbench

OBSERVATIONS = np.linspace(999, 1001, 9, dtype=np.float32)[:, None]


@pytest.fixture(scope="module")
def trained():
    bench = Workbench(Dial)
    bench.train(40_000)
    return bench


@pytest.fixture
def folder(trained, tmp_path):
    trained.policy().save(tmp_path)
    return tmp_path


def test_the_export_acts_as_the_network_does(trained, folder):
    network = trained.network
    with torch.no_grad():
        means = network.actor(network.normalize(torch.from_numpy(OBSERVATIONS)))
    policy = rollyard.load_policy(folder)
    actions = [policy.act(observation) for observation in OBSERVATIONS]
    np.testing.assert_allclose(actions, network.decoder.to_values(means.numpy()), atol=1e-5)
    np.testing.assert_allclose(actions, 15 + 4 * (OBSERVATIONS - 1000), atol=1)


def test_a_policy_acts_the_same_where_ray_torch_and_its_env_cannot_be_imported(trained, folder):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["ray", "torch", "mlflow", "numba", "tests"]))
import rollyard
policy = rollyard.load_policy({str(folder)!r})
print([policy.act(observation).tolist() for observation in {OBSERVATIONS.tolist()}])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=folder)
    policy = trained.policy()
    assert json.loads(output) == [policy.act(observation).tolist() for observation in OBSERVATIONS]
    assert sorted(file.name for file in folder.iterdir()) == ["policy.json", "weights.safetensors"]


def test_the_export_is_frozen_while_training_goes_on():
    bench = Workbench(Dial)
    bench.train(4000)
    policy = bench.policy()
    before = policy.act(OBSERVATIONS[0])
    bench.train(8000)
    assert policy.act(OBSERVATIONS[0]) == before != bench.policy().act(OBSERVATIONS[0])


def test_acting_is_greedy_and_in_bounds_unless_asked_to_sample(folder):
    policy = rollyard.load_policy(folder)
    assert policy.act([1000.5]) == policy.act([1000.5])
    draws = []
    for _ in range(2):
        policy.reset(seed=1)
        draws.append([policy.act([1000.9], sample=True) for _ in range(100)])
    assert draws[0] == draws[1]
    assert len(np.unique(draws[0])) > 20
    assert all(action in spaces.Box(10, 20, (1,)) for action in [*draws[0], policy.act([-1e9])])


def test_sampled_choices_follow_the_policys_probabilities():
    bench = Workbench(Endless)
    bench.network.weights.zero_()
    bench.network.actor[-1].bias.data[1] = np.log(3)
    policy = bench.policy()
    policy.reset(seed=0)
    assert np.mean([policy.act([1], sample=True) for _ in range(3000)]) == pytest.approx(
        0.75, abs=0.03
    )


@pytest.mark.parametrize(("observation", "message"), [([1, 2], "shape"), ([np.nan], "is nan")])
def test_a_bad_observation_is_refused(folder, observation, message):
    with pytest.raises(InputError, match=message):
        rollyard.load_policy(folder).act(observation)


def test_a_newer_or_damaged_policy_is_refused(folder):
    (folder / "weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        rollyard.load_policy(folder)
    (folder / "policy.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        rollyard.load_policy(folder)
    with pytest.raises(InputError, match="does not exist"):
        rollyard.load_policy(folder / "typo")


def test_the_interval_is_students():
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx((2 - 2.4841, 2 + 2.4841), abs=1e-4)


def test_short_episodes_do_not_crowd_out_long_ones():
    envs = PythonBatch([Counter(1), Counter(9)])
    played = play(envs, lambda *_: np.zeros((2, 1)), range(5))
    assert played.returns.tolist() == played.lengths.tolist() == [1, 9, 1, 9, 1]


def test_a_score_is_what_a_plain_loop_over_act_gets(trained):
    policy, env = trained.policy(), Dial()
    returns = []
    for seed in range(5):
        observation, _ = env.reset(seed=seed)
        returns.append(0)
        for _ in range(10):
            observation, reward, *_ = env.step(policy.act(observation))
            returns[-1] += reward
    envs = trained.source.plain_batch(2)
    played = play(envs, acting(policy, envs), range(5))
    assert played.returns == pytest.approx(returns, abs=1e-4)


def test_the_random_policy_is_uniform_over_the_space(folder):
    result = rollyard.evaluate(folder, env=Dial, episodes=400)
    assert result.random_return_mean == pytest.approx(-10 * (2.5 + 16 / 30), abs=1)
    assert result.return_ci95[0] < result.return_mean < result.return_ci95[1]


def test_an_endless_episode_is_cut_and_counted():
    result = score(
        Workbench(Endless).policy(), EnvSource(Endless), ScoreSettings(3, seed=0, max_steps=50)
    )
    assert (result.return_mean, result.episodes_cut) == (50, 3)


def test_evaluating_needs_the_right_env(folder):
    with pytest.raises(InputError, match="--env"):
        rollyard.evaluate(folder)
    with pytest.raises(InputError, match="trained on the observation space"):
        rollyard.evaluate(folder, env="CartPole-v1")
    with pytest.raises(InputError, match="must return an RGB array"):
        rollyard.evaluate(folder, env=Dial, video=folder / "dial.mp4")
    assert not (folder / "dial.mp4").exists()


@pytest.mark.parametrize("suffix", ["mp4", "webm", "gif"])
def test_a_video_shows_the_episode(tmp_path, suffix):
    Workbench("CartPole-v1").policy().save(tmp_path)
    (tmp_path / "experiment.yaml").write_text("env: CartPole-v1\nmax_episode_steps: 6")
    rollyard.evaluate(tmp_path, episodes=2, video=tmp_path / f"new/film.{suffix}")
    frames = imageio.v2.mimread(tmp_path / f"new/film.{suffix}")
    assert 2 <= len(frames) <= 6  # a GIF merges equal frames
    assert frames[0].shape[:2] == (400, 600)
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()


def test_a_trial_keeps_the_best_policy_and_the_later_of_equals(trained):
    trial = trial_of("FrozenLake-v1", algorithm="value_iteration")
    trial._task = resolve("tests.known_envs:Dial").experiment.task()
    trial._task.open()
    poor, good, equal = Workbench(Dial).policy(), trained.policy(), trained.policy()
    best = []
    for policy in (poor, good, poor, equal):
        trial._evaluate(policy)
        best.append(trial.best)
    assert best == [poor, good, good, equal]


def test_a_score_repeats_for_an_env_that_uses_the_global_generator():
    class Careless(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, random.random(), *rest

    policy, before = Workbench(Counter).policy(), random.getstate()
    first, again, other = (
        score(policy, EnvSource(Careless), ScoreSettings(5, seed)) for seed in (0, 0, 1)
    )
    assert first == again != other
    assert random.getstate() == before


@pytest.mark.parametrize("is_normalized", [False, True])
def test_a_run_from_a_policy_acts_at_first_exactly_as_that_policy(is_normalized, tmp_path):
    teacher = Workbench(Dial, normalize_observations=is_normalized, policy={"activation": "relu"})
    teacher.policy().save(tmp_path)
    asked = {"init_from": tmp_path, "params.normalize_observations": not is_normalized}
    resolved, initial = with_initial_policy(resolve("A", keyword_layer(asked)))
    experiment = resolved.experiment
    assert f"params.normalize_observations is {is_normalized}" in resolved.notices[0]
    pupil = Workbench(Dial, seed=1, policy=dict(experiment.policy), **dict(experiment.params))
    pupil.updater.start_from(tensors_to_start_from(initial.policy, experiment.policy))
    for observation in np.float32([[3], [40], [-100]]):
        assert pupil.policy().act(observation) == initial.policy.act(observation)


def test_without_pygame_a_video_says_how_to_get_it(tmp_path, monkeypatch):
    policy = Workbench("CartPole-v1").policy()
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(InputError, match=r"^video: this needs .*: pip install pygame-ce$"):
        resolve("CartPole-v1").experiment.task().record_video(policy, tmp_path / "episode.mp4")
