"""`rollyard.rllib.PPOConfig` as someone's own RLlib script would use it."""

import json
import logging
import math
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import threadpoolctl
import torch
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback

import rollyard
from rollyard import InputError, RunError
from rollyard.algorithms.on_policy.learner_group import share_out
from rollyard.rllib import PPO, PPOConfig
from tests.e2e.command import wait_for
from tests.known_envs import Counter, Endless, Faulty, Witness


def cart_pole(seed=0):
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .training(train_batch_size_per_learner=1024, minibatch_size=128, num_epochs=4)
        .debugging(seed=seed)
    )


def weights(algorithm):
    return algorithm.get_module().network.snapshot().weights


@pytest.fixture
def build():
    built = []

    def build(config):
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()


def test_it_trains_evaluates_and_exports(build, tmp_path):
    algorithm = build(cart_pole().evaluation(evaluation_interval=50, evaluation_duration=7))
    assert isinstance(algorithm, Algorithm)
    for _ in range(50):
        result = algorithm.train()
    assert result["num_env_steps_sampled_lifetime"] == 50 * 1024
    assert result["env_runners"]["episode_return_mean"] > 250
    evaluation = result["evaluation"]["env_runners"]
    assert evaluation["num_episodes"] == 7
    assert evaluation["episode_return_mean"] >= 475

    algorithm.to_policy().save(tmp_path)
    observations = np.random.default_rng(0).normal(0, 0.1, (30, 4)).astype(np.float32)
    logits = algorithm.get_module().forward_inference({"obs": torch.from_numpy(observations)})
    actions = list(map(rollyard.load_policy(tmp_path).act, observations))
    assert actions == logits["action_dist_inputs"].argmax(1).tolist()


def test_without_a_seed_each_algorithm_from_one_config_differs(build):
    config = PPOConfig().environment("CartPole-v1")
    assert (weights(build(config)) != weights(build(config))).any()


def test_evaluating_leaves_training_undisturbed(build):
    quiet, watched = build(cart_pole()), build(cart_pole())
    for _ in range(2):
        quiet.train()
        watched.train()
        assert watched.evaluate()["env_runners"]["num_episodes"] == 10
    np.testing.assert_array_equal(weights(quiet), weights(watched))


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_restored_run_equals_the_uninterrupted_one(build, tmp_path, engine):
    original = build(cart_pole().training(engine=engine))
    original.train()
    original.save_to_path(tmp_path)
    state = original.get_state()
    expected = [original.train()["env_runners"] for _ in range(2)]
    expected_weights = weights(original)

    def rewind_by_path():
        original.restore_from_path(tmp_path)
        return original

    def rewind_by_state():
        original.set_state(state)
        return original

    for restore in (
        lambda: Algorithm.from_checkpoint(str(tmp_path)),
        rewind_by_path,
        rewind_by_state,
    ):
        restored = restore()
        assert [restored.train()["env_runners"] for _ in range(2)] == expected
        np.testing.assert_array_equal(weights(restored), expected_weights)


def test_a_restored_run_follows_its_own_settings_and_may_change_engine(build, tmp_path):
    donor = build(cart_pole())
    donor.train()
    heir = build(
        cart_pole(seed=1).training(lr=1e-12, clip_param=0.3, engine="torch", level_critic=False)
    )
    heir.restore(donor.save(str(tmp_path)))
    report = heir.train()["learners"]["default_policy"]
    assert (report["lr"], report["clip"]) == (1e-12, 0.3)
    np.testing.assert_allclose(weights(heir), weights(donor), atol=1e-7)


