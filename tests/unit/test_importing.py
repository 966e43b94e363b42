"""What comes from Stable-Baselines3, RL Zoo and Minari, made here with those very libraries."""

import contextlib
import copy
import os
import pickle
import shutil
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rollyard
from rollyard import InputError
from rollyard.api.importing import import_file
from rollyard.config.changes import setting_of
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.data.reading import read_dataset
from rollyard.environment.source import EnvSource

OBSERVATIONS = {
    "box": spaces.Box(10, 50, (2, 3)),
    "dict": spaces.Dict(b=spaces.Box(10, 50, (2,)), a=spaces.Discrete(4)),
    "boxes": spaces.Dict(b=spaces.Box(10, 50, (2,)), a=spaces.Box(-5, 5, (2,))),
    "grid": spaces.Box(0, 255, (5, 6, 2), np.uint8),
    "shares": spaces.Box(2, 3, (3,)),
    "level": spaces.Box(-1, 1, (1,)),
}
ACTIONS = {
    "box": spaces.Box(np.float32([-0.5, 0]), np.float32([2, 10])),
    "huge": spaces.Box(np.float32([-1e7, -5]), np.float32([1e7, 1e5])),
    "discrete": spaces.Discrete(4),
    "several": spaces.MultiDiscrete([2, 3]),
    "binary": spaces.MultiBinary(3),
}


class Noise(gymnasium.Env):
    def __init__(self, observations="box", actions="box"):
        self.observation_space = copy.deepcopy(OBSERVATIONS[observations])
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def saved_model(folder, algorithm, observations="box", actions="box", normalized=False, **keywords):
    """The model has random weights that are large enough for its actions to vary."""
    env = DummyVecEnv([lambda: Noise(observations, actions)])
    if normalized:
        given = {"norm_obs_keys": ["b"] if observations == "dict" else None}
        env = VecNormalize(env, clip_obs=1.5, **given if normalized is True else normalized)
    policy = "MultiInputPolicy" if observations in ("dict", "boxes") else "MlpPolicy"
    small = {"n_steps": 32, "batch_size": 32} if algorithm == "PPO" else {}
    small |= {"buffer_size": 100} if algorithm in ("DQN", "SAC", "TD3") else {}
    keywords = {"net_arch": [16, 8]} | keywords
    model = getattr(sb3, algorithm)(policy, env, policy_kwargs=keywords, seed=0, **small).learn(32)
    for name, weights in model.policy.named_parameters():
        is_scaled = normalized is True or "0.weight" not in name
        torch.nn.init.normal_(weights, 0, 0.4 if is_scaled else 0.02)
    model.save(folder / "model")
    if normalized:
        env.save(folder / "vec_normalize.pkl")
    (folder / "env.yaml").write_text(
        f"env: {__name__}:Noise\nenv_config: {{observations: {observations}, actions: {actions}}}"
    )
    return model, env


def imported(folder, env=None, statistics=None):
    env = env or str(folder / "env.yaml")
    return import_file(folder / "model", env, folder / "out", statistics, None)


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "normalized", "keywords"),
    [
        ("PPO", "box", "box", True, {}),
        ("PPO", "dict", "several", True, {"activation_fn": torch.nn.ReLU}),
        ("PPO", "box", "binary", True, {"net_arch": {"pi": [], "vf": [4]}}),
        ("A2C", "dict", "box", False, {}),
        ("DQN", "box", "discrete", True, {"activation_fn": torch.nn.Tanh}),
        ("SAC", "box", "box", False, {}),
        ("TD3", "dict", "box", True, {"net_arch": [8] * 6}),
    ],
)
def test_an_imported_model_gives_the_same_actions_on_1000_observations(
    algorithm, observations, actions, normalized, keywords, tmp_path
):
    model, env = saved_model(tmp_path, algorithm, observations, actions, normalized, **keywords)
    policy = rollyard.load_policy(imported(tmp_path).policy_dir)
    samples = [OBSERVATIONS[observations].sample() for _ in range(1000)]
    seen = [env.normalize_obs(each) if normalized else each for each in samples]
    theirs = np.array([model.predict(each, deterministic=True)[0] for each in seen])
    assert len(np.unique(theirs, axis=0)) > 1
    np.testing.assert_allclose([policy.act(each) for each in samples], theirs, atol=1e-4)


