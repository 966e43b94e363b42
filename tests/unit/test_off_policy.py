"""The off-policy trainer: what it learns, what it takes, and that a resume is exact."""

import contextlib
import functools
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollyard
from rollyard import InputError, RunError
from rollyard.api.training import with_initial_policy
from rollyard.config.changes import searched
from rollyard.config.search import with_search
from rollyard.environment.goals import GoalRewards
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.nn.network import InputTensors
from rollyard.policy.onnx_export import export_onnx
from tests.datasets import logged
from tests.known_envs import Dial, Sprites
from tests.tasks import Bits, Echo, Recall, Shelves
from tests.trials import checked, experiment_of, train, trained, trainer_of
from tests.unit.test_choosing_algorithms import resolved
from tests.unit.test_learning_tasks import replay

KNOWN, TASKS = "tests.known_envs", "tests.tasks"
REACH = Path(__file__).parents[2] / "envs/reach.py"
EARLY = {"learning_starts": 100}
ENVS = dict.fromkeys(("dqn", "rainbow"), "CartPole-v1")
ENVS |= dict.fromkeys(("ddpg", "td3", "sac"), "Pendulum-v1")


def values_at(trainer, *features):
    """Of every action or of a continuous one in the middle, by every critic, in the env's units."""
    network = trainer.learner.updater.network
    inputs = network.encoder.blank(1, 0)._replace(features=np.float32([features]))
    with torch.no_grad():
        embedding, _ = network.embed(InputTensors.of(inputs))
        if not network.variant.critics:
            values = network.outputs(embedding)[0]
        else:
            action = torch.zeros(1, 1) if network.decoder.num_continuous else None
            values = network.critic_head.values(network.critic_outputs(embedding, action))
    return values.numpy().ravel() * trainer.learner.updater.reward_scale


@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize(
    ("name", "env"),
    [(name, "Endless") for name in ("dqn", "rainbow", "sac")]
    + [(name, "Throttle") for name in ("ddpg", "td3", "sac")],
)
@pytest.mark.slow
def test_a_reward_of_one_for_ever_is_worth_ten_whatever_the_time_limit(name, env, n_step):
    params = EARLY | {"gamma": 0.9, "n_step": n_step, "minibatch_size": 32}
    params |= {"target_update_steps": 20} if ENVS[name] == "CartPole-v1" else {"tau": 0.3}
    params |= {"initial_alpha": 1e-5} if name == "sac" else {}
    settings = {"max_episode_steps": 3, "params": params, "policy": {"hidden": [16]}}
    trainer, _ = trained(f"{KNOWN}:{env}", name, 12_000, **settings)
    assert values_at(trainer, 1) == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize(("name", "env"), [("rainbow", "Endless"), ("sac", "Throttle")])
def test_the_atoms_reach_a_value_far_above_the_return_of_any_short_episode(name, env):
    trainer, _ = trained(f"{KNOWN}:{env}", name, 64, max_episode_steps=3, params={"atoms": 48})
    updater = trainer.learner.updater
    assert updater.network.atoms[-1] * updater.reward_scale == pytest.approx(1 / (1 - 0.99))


@pytest.mark.parametrize("bonus", [-1000, 1000])
def test_a_large_constant_in_the_reward_does_not_drown_what_actions_change(bonus, tmp_path):
    settings = {"env_config": {"bonus": bonus}, "params": EARLY | {"gamma": 0.5}}
    trainer, _ = trained(f"{KNOWN}:Dial", "td3", 3000, **settings)
    # A random action misses by up to 9.
    assert abs(bonus) - 18 < abs(trainer.learner.updater.reward_level) < abs(bonus)
    policy = saved(trainer, tmp_path)
    actions = [policy.act([1000 + offset])[0] for offset in (-0.75, 0, 0.75)]
    assert actions == pytest.approx([12, 15, 18], abs=0.5)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Dial", {}),  # its rewards reach to zero
        ("Throttle", {}),  # they are all alike
        ("Dial", {"env_config": {"bonus": 1000}, "params": {"level_critic": False}}),
    ],
)
def test_other_rewards_are_left_as_they_are(env, settings):
    trainer, _ = trained(f"{KNOWN}:{env}", "td3", 640, **settings)
    assert trainer.learner.updater.reward_level == 0


def test_a_constant_counts_again_once_an_episode_has_terminated():
    trainer, _ = trained(f"{KNOWN}:Dial", "td3", 640, env_config={"bonus": 1000})
    updater = trainer.learner.updater
    levelled_scale = updater.reward_scale
    updater.totals.has_terminated = True
    assert updater.reward_level == 0
    assert updater.reward_scale > 50 * levelled_scale