def test_a_restore_names_a_version_mismatch(build, tmp_path, caplog):
    algorithm = build(cart_pole())
    file = Path(algorithm.save_to_path(tmp_path)) / algorithm.METADATA_FILE_NAME
    file.write_text(json.dumps(json.loads(file.read_text()) | {"ray_version": "2.40.0"}))
    with caplog.at_level(logging.WARNING):
        algorithm.restore_from_path(tmp_path)
    assert f"saved with Ray 2.40.0, and this is Ray {ray.__version__}" in caplog.text
    file.write_text('{"rollyard_format_version": 99}')
    with pytest.raises(InputError, match="newer Rollyard"):
        algorithm.restore_from_path(tmp_path)


@pytest.mark.slow
def test_it_runs_under_a_plain_tuner(tmp_path):
    results = tune.Tuner(
        PPO,
        param_space=cart_pole().training(lr=tune.grid_search([1e-9, 1e-3])),
        tune_config=tune.TuneConfig(metric="env_runners/episode_return_mean", mode="max"),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path), stop={"num_env_steps_sampled_lifetime": 15_000}, verbose=0
        ),
    ).fit()
    assert not results.errors
    best = results.get_best_result()
    assert best.config["lr"] == 1e-3
    restored = Algorithm.from_checkpoint(best.checkpoint)
    assert restored.evaluate()["env_runners"]["episode_return_mean"] > 100
    assert restored.train()["num_env_steps_sampled_lifetime"] == 16 * 1024
    restored.stop()


@pytest.mark.slow
def test_two_runners_repeat_with_a_seed_and_no_two_envs_start_alike(build, tmp_path):
    def run(seed, name):
        config = PPOConfig().environment(Witness, env_config={"diary": str(tmp_path / name)})
        config.env_runners(num_env_runners=2, num_envs_per_env_runner=2, rollout_fragment_length=30)
        algorithm = build(config.debugging(seed=seed))
        curve = [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(3)]
        algorithm.stop()
        entries = list(map(json.loads, (tmp_path / name).read_text().splitlines()))
        assert (len(entries), len({entry["pid"] for entry in entries})) == (4, 2)
        return curve, weights(algorithm).tolist(), {entry["first"] for entry in entries}

    first, again, next_seed = run(0, "first"), run(0, "again"), run(1, "next")
    assert first == again
    assert len(first[2] | next_seed[2]) == 8


@pytest.mark.slow
def test_overlapped_sampling_acts_with_the_weights_of_exactly_one_update_before(build):
    config = cart_pole().env_runners(num_env_runners=1)
    algorithm = build(config.training(overlap_sampling=True, total_steps=4096))
    learned = [weights(algorithm)]
    for update in range(1, 5):
        assert algorithm.train()["num_env_steps_sampled_lifetime"] == 1024 * update
        learned.append(weights(algorithm))
        (acting,) = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.module.network.snapshot().weights, local_env_runner=False
        )
        # No rollout is begun beyond the budget.
        np.testing.assert_array_equal(acting, learned[min(update, 3) - 1])


@pytest.mark.slow
def test_a_remote_evaluation_runner_plays_the_current_policy(build):
    algorithm = build(cart_pole().evaluation(evaluation_num_env_runners=1, evaluation_duration=5))
    for _ in range(12):
        algorithm.train()
    evaluation = algorithm.evaluate()["env_runners"]
    assert evaluation["num_episodes"] == 5
    assert evaluation["episode_return_mean"] > 100


@pytest.mark.slow
def test_a_killed_runner_comes_back_and_a_bug_in_the_env_does_not(build):
    config = PPOConfig().environment(Faulty, env_config={"fault": "boom", "at": 25})
    algorithm = build(config.env_runners(num_env_runners=1, rollout_fragment_length=10))
    algorithm.train()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(
            algorithm.env_runner_group.foreach_env_runner(
                lambda runner: ray.get_runtime_context().current_actor, local_env_runner=False
            )[0].apply.remote(lambda runner: os._exit(1))
        )
    assert [algorithm.train()["num_env_steps_sampled_lifetime"] for _ in range(2)] == [320, 480]
    with pytest.raises(RunError, match="ZeroDivisionError: boom"):
        algorithm.train()


