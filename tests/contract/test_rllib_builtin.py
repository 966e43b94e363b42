"""RLlib's own algorithms: what they learn from our envs, and that the export is their policy."""

import contextlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from ray.rllib.core import DEFAULT_MODULE_ID, Columns

from rollyard import InputError, RunError
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.environment.spaces.pictures import square_pictures
from rollyard.policy.onnx_export import export_onnx
from rollyard.policy.player import Player
from rollyard.rllib.builtin import dreamer_buffer, learners
from tests.contract.rllib_parts import Diary
from tests.contract.test_algorithms import DREAMS, REPLAY, ROLLOUTS
from tests.trials import checked

MIXER, PARTS = "tests.known_envs:Mixer", "tests.contract.rllib_parts"


@pytest.fixture
def trainer_of():
    with contextlib.ExitStack() as trainers:

        def trainer_of(env, name, steps=256, **settings):
            settings |= {"algorithm": name, "steps": steps}
            experiment = resolve(env, keyword_layer(settings)).experiment
            trainer = experiment.spec.build_trainer(experiment, None)
            trainers.callback(trainer.close)
            return trainer

        yield trainer_of


def trained(trainer):
    steps, experiment = 0, trainer._experiment
    while steps < experiment.steps:
        progress = trainer.train_until(min(steps + experiment.point_spacing, experiment.steps))
        steps = progress.env_steps
    return progress.metrics


def module_of(trainer):
    return trainer.learner.module[DEFAULT_MODULE_ID]


def batch_of(trainer, observations):
    return {Columns.OBS: torch.from_numpy(trainer._scales.standardize(np.float32(observations)))}


def exported_outputs(policy, observations):
    inputs = policy._encoder.blank(len(observations), policy._decoder.num_options)
    inputs.features[:] = observations
    return Player(policy._network, policy._decoder, inputs).outputs(True)


@pytest.mark.parametrize(
    ("name", "kind", "hidden"),
    [
        ("rllib_ppo", "both", [8, 4]),
        ("rllib_ppo", "amounts", [8]),
        ("appo", "levers", [8]),
        ("impala", "amounts", [8, 4]),
    ],
    ids=str,
)
def test_an_exported_policy_has_the_distribution_of_rllibs(name, kind, hidden, trainer_of):
    settings = {"params": ROLLOUTS | {"lr": 0.01}}
    trainer = trainer_of(
        MIXER, name, env_config={"kind": kind}, policy={"hidden": hidden}, **settings
    )
    trained(trainer)
    policy, module = trainer.export_policy(), module_of(trainer)
    observations = np.float32([[999], [1000.2], [1001]])
    theirs = module.forward_exploration(batch_of(trainer, observations))
    logits = theirs[Columns.ACTION_DIST_INPUTS].detach()
    outputs, log_std = exported_outputs(policy, observations)
    ours = np.hstack([outputs, np.broadcast_to(log_std, (3, log_std.shape[-1]))])
    np.testing.assert_allclose(ours, logits, atol=1e-5)
    assert np.ptp(outputs, axis=0).min() > 1e-4
    if kind == "amounts":  # the same draws, after squashing, clipping and scaling
        torch.manual_seed(0)
        policy.reset(seed=0)
        spread = module.get_exploration_action_dist_cls().from_logits(logits[:1].repeat(2000, 1))
        expected = 1 + 4 * spread.sample().clip(-1, 1).numpy()
        sampled = np.array([policy.act(observations[0], sample=True) for _ in range(2000)])
        np.testing.assert_allclose(sampled.mean(0), expected.mean(0), atol=0.3)
        np.testing.assert_allclose(sampled.std(0), expected.std(0), atol=0.2)


@pytest.mark.parametrize("kind", ["lever", "amounts"])
def test_an_exported_dreamer_acts_as_rllibs_with_its_most_likely_latent(kind, trainer_of):
    trainer = trainer_of(MIXER, "dreamerv3", 8, env_config={"kind": kind}, params=DREAMS)
    module, noise = module_of(trainer), torch.manual_seed(0)
    with torch.no_grad():
        for weights in module.parameters():  # large biases would settle the action alone
            weights += (0.5 if weights.ndim > 1 else 0.05) * torch.randn(
                weights.shape, generator=noise
            )
    layer = module.world_model.posterior_representation_layer

    def most_likely(layer, inputs, sampled):
        scores = layer.z_generating_layer(*inputs).reshape(sampled.shape)
        return torch.nn.functional.one_hot(scores.argmax(-1), sampled.shape[-1]).float()

    layer.register_forward_hook(most_likely)
    policy, seen = trainer.export_policy(), set()
    state = {name: value[None] for name, value in module.get_initial_state().items()}
    for step, observation in enumerate(np.random.default_rng(0).normal(1000, 2, (20, 1))):
        with torch.no_grad():
            action, state = module.dreamer_model.forward_inference(
                batch_of(trainer, [[observation]])[Columns.OBS],
                state,
                torch.tensor([float(step == 0)]),
            )
        expected = 4 + action.argmax() if kind == "lever" else 1 + 4 * action[0]
        np.testing.assert_allclose(policy.act(observation), expected, atol=1e-3)
        seen.add(str(expected))
    assert len(seen) > 1