@pytest.mark.parametrize("name", ["dqn", "rainbow"])
def test_nothing_is_bootstrapped_past_a_termination(name):
    trainer, _ = trained(f"{KNOWN}:TwoSteps", name, 3000, params=EARLY | {"gamma": 0.5})
    assert values_at(trainer, 1, 0, 0) == pytest.approx(0.5, abs=0.03)
    assert values_at(trainer, 0, 1, 0) == pytest.approx(1, abs=0.03)


def saved(trainer, folder):
    trainer.export_policy().save(folder)
    return rollyard.load_policy(folder)


@pytest.mark.parametrize("name", ["dqn", "rainbow", "sac"])
@pytest.mark.parametrize("convention", ["observation", "info", "method"])
def test_it_keeps_to_each_kind_of_mask_and_learns_the_best_legal_action(name, convention, tmp_path):
    settings = {"env_config": {"convention": convention}, "params": EARLY | {"gamma": 0.1}}
    trainer, _ = trained(f"{TASKS}:Shelves", name, 3000, **settings)
    policy = saved(trainer, tmp_path)
    assert policy.masked
    assert replay(policy, Shelves(convention)) == pytest.approx(1)


def nested():
    arm = spaces.Tuple([spaces.Box(10, 20, (1,)), spaces.Box(-1, 1, ())])
    return Echo(spaces.Dict(arm=arm), [{"arm": (12, 0.5)}, {"arm": (19, -0.5)}])


@pytest.mark.parametrize("name", ["ddpg", "td3", "sac"])
def test_nested_continuous_actions_are_learned(name, tmp_path):
    trainer, _ = trained(f"{__name__}:nested", name, 4000, params=EARLY)
    assert replay(saved(trainer, tmp_path), nested()) > 0.8


def test_stacked_frames_recall_a_cue(tmp_path):
    trainer, _ = trained(f"{TASKS}:Recall", "dqn", 3000, params=EARLY, policy={"frames": 6})
    assert replay(saved(trainer, tmp_path), Recall()) == 1


def test_images_are_learned_from(tmp_path):
    params = EARLY | {"gamma": 0, "lr": 1e-3, "minibatch_size": 32}
    trainer, _ = trained(f"{KNOWN}:Sprites", "dqn", 1600, params=params, max_episode_steps=20)
    policy, env = saved(trainer, tmp_path), Sprites()
    observation, total = env.reset(seed=0)[0], 0
    for _ in range(100):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    assert total > 85


CUSTOM = {"custom": "tests.networks:Fourier"}
EXPORTS = {
    "atoms": ("CartPole-v1", "rainbow", {"frames": 2}),
    "atoms on images": (f"{KNOWN}:Sprites", "rainbow", {}),
    "masked values": (f"{TASKS}:Shelves", "dqn", {}),
    "deterministic": (f"{KNOWN}:Dial", "td3", CUSTOM),
    "gaussian": (f"{KNOWN}:Dial", "sac", CUSTOM),
    "plain gaussian": ("Pendulum-v1", "sac", {}),
    "logits": ("CartPole-v1", "sac", {}),
}


@functools.cache
def briefly_trained(case):
    env, name, policy = EXPORTS[case]
    return trained(env, name, 192, params=EARLY | {"minibatch_size": 8}, policy=policy)[0]


@pytest.mark.parametrize("case", EXPORTS)
def test_the_saved_policy_is_the_network_that_was_trained_and_can_start_another(case, tmp_path):
    trainer, (env, name, settings) = briefly_trained(case), EXPORTS[case]
    policy, network = saved(trainer, tmp_path), trainer.learner.updater.network
    inputs = trainer.learner.updater._batch.inputs
    with torch.no_grad():
        expected = network.outputs(network.embed(InputTensors.of(inputs))[0])
    outputs, log_std = policy._network(inputs)
    np.testing.assert_allclose(outputs, expected[0], atol=1e-4)
    if "gaussian" in case:
        np.testing.assert_allclose(log_std, expected[1], atol=1e-4)
    with trainer_of(env, name, policy=settings) as other:
        other.learner.updater.network.weights += 1
        other.start_from(policy)
        np.testing.assert_allclose(other.export_policy()._network(inputs)[0], outputs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", EXPORTS)
def test_it_exports_to_onnx_which_compares_the_two(case, tmp_path):
    policy = briefly_trained(case).export_policy().with_sampling("gaussian" in case)
    _, outputs = export_onnx(policy, tmp_path / "policy.onnx")
    assert outputs["scores"] == ("float32", (policy._decoder.num_outputs,))


def test_init_from_takes_ppos_policy_and_starts_at_its_score():
    teacher, _ = train("CartPole-v1", steps=30_000, policy={"activation": "tanh"})
    pupil, notices = train("CartPole-v1", algorithm="rainbow", init_from=teacher.run_dir, steps=200)
    assert pupil.eval_return_mean == teacher.eval_return_mean > 400
    assert any("policy.activation is tanh and params.atoms is 1" in text for text in notices)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in ENVS),
        ("dqn", {"engine": "torch", "exploration": "rnd", "prioritized": True}),
    ],
)
def test_a_resumed_run_equals_the_uninterrupted_one(name, params, tmp_path):
    params = EARLY | params | {"buffer_size": 300, "minibatch_size": 16}
    settings = {"steps": 1280, "params": params, "policy": {"frames": 2}}
    with trainer_of(ENVS[name], name, **settings) as whole:
        whole.train_until(640)
        whole.save(tmp_path)
        expected = whole.train_until(1280).metrics
    with trainer_of(ENVS[name], name, **settings) as resumed:
        resumed.load(tmp_path)
        found = resumed.train_until(1280).metrics
    del expected["speed/sampling_share"], found["speed/sampling_share"]
    assert found == expected
    assert torch.equal(
        resumed.learner.updater.network.weights, whole.learner.updater.network.weights
    )