@pytest.mark.slow
def test_a_batch_is_sampled_again_if_a_runner_dies_after_it_has_answered(build):
    algorithm = build(cart_pole().env_runners(num_env_runners=1).learners(num_learners=1))
    before, replies = weights(algorithm), algorithm.loop.sample()
    (pid,) = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: os.getpid(), local_env_runner=False
    )
    psutil.Process(pid).kill()
    # Ray frees the rollout once it has noticed, and until then a learner can still have it.
    wait_for(lambda: share_out(replies, 1)[0].fetch() is None, "the loss")
    algorithm.loop.learn(replies)
    assert algorithm.loop.env_steps == 0
    np.testing.assert_array_equal(weights(algorithm), before)
    assert algorithm.train()["num_env_steps_sampled_lifetime"] == 1024
    # The new runner starts as the first did, so a remote learner must make a local one's update.
    (local := build(cart_pole())).train()
    np.testing.assert_array_equal(weights(algorithm), weights(local))


def test_a_name_registered_with_tune_wins_even_over_a_compiled_twin(build):
    tune.register_env("MountainCar-v0", lambda config: Counter(config["length"]))
    algorithm = build(PPOConfig().environment("MountainCar-v0", env_config={"length": 4}))
    assert algorithm.train()["env_runners"]["episode_return_mean"] == 4


def test_training_uses_no_more_blas_threads_than_it_reserved(build):
    seen = set()

    class Watcher(Endless):
        def step(self, action):
            seen.update(pool["num_threads"] for pool in blas.info())
            return super().step(action)

    algorithm = build(PPOConfig().environment(Watcher).training(train_batch_size_per_learner=32))
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2):
        algorithm.train()
    assert seen == {1}


def test_the_return_key_is_there_before_any_episode_ends(build):
    assert math.isnan(
        build(PPOConfig().environment(Endless)).train()["env_runners"]["episode_return_mean"]
    )


def test_schedules_follow_env_steps_and_the_budget_is_held(build):
    config = cart_pole().training(
        lr=[[0, 1e-3], [2048, 2e-3]], clip_decay="linear", total_steps=2560
    )
    algorithm = build(config)
    results = [algorithm.train() for _ in range(3)]
    reports = [result["learners"]["default_policy"] for result in results]
    assert [report["lr"] for report in reports] == pytest.approx([1e-3, 1.5e-3, 2e-3])
    assert [report["clip"] for report in reports] == pytest.approx([0.2, 0.12, 0.04])
    assert results[-1]["num_env_steps_sampled_lifetime"] == 2560


class EpisodeWatcher(RLlibCallback):
    def on_episode_end(self, **info):
        pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.training(vf_clip_param=10), "vf_clip_param=10.*RLlib's"),
        (lambda c: c.callbacks(EpisodeWatcher), "on_episode_end.*RLlib's"),
        (lambda c: c.env_runners(env_to_module_connector=lambda *a: []), "env_to_module_connector"),
        (lambda c: c.env_runners(batch_mode="complete_episodes"), "complete_episodes"),
        (lambda c: c.rl_module(model_config={"head_fcnet_hiddens": [8]}), "head_fcnet_hiddens"),
        (lambda c: c.rl_module(model_config={"fcnet_activation": "swish"}), "fcnet_activation"),
        (lambda c: c.learners(num_learners=2).training(engine="compiled"), "has one learner"),
        (lambda c: c.update_from_dict({"clip_parm": 0.1}), "Did you mean clip_param"),
        (lambda c: c.training(lambda_=2), "lambda_"),
        (lambda c: c.training(overlap_sampling=True), "needs `env_runners"),
        (lambda c: c.training(lr_decay="linear"), "total_steps"),
    ],
)
def test_what_is_not_built_is_refused_and_never_ignored(change, message):
    with pytest.raises(InputError, match=message):
        change(cart_pole()).build_algo()