def test_a_dream_goes_on_by_the_predicted_chance_and_small_advantages_stay_small(
    trainer_of, monkeypatch
):
    trainer = trainer_of("CartPole-v1", "dreamerv3", 128, params=DREAMS | {"lr": 1e-9})
    module, learner, dreams = module_of(trainer), trainer.learner, []
    last_layer = module.world_model.continue_predictor.mlp._net[-1]
    with torch.no_grad():
        last_layer.weight.zero_()
        last_layer.bias.fill_(np.log(9))
    dream = module.dreamer_model.dream_trajectory
    monkeypatch.setattr(
        module.dreamer_model,
        "dream_trajectory",
        lambda **given: dreams.append(dream(**given)) or dreams[-1],
    )
    trained(trainer)
    chances = dreams[-1]["continues_dreamed_t0_to_H_BxT"][1:].detach()
    np.testing.assert_allclose(chances, 0.9, atol=1e-4)

    def advantages(returns):
        for percentile in (module.actor.ema_value_target_pct5, module.actor.ema_value_target_pct95):
            percentile.data = torch.tensor(np.nan)  # as before the first update
        return learner._compute_scaled_value_targets(
            module_id="default_policy",
            config=learner.config,
            value_targets_t0_to_Hm1_BxT=returns,
            value_predictions_t0_to_Hm1_BxT=torch.zeros(101),
        )

    shares = torch.linspace(0, 1, 101)
    np.testing.assert_allclose(advantages(shares / 100), shares / 100, atol=1e-6)
    np.testing.assert_allclose(advantages(shares * 100), shares / 0.9, atol=1e-5)


def test_dreamer_trains_on_images_and_its_policy_encodes_them_as_rllib_does(trainer_of):
    params = DREAMS | {"num_envs": 1, "sequences": 2, "sequence_steps": 4, "training_ratio": 1}
    trainer = trainer_of(
        Path(__file__).parents[2] / "tuning/dreamer_from_pixels.yaml",
        "dreamerv3",
        16,
        params=params | {"horizon": 2},
    )
    assert trainer.train_until(16).metrics["update/model_loss"] > 0
    policy = trainer.export_policy()
    inputs = policy._encoder.blank(2, 0)
    inputs.pixels[:] = np.random.default_rng(0).integers(256, size=inputs.pixels.shape)
    pictures = square_pictures(inputs.pixels, policy._encoder.images[0].image)
    theirs = module_of(trainer).world_model.encoder(torch.from_numpy(pictures)).detach()
    np.testing.assert_allclose(policy._network._encoded(inputs), theirs, atol=1e-4)
    assert b'"format_version": 4' in policy._files()["policy.json"]