def test_it_takes_as_many_gradient_steps_as_it_is_asked_to():
    params = {"learning_starts": 640, "updates_per_step": 0.3}
    trainer, _ = trained("Pendulum-v1", "td3", 1000, params=params)
    # The rollout that ends at step 640 is the first to be learned from.
    assert [adam.steps for adam in trainer.learner.updater.optimizers] == [300 - 172, 64, 0]


def test_a_dataset_is_learned_from_before_the_env_has_given_much(tmp_path):
    logged(Dial(), 200).to_parquet(tmp_path / "log.parquet")
    params = {"updates_per_step": 20, "num_envs": 1, "rollout_steps": 1, "gamma": 0}
    result, _ = train(f"{KNOWN}:Dial", algorithm="sac", dataset=tmp_path, steps=60, params=params)
    assert result.env_steps == 60
    assert result.eval_return_mean > -4 > -20 > result.score.random_return_mean
    small = {"params.buffer_size": 2000, "params.logged_share": 0}
    with pytest.raises(InputError, match=r"takes 2,200 rows .* has 2,000\. Raise params\.buffer"):
        checked(experiment_of(f"{KNOWN}:Dial", algorithm="td3", dataset=tmp_path, **small))


@pytest.mark.parametrize(
    ("name", "env", "own"),
    [("sac", "Pendulum-v1", {"prioritized": True}), ("dqn", "CartPole-v1", {})],
)
def test_half_of_each_minibatch_stays_logged_also_after_a_resume(name, env, own, tmp_path):
    log = logged(gymnasium.make(env), 3).assign(reward=77.0)
    log.to_parquet(tmp_path / "log.parquet")
    params = {"buffer_size": 64, "learning_starts": 1, "n_step": 1, "normalize_rewards": False}
    params |= {"level_critic": False, "exploration": "none", "minibatch_size": 32} | own
    settings = {"dataset": tmp_path / "log.parquet", "steps": 640, "params": params}
    with trainer_of(env, name, **settings) as first, trainer_of(env, name, **settings) as second:
        first.train_until(320)
        first.save(tmp_path)
        second.load(tmp_path)
        for trainer in (first, second):
            trainer.train_until(640)
            updater = trainer.learner.updater
            assert (updater._batch.rewards == 77).tolist() == [False] * 16 + [True] * 16
            assert updater.totals.stored == 640 + len(log)
        assert first.export_policy()._files() == second.export_policy()._files()


def test_hindsight_learns_a_goal_env_that_is_not_learned_without():
    def score(her):
        trainer, _ = trained(f"{TASKS}:Bits", "dqn", 10_000, params={"her": her, "gamma": 0.9})
        policy, reached = trainer.export_policy(), 0
        for seed in range(50):
            env = Bits()
            observation, is_there = env.reset(seed=seed)[0], False
            while not is_there and env.time < env.size:
                observation, _, is_there, *_ = env.step(policy.act(observation))
            reached += is_there
        return reached / 50

    assert score(True) > 0.9 > 0.2 > score(False)


@pytest.mark.parametrize("takes_batches", [True, False])
def test_compute_reward_gets_a_batch_only_once_it_has_shown_that_it_takes_one(takes_batches):
    env = runpy.run_path(REACH)["Reach"]() if takes_batches else Bits(3)
    rewards = GoalRewards(env, ObservationEncoder(env.observation_space))
    features = np.float32([[0, 1, 0, 0, 1, 0], [0, 1, 0, 1, 1, 0]])
    assert [rewards(features, np.array([{}, {}])).tolist() for _ in range(2)] == [[0, -1]] * 2
    assert rewards._takes_batches == takes_batches


