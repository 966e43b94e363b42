"""Users' RLModules, and their envs in remote env runners."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchMultiDistribution
from ray.rllib.core.models.catalog import Catalog

import rollyard
from rollyard import InputError
from rollyard.config.schema import PolicySettings
from rollyard.nn import custom as own
from rollyard.nn.building import build_network
from rollyard.nn.custom import example_inputs
from rollyard.policy.exporting import export_actor
from rollyard.policy.onnx_export import export_onnx
from rollyard.rllib import PPOConfig
from rollyard.storage.journal import series
from tests.contract.rl_modules import Table
from tests.contract.test_rllib_script import weights
from tests.known_envs import Counter
from tests.tasks import Echo, Recall
from tests.trials import finish, trial_of
from tests.unit.test_learning_tasks import ANSWERS, replay

QUICK = {"train_batch_size_per_learner": 256, "minibatch_size": 128, "num_epochs": 4, "lr": 3e-2}


class Nested(Echo):
    def __init__(self):
        super().__init__(*ANSWERS["nested"])


@pytest.mark.slow
def test_an_rl_module_learns_and_is_exported(tmp_path):
    config = PPOConfig().environment(Nested).training(**QUICK).debugging(seed=0)
    config.rl_module(model_config={"custom": Table, "custom_config": {"outputs": 10}})
    algorithm = config.build_algo()
    for _ in range(40):
        algorithm.train()
    algorithm.to_policy().save(tmp_path)
    algorithm.stop()
    policy = rollyard.load_policy(tmp_path)
    assert replay(policy, Nested()) > 0.9
    assert "action.arm.0" in export_onnx(policy, tmp_path / "policy.onnx")[1]


def test_an_rl_modules_outputs_mean_what_they_mean_to_rllib():
    names = own.OBS, own.ACTION_DIST_INPUTS, own.EMBEDDINGS
    assert names == (Columns.OBS, Columns.ACTION_DIST_INPUTS, Columns.EMBEDDINGS)
    space = spaces.Dict([("z", spaces.Discrete(3)), ("a", spaces.Box(-1, 1, (2,)))])
    settings = PolicySettings(
        custom="tests.contract.rl_modules:Table", custom_config={"outputs": 7}
    )
    network = build_network(spaces.Discrete(1), space, settings, 0)
    torch.nn.init.normal_(network.custom.table.weight, generator=torch.manual_seed(0))
    inputs = example_inputs(network, 1)
    ours = network.distribution(network.embed(inputs)[0], inputs.masks)
    kind = Catalog(spaces.Box(0, 1, (1,)), space, {}).get_action_dist_cls("torch")
    theirs = kind.from_logits(network.custom.table.weight[:, :7])
    assert isinstance(theirs, TorchMultiDistribution)
    action = {"z": torch.tensor([2]), "a": torch.tensor([[0.3, -0.2]])}
    torch.testing.assert_close(ours.log_prob(torch.tensor([[2, 0.3, -0.2]])), theirs.logp(action))


@pytest.mark.parametrize(
    ("name", "outputs", "message"),
    [
        ("Table", 1, r"shape \(3, 2\), not \(3, 1\)"),
        ("Squashed", 2, "its own actions or distribution"),
    ],
)
def test_an_rl_module_that_would_be_misread_is_refused(name, outputs, message):
    custom = f"tests.contract.rl_modules:{name}"
    settings = PolicySettings(custom=custom, custom_config={"outputs": outputs})
    with pytest.raises(InputError, match=message):
        build_network(spaces.Discrete(1), spaces.Box(0, 1, (1,)), settings, 0)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))], ids=str)
def test_rllibs_own_ppo_module_is_taken(space):
    custom = "ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module:DefaultPPOTorchRLModule"
    settings = PolicySettings(custom=custom, custom_config={"fcnet_hiddens": [8]})
    network = build_network(spaces.Box(-1, 1, (3,)), space, settings, 1)
    assert export_actor(network, 0, masked=False).act([0, 0, 0]) in space


@pytest.mark.slow
def test_an_id_registered_only_in_the_driver_reaches_a_remote_runner():
    gymnasium.register("OnlyInTheDriver-v0", Counter, kwargs={"length": 6})
    config = PPOConfig().environment("OnlyInTheDriver-v0").env_runners(num_env_runners=1)
    algorithm = config.build_algo()
    assert algorithm.train()["env_runners"]["episode_return_mean"] == 6
    algorithm.stop()


@pytest.mark.slow
def test_rllibs_switch_gives_an_lstm_that_remote_runners_learn_with():
    settings = QUICK | {"lr": 5e-3, "lr_decay": "linear", "total_steps": 20 * 256}
    config = PPOConfig().environment(Recall).training(**settings).debugging(seed=0)
    config.rl_module(model_config={"use_lstm": True}).env_runners(num_env_runners=1)
    algorithm = config.build_algo()
    for _ in range(20):
        algorithm.train()
    assert replay(algorithm.to_policy(), Recall()) == 1
    algorithm.stop()


@pytest.mark.parametrize("model", [{"frames": 3}, {"frames": 2, "memory": "gru"}], ids=str)
def test_frames_and_memory_are_restored_exactly(model, tmp_path):
    config = PPOConfig().environment("Pendulum-v1").training(**QUICK).debugging(seed=0)
    original = config.rl_module(model_config=model).build_algo()
    original.train()
    restored = Algorithm.from_checkpoint(str(original.save_to_path(tmp_path)))
    for algorithm in (original, restored):
        algorithm.train()
    np.testing.assert_array_equal(weights(original), weights(restored))
    for algorithm in (original, restored):
        algorithm.stop()


@pytest.mark.slow
def test_a_vector_env_its_wrappers_masks_and_info_work_in_remote_runners():
    settings = {
        "wrappers": [{"gymnasium.wrappers.vector:ClipReward": {"max_reward": 0.1}}],
        "info_metrics": ["paid.now"],
        "resources.env_runners": 2,
        "params": {"num_envs": 5, "rollout_steps": 40, "lr": 5e-3},
    }
    events, summary = finish(trial_of("tests.tasks:many_shelves", steps=4000, **settings))
    assert 4000 <= summary.env_steps < 4005
    assert summary.score.return_mean == pytest.approx(0.5)
    assert {length for _, length in series(events, "train/episode_length_mean")} == {5}
    paid = [value for _, value in series(events, "info/paid.now/mean")]
    assert paid[0] < 0.5 < 0.9 < paid[-1]


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("tests.known_envs:Endless", {"evaluation.max_steps": 9}, "set max_episode_steps"),
        ("tests.known_envs:Counter", {"env_config.length": 1003}, "above its upper bound of 1000"),
    ],
)
def test_a_trial_says_once_what_is_odd_about_its_env(env, settings, words):
    events, _ = finish(trial_of(env, steps=2400, **settings | {"params.num_envs": 2}))
    assert [words in event["text"] for event in events if event["kind"] == "notice"] == [True]