def test_it_acts_the_same_as_onnx(trainer_of, tmp_path):
    params = ROLLOUTS | {"lr": 0.01}
    trainer = trainer_of(MIXER, "rllib_ppo", env_config={"kind": "amounts"}, params=params)
    trained(trainer)
    export_onnx(policy := trainer.export_policy(), file := tmp_path / "policy.onnx")
    observations = np.float32([[950], [999.5], [1001]])
    (actions,) = onnxruntime.InferenceSession(file).run(["action"], {"observation": observations})
    np.testing.assert_allclose(actions, list(map(policy.act, observations)), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rllib_ppo", "appo", "impala"])
def test_a_time_limit_or_a_rollouts_end_is_no_end_of_the_task(name, trainer_of):
    """One a step for ever is worth 5 here. If episodes of three steps ended it, at most 2.44."""
    params = {"gamma": 0.8, "normalize_rewards": False, "lr": 0.01}
    params |= {"num_envs": 4, "rollout_steps": 8}
    trainer = trainer_of("tests.known_envs:Endless", name, 3000, max_episode_steps=3, params=params)
    metrics, module, batch = trained(trainer), module_of(trainer), batch_of(trainer, [[1.0]])
    value = module.compute_values(batch).item()
    assert value == pytest.approx(5, abs=0.3)
    assert (metrics["train/return_mean"], metrics["train/episode_length_mean"]) == (3, 3)


def test_a_buffer_too_large_to_save_keeps_its_newest_steps_and_says_so(
    trainer_of, tmp_path, monkeypatch
):
    monkeypatch.setattr(dreamer_buffer, "MAX_SAVED_BYTES", 1200)
    first, second = (trainer_of("CartPole-v1", "dreamerv3", 128, params=DREAMS) for _ in range(2))
    trained(first)
    first.save(tmp_path)
    second.load(tmp_path)
    kept, held = (each.algorithm.replay_buffer.get_num_timesteps() for each in (second, first))
    assert 0 < kept < 1200 / 16 < held
    assert f"the newest {kept} of its {held} steps" in second.env_report.notices["replay buffer"]


def test_further_settings_callbacks_and_a_filter_reach_rllib_and_the_policy(trainer_of):
    further = {
        "kl_target": 0.5,
        "callbacks": f"{PARTS}:Diary",
        "env_to_module_connector": f"{PARTS}:filtered",
    }
    params = ROLLOUTS | {"rllib": further, "normalize_observations": False}
    trainer = trainer_of("tests.known_envs:Dial", "rllib_ppo", params=params)
    episodes = trained(trainer)["train/episodes"]
    assert trainer.algorithm.config.kl_target == 0.5
    assert Diary.lengths == [10] * episodes != []
    network = trainer.export_policy()._network
    assert network.observation_clip == 1.5
    assert network.tensors["observation_mean"] == pytest.approx([1000], abs=0.2)
    assert network.tensors["observation_std"] == pytest.approx([3**-0.5], abs=0.1)


@pytest.mark.parametrize(
    ("further", "message"),
    [
        ({"kl_coef": 1}, "PPOConfig has no such attribute. Did you mean kl_coeff"),
        ({"kl_coeff": "much"}, "kl_coeff: expected a number, got 'much'"),
        ({"clip_param": 0.1}, "Use params.clip"),
        ({"evaluation_interval": 1}, "would not use it"),
        ({"callbacks": "tests.nowhere:Name"}, "params.rllib.callbacks"),
        ({"env_to_module_connector": f"{PARTS}:with_history"}, "changes observations"),
    ],
    ids=str,
)
def test_a_further_setting_that_would_do_nothing_or_harm_is_refused(further, message):
    settings = {"algorithm": "rllib_ppo", "params.rllib": further}
    experiment = resolve("CartPole-v1", keyword_layer(settings)).experiment
    with pytest.raises(InputError, match=message):
        checked(experiment)


def test_divergence_is_named(trainer_of):
    params = ROLLOUTS | {"lr": 1e30, "max_grad_norm": None}
    trainer = trainer_of("Pendulum-v1", "impala", 2000, params=params)
    with pytest.raises(RunError, match=r"diverged.*Lower params\.lr"):
        trained(trainer)


def test_an_envs_error_is_not_buried_in_rllibs(trainer_of):
    trainer = trainer_of(
        "tests.known_envs:Faulty",
        "appo",
        400,
        params=ROLLOUTS,
        env_config={"at": 40, "fault": "melted"},
    )
    with pytest.raises(RunError, match=r"(?s)^The env failed at its step 4.*melted"):
        trained(trainer)


def test_an_early_error_in_dreamer_is_not_called_divergence(trainer_of):
    trainer = trainer_of("CartPole-v1", "dreamerv3", params=DREAMS)
    with pytest.raises(KeyError), learners.divergence_named(trainer.learner):
        raise KeyError


def test_what_a_callback_logs_is_a_metric(trainer_of):
    hooks = {"callbacks": f"{PARTS}:Meter", "callbacks_on_train_result": f"{PARTS}:count_iteration"}
    trainer = trainer_of("tests.known_envs:Dial", "rllib_ppo", params=ROLLOUTS | {"rllib": hooks})
    first, second = (trainer.train_until(0).metrics for _ in range(2))
    assert (first["custom/length"], second["custom/loop/iterations"]) == (10, 1)


def test_sampled_onnx_draws_as_a_squashed_policy_does(trainer_of, tmp_path):
    trainer = trainer_of("Pendulum-v1", "sac", params=REPLAY)
    policy, observation = trainer.export_policy().with_sampling(True), np.float32([1, 0, 3])
    policy._network.tensors["log_std_weight"] -= 0.1
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    sampled = session.run(["action"], {"observation": np.tile(observation, (20_000, 1))})[0]
    policy.reset(seed=0)
    expected = np.array([policy.act(observation) for _ in range(4000)])
    assert sampled.std() == pytest.approx(expected.std(), rel=0.1)
    assert sampled.mean() == pytest.approx(expected.mean(), abs=0.1 * float(expected.std()))