@pytest.mark.parametrize(
    ("env", "settings", "advice"),
    [
        (f"{REACH}:Reach", {}, "try algorithm=sac params.her=true."),
        (f"{TASKS}:Bits", {}, "try algorithm=dqn params.her=true."),
        (f"{TASKS}:Bits", {"algorithm": "rainbow"}, "try params.her=true."),
        (f"{TASKS}:Bits", {"algorithm": "dqn", "params.her": True}, None),
    ],
)
def test_a_goal_env_is_recognised(env, settings, advice):
    said = list(checked(experiment_of(env, **settings)).notices.values())
    assert [text.rpartition(": ")[2] for text in said] == ([advice] if advice else [])


class NeedsInfo(Bits):
    def step(self, action):
        return self.reset()[0], -1.0, False, False, {"costs": np.ones(100)}

    def compute_reward(self, achieved, desired, info):
        return -info["costs"].mean()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("CartPole-v1 algorithm=dqn params.her=true", "for a goal env, and its observation must"),
        (f"{__name__}:NeedsInfo algorithm=dqn params.her=true", r"(?s)up to 64 values.*KeyError"),
        ("CartPole-v1 algorithm=sac params.target_entropy=-1", "between 0 and 0.693"),
        (
            "Acrobot-v1 policy.memory=transformer policy.memory_steps=1024 params.num_envs=4096",
            r"policy\.memory_steps: this takes at least 256\.0 GiB",
        ),
        (f"{KNOWN}:Sprites algorithm=dqn dataset=logs", "a dataset holds no images"),
        (f"{KNOWN}:Sprites algorithm=dqn params.engine=compiled", "plain MLPs"),
        (
            f"{TASKS}:Spot algorithm=dqn params.buffer_size=1e8 steps=1e8",
            r"params\.buffer_size: this takes at least 137\.\d GiB",
        ),
    ],
)
def test_what_cannot_work_on_this_env_is_refused_before_training(line, message):
    with pytest.raises(InputError, match=message):
        checked(resolved(line).experiment)


@pytest.mark.parametrize("name", ["rainbow", "sac"])
def test_a_diverging_run_says_so(name):
    params = EARLY | {"lr": 1e30, "max_grad_norm": None}
    with pytest.raises(RunError, match=r"Training diverged.*Lower params\.lr"):
        trained(ENVS[name], name, 1000, params=params)


class Timetable(gymnasium.Env):
    """It has a mask for each of its steps, and none for the time limit."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, float(action), False, self.time == 3, {}

    def action_masks(self):
        return [[True, True], [True, False], [True, True]][self.time]


@pytest.mark.parametrize("name", ["dqn", "q_learning"])
def test_an_env_need_not_have_a_mask_at_its_time_limit(name):
    _, metrics = trained(f"{__name__}:Timetable", name, 600)
    assert metrics["train/return_max"] == 2


def test_there_is_an_env_for_each_runner_unless_their_number_is_given():
    assert resolved("A algorithm=dqn resources.env_runners=8").experiment.num_envs == 8
    assert resolved("A algorithm=dqn resources.env_runners=2").experiment.num_envs == 4
    with pytest.raises(InputError, match="4 envs cannot be shared among 8"):
        resolved("A algorithm=dqn resources.env_runners=8 params.num_envs=4")


def test_the_normaliser_sees_all_parts_of_an_episode():
    params = {"num_envs": 1, "learning_starts": 1, "updates_per_step": 0.01}
    trainer, _ = trained(
        f"{KNOWN}:Counter", "dqn", 100_000, env_config={"length": 500}, params=params
    )
    network = trainer.learner.updater.network
    found = network.observation_mean.item(), network.observation_std.item()
    assert found == pytest.approx((250, 144), rel=0.15)


def test_each_algorithm_of_a_sweep_starts_from_the_policys_shape(tmp_path):
    trained("Pendulum-v1", "ppo", 64, policy={"hidden": [8]})[0].export_policy().save(tmp_path)
    line = f"Pendulum-v1 algorithm=sac init_from={tmp_path} search.space.algorithm.choice=[sac,td3]"
    fitted, initial = with_initial_policy(with_search(resolved(line)), is_sweep=True)
    trial = searched(fitted.experiment, {"algorithm": "td3"}, "")
    with contextlib.closing(trial.spec.build_trainer(trial, None)) as trainer:
        trainer.start_from(initial.policy)
        assert "now pass through a tanh" in trainer.train_until(1).notices["init_from"]
    assert (trial.policy.hidden, trial.policy.activation) == ([8], "tanh")


@pytest.mark.parametrize(
    ("env", "pessimism", "expected"),
    [
        ("Pendulum-v1", "auto", False),
        ("Pendulum-v1", "always", True),
        ("tests.known_envs:Joints", "auto", True),
    ],
)
def test_the_lower_critic_counts_once_an_episode_has_terminated(env, pessimism, expected):
    trainer, _ = trained(env, "sac", 128, params={"pessimism": pessimism, "learning_starts": 64})
    assert trainer.learner.updater.agent.is_pessimistic[0] == expected