def require_actions_of(model, env, made):
    policy, space = rollyard.load_policy(made.policy_dir), env.get_attr("observation_space")[0]
    space.seed(1)
    samples = [space.sample() for _ in range(50)]
    normalize = getattr(env, "normalize_obs", lambda seen: seen)
    theirs = [model.predict(normalize(each), deterministic=True)[0] for each in samples]
    assert len(np.unique(theirs, axis=0)) > 1
    np.testing.assert_allclose([policy.act(each) for each in samples], theirs, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["A2C", "SAC"])
def test_a_model_takes_its_own_statistics_and_never_those_of_another_run(algorithm, tmp_path):
    other = VecNormalize(DummyVecEnv([Noise]))
    other.reset()
    for _ in range(50):
        other.step(np.zeros((1, 2)))
    other.obs_rms.mean += 8
    other.save(tmp_path / "a_vec_normalize.pkl")
    model, env = saved_model(tmp_path, algorithm, normalized=True)
    made = imported(tmp_path)
    assert made.vec_normalize == tmp_path / "vec_normalize.pkl"
    require_actions_of(model, env, made)

    shutil.rmtree(made.policy_dir)
    (far := tmp_path / "far").mkdir()
    made.vec_normalize.rename(far / "kept.pkl")
    with pytest.raises(InputError, match=r"a_vec_normalize\.pkl cannot be shown to fit"):
        imported(tmp_path)
    (tmp_path / "a_vec_normalize.pkl").unlink()
    with pytest.raises(InputError, match="no statistics lie beside it"):
        imported(tmp_path)
    require_actions_of(model, env, imported(tmp_path, statistics=far / "kept.pkl"))


def test_a_model_without_vec_normalize_takes_no_statistics(tmp_path):
    saved_model(tmp_path, "A2C", normalized=True)
    model, env = saved_model(tmp_path, "PPO")
    with pytest.raises(InputError, match="trained without VecNormalize"):
        imported(tmp_path, statistics=tmp_path / "vec_normalize.pkl")
    made = imported(tmp_path)
    assert made.vec_normalize is None
    require_actions_of(model, env, made)


def test_a_best_model_takes_the_statistics_from_the_end_of_its_training(tmp_path):
    saved_model(tmp_path, "A2C")
    env = VecNormalize(DummyVecEnv([Noise]))
    sb3.A2C("MlpPolicy", env).learn(48, CheckpointCallback(30, tmp_path))
    env.save(tmp_path / "vecnormalize.pkl")
    (tmp_path / "rl_model_30_steps.zip").replace(tmp_path / "model.zip")
    made = imported(tmp_path)
    assert made.vec_normalize == tmp_path / "vecnormalize.pkl"
    assert made.not_carried_over[-1].endswith("are from step 50.")


def test_only_the_keys_that_were_normalised_are_normalised_and_clipped(tmp_path):
    model, env = saved_model(tmp_path, "A2C", "boxes", normalized={"norm_obs_keys": ["b"]})
    require_actions_of(model, env, imported(tmp_path))


@pytest.mark.parametrize("observations", ["box", "shares"])
def test_a_model_that_normalised_only_rewards_needs_no_file(observations, tmp_path):
    model, env = saved_model(tmp_path, "A2C", observations, normalized={"norm_obs": False})
    (tmp_path / "vec_normalize.pkl").unlink()
    require_actions_of(model, env, imported(tmp_path))


def test_the_user_decides_where_raw_and_normalised_observations_look_alike(tmp_path):
    model, env = saved_model(tmp_path, "A2C", "level", normalized={"norm_obs": False})
    (tmp_path / "vec_normalize.pkl").unlink()
    with pytest.raises(InputError, match="--vec-normalize none"):
        imported(tmp_path)
    require_actions_of(model, env, imported(tmp_path, statistics=Path("none")))


def test_a_small_grid_of_bytes_is_transposed_and_scaled_as_theirs_is(tmp_path):
    model, env = saved_model(tmp_path, "A2C", "grid")
    require_actions_of(model, env, imported(tmp_path))


def test_means_keep_their_digits_under_huge_bounds(tmp_path):
    model, env = saved_model(tmp_path, "A2C", actions="huge")
    made = imported(tmp_path)
    require_actions_of(model, env, made)
    assert resolve(made.experiment).experiment.policy.huge_bound == 1000


class Clipping(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations).clip(0, 20)


class Shifted(ActorCriticPolicy):
    def extract_features(self, observations, extractor=None):
        return super().extract_features(observations, extractor) - 30


@pytest.mark.parametrize(
    ("policy", "keywords", "message"),
    [
        (Shifted, {}, "the policy class .*Shifted"),
        ("MlpPolicy", {"features_extractor_class": Clipping}, "the features extractor .*Clipping"),
    ],
)
def test_code_that_leaves_no_weights_is_refused(policy, keywords, message, tmp_path):
    saved_model(tmp_path, "A2C")
    sb3.A2C(policy, Noise(), policy_kwargs=keywords).save(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        imported(tmp_path)


def test_a_weight_or_a_setting_that_is_not_known_is_refused(tmp_path):
    model, _ = saved_model(tmp_path, "A2C")
    model.policy_kwargs["dropout"] = 0.1
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="the policy_kwargs dropout"):
        imported(tmp_path)
    del model.policy_kwargs["dropout"]
    model.policy.mlp_extractor.policy_net[1] = torch.nn.PReLU()
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match=r"the weights mlp_extractor\.policy_net\.1\.weight"):
        imported(tmp_path)


def test_an_imported_policy_is_evaluated_and_never_written_over(tmp_path):
    saved_model(tmp_path, "A2C")
    made = imported(tmp_path)
    assert (
        rollyard.evaluate(made.policy_dir, episodes=2, max_episode_steps=3).episode_length_mean == 3
    )
    with pytest.raises(InputError, match="Name another folder"):
        imported(tmp_path)


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_a_model_that_cannot_act_the_same_is_refused_and_no_pickle_is_run(tmp_path):
    saved_model(tmp_path, "A2C", normalized=True, activation_fn=torch.nn.ELU)
    with pytest.raises(InputError, match=r"the activation .*ELU"):
        imported(tmp_path)
    saved_model(tmp_path, "A2C", normalized=True)
    with pytest.raises(InputError, match="observes Box"):
        imported(tmp_path, "CartPole-v1")
    (tmp_path / "other.yaml").write_text(f"env: {__name__}:Noise\nenv_config: {{actions: huge}}")
    with pytest.raises(InputError, match="other actions"):
        imported(tmp_path, str(tmp_path / "other.yaml"))
    (tmp_path / "other.yaml").unlink()
    (tmp_path / "vec_normalize.pkl").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(InputError, match="does not hold the VecNormalize statistics"):
        imported(tmp_path, statistics=tmp_path / "vec_normalize.pkl")
    (tmp_path / "vec_normalize.pkl").unlink()
    with pytest.raises(InputError, match="trained behind VecNormalize"):
        imported(tmp_path)
    (tmp_path / "model.zip").write_bytes((tmp_path / "model.zip").read_bytes()[:-100])
    with pytest.raises(InputError, match="not a whole Stable-Baselines3 model"):
        imported(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["env.yaml", "model.zip"]


ZOO = """
Acrobot-v1: &shared
  n_envs: 8
  n_timesteps: !!float 1e5
  policy: 'MlpPolicy'
Pendulum-v1:
  <<: *shared
  n_steps: 32
  learning_rate: lin_1e-3
  clip_range: lin_0.1
  ent_coef: 0.01
  use_sde: True
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  env_wrapper:
    - gymnasium.wrappers.ClipReward: {max_reward: 0}
    - rl_zoo3.wrappers.HistoryWrapper
  policy_kwargs: "dict(log_std_init=-2, ortho_init=False, activation_fn=nn.ReLU,
                       net_arch=dict(pi=[256, 128], vf=[64]))"
CartPole-v1:
  train_freq: 256
  gradient_steps: 128
  exploration_final_eps: 0.04
  policy_kwargs: "dict(net_arch=__import__('os').mkdir('sprung'))"
"""


def test_zoo_settings_become_an_experiment_and_the_rest_is_named(tmp_path):
    (file := tmp_path / "ppo.yml").write_text(ZOO)
    made = import_file(file, "Pendulum-v1", tmp_path / "out", None, None)
    experiment = resolve(made.experiment).experiment
    expected = {
        "num_envs": 8,
        "rollout_steps": 32,
        "lr": 1e-3,
        "lr_schedule": "linear",
        "clip": 0.1,
    }
    expected |= {"clip_schedule": "linear", "entropy_coef": 0.01, "normalize_rewards": False}
    expected |= {"minibatch_size": 64, "gamma": 0.99}  # their defaults, and not our preset's
    assert expected.items() <= experiment.params.model_dump().items()
    policy = experiment.policy
    assert (policy.hidden, policy.activation, policy.log_std_init) == ([256, 128], "relu", 0)
    assert (experiment.steps, len(experiment.wrappers)) == (100_000, 1)
    left = ["use_sde", "env_wrapper"]
    left += [f"policy_kwargs.{key}" for key in ("log_std_init", "ortho_init", "net_arch.vf")]
    assert [line.partition(":")[0] for line in made.not_carried_over] == left


@pytest.mark.parametrize(
    ("algorithm", "line", "key", "value"),
    [
        ("ppo", "policy_kwargs: dict(log_std_init=-2)", "policy.log_std_init", -2),
        ("sac", "ent_coef: 0.1", "params.initial_alpha", 0.1),
        ("sac", "ent_coef: auto_0.2", "params.initial_alpha", 0.2),
        ("sac", "replay_buffer_class: HerReplayBuffer", "params.her", True),
        ("sac", "learning_starts: 500", "params.random_steps", 500),
        ("ddpg", "noise_std: 0.3", "params.noise_std", 0.3),
        ("td3", "noise_type: ornstein-uhlenbeck", "params.action_noise", "pink"),
    ],
)
def test_the_zoos_exploration_is_carried_over(algorithm, line, key, value, tmp_path):
    (file := tmp_path / f"{algorithm}.yml").write_text(f"Pendulum-v1:\n  {line}")
    made = import_file(file, "Pendulum-v1", tmp_path / "out", None, None)
    assert setting_of(resolve(made.experiment).experiment, key) == value


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_a_string_of_the_zoos_is_never_run(algorithm, tmp_path):
    (file := tmp_path / "mine.yml").write_text(ZOO)
    with contextlib.chdir(tmp_path):
        made = import_file(file, "CartPole-v1", tmp_path / "out", None, algorithm)
    params = resolve(made.experiment).experiment.params
    assert (params.rollout_steps, params.updates_per_step, params.n_step) == (256, 0.5, 1)
    assert made.not_carried_over[-1].startswith("policy_kwargs: ")
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(InputError, match=r"no entry for CartPole-v0\. Did you mean CartPole-v1"):
        import_file(file, "CartPole-v0", tmp_path / "other", None, algorithm)


@pytest.mark.filterwarnings("ignore::UserWarning")  # that the dataset names no author
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_minari_dataset_is_read_by_its_folder_or_its_id(data_format, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        EpisodeBuffer(
            observations={
                "a": np.arange(steps + 1),
                "b": 10 + np.float32([[n, 0] for n in range(steps + 1)]),
            },
            actions=np.float32([[2, 5]] * steps),
            rewards=[1.5] * steps,
            terminations=[False] * (steps - 1) + [steps == 3],
            truncations=[False] * (steps - 1) + [steps == 2],
            infos={},
        )
        for steps in (3, 2)
    ]
    both = {"observation_space": OBSERVATIONS["dict"], "action_space": ACTIONS["box"]}
    minari.create_dataset_from_buffers("noise/two-v0", buffers, **both, data_format=data_format)
    envs = EnvSource(Noise, {"observations": "dict"}).plain_batch(1)
    for name in (str(tmp_path / "noise/two-v0"), "minari:noise/two-v0"):
        experiment = resolve(
            "CartPole-v1", keyword_layer({"algorithm": "bc", "dataset": name})
        ).experiment
        dataset = read_dataset(experiment.dataset, envs.encoder, envs.decoder)
        assert dataset.episodes() == [(4.5, 3), (3.0, 2)]
        assert list(dataset.terminated) == [0, 0, 1, 0, 0]
        assert dataset.raw_actions.tolist() == [[1, 0]] * 5
        columns = {field.path: field.columns for field in envs.encoder.fields}
        assert list(dataset.next_features[:, columns["b",]][:, 0]) == [11, 12, 13, 11, 12]
        assert list(dataset.features[:, columns["a",]].argmax(axis=1)) == [0, 1, 2, 0, 1]
    other = EnvSource("CartPole-v1").plain_batch(1)
    with pytest.raises(InputError, match="lacks the columns obs_0"):
        read_dataset(name, other.encoder, other.decoder)
