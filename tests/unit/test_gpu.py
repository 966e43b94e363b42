"""The GPU path, on a simulated device. `make gpu-check` tries a real one."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rollyard.algorithms.on_policy.learner import coefficients_at
from rollyard.core.errors import InputError
from rollyard.nn.devices import training_device
from tests.simulated_gpu import CPU, GPU, simulated_gpu
from tests.trials import checked, experiment_of

ENVS, STEPS = 4, 8
NETWORKS = {
    "small": ("CartPole-v1", {}),
    "continuous": ("Pendulum-v1", {"frames": 2}),
    "large": ("CartPole-v1", {"hidden": [720, 720]}),
    "lstm": ("CartPole-v1", {"memory": "lstm"}),
    "transformer": ("CartPole-v1", {"memory": "transformer", "memory_steps": 3}),
    "images": ("tests.known_envs:Sprites", {"frames": 2}),
    "images and gru": ("tests.known_envs:Sprites", {"memory": "gru"}),
    "custom": ("FrozenLake-v1", {"custom": "tests.networks:Lookup"}),
    "own rnn": ("CartPole-v1", {"custom": "tests.networks:Compacting"}),
}
ACTING_ON_THE_CPU = ("small", "continuous", "lstm", "transformer")


def trainer_on(device, name, **params):
    env, policy = NETWORKS[name]
    params = {"num_envs": ENVS, "rollout_steps": STEPS, "minibatch_size": 16, "epochs": 2} | params
    experiment = experiment_of(env, policy=policy, params=params, max_episode_steps=5)
    return contextlib.closing(experiment.spec.build_loop(experiment, device))


def test_the_simulation_refuses_a_mix_of_devices_and_counts_what_waits():
    with simulated_gpu() as counts:
        there = torch.ones(3).to(GPU)
        with pytest.raises(AssertionError, match="mixes devices"):
            there * 2 + torch.ones(3)
        with pytest.raises(AssertionError, match="no numpy array"):
            there.numpy()
        assert ((there * 2).sum().item(), there.device) == (6, GPU)
    assert +counts == {"uploads": 1, "bytes up": 12, "waits": 2}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_gpu_trains_saves_and_exports_what_a_cpu_does(name, tmp_path):
    batch = ENVS * STEPS
    with trainer_on(CPU, name, engine="torch") as on_cpu:
        on_cpu.train_until(2 * batch)
    with simulated_gpu():
        with trainer_on(GPU, name, engine="torch") as first:
            first.train_until(2 * batch)
            first.save(tmp_path)
        with trainer_on(GPU, name) as restored:
            restored.load(tmp_path)
            assert restored.learner.network.weights.device == GPU
            weights, policy = restored.learner.network.arrays(), restored.export_policy()
            assert restored.train_until(3 * batch).env_steps == 3 * batch
    for key, expected in on_cpu.learner.network.arrays().items():
        np.testing.assert_allclose(weights[key], expected, atol=1e-4, err_msg=key)
    observation = policy.observation_space.sample()
    assert policy.act(observation) == pytest.approx(
        on_cpu.export_policy().act(observation), abs=1e-3
    )


def counts_of_an_update(name, **params):
    """What crosses the bus in acting and in the update, and the bytes of the rollout's inputs."""
    with simulated_gpu() as counts, trainer_on(GPU, name, **params) as trainer:
        collect, update = trainer.sampler.collector.collect, trainer.learner.updater.update
        counts.clear()
        rollout = collect(STEPS, trainer.learner.updater.params, 0)
        on_gpu = None
        if name not in ACTING_ON_THE_CPU:
            on_gpu = trainer.sampler.collector.actor.take_inputs_on_gpu(
                trainer.sampler.collector.inputs
            )
        acting = counts.copy()
        counts.clear()
        update(rollout, coefficients_at(trainer.learner.updater.params, 0), 0, on_gpu)
        return acting, counts.copy(), sum(part.nbytes for part in rollout.inputs), rollout


@pytest.mark.parametrize("name", NETWORKS)
def test_an_update_waits_a_few_times_however_many_minibatches_it_has(name):
    _, one, *_ = counts_of_an_update(name, minibatch_size=32, epochs=1)
    _, many, *_ = counts_of_an_update(name, minibatch_size=4, epochs=3)
    assert one["waits"] == many["waits"] <= 22
    assert one["downloads"] == many["downloads"] <= 3
    if "memory" not in NETWORKS[name][1]:  # sequences send their layout, without waiting
        assert one["uploads"] == many["uploads"]


@pytest.mark.parametrize("name", NETWORKS)
def test_the_inputs_of_a_rollout_cross_the_bus_once(name):
    acting, update, inputs, rollout = counts_of_an_update(name, minibatch_size=32, epochs=1)
    finals = sum(part.nbytes for part in rollout.final_inputs)
    others = 2000  # the other columns, the order of the rows, and the normaliser
    assert inputs <= acting["bytes up"] + update["bytes up"] <= inputs + finals + others
    assert acting["bytes up"] == (0 if name in ACTING_ON_THE_CPU else inputs)
    assert acting["downloads"] <= 3 * STEPS


OTHERS = {
    "trpo": ("trpo", "lstm", {"rollout_steps": 16, "minibatch_size": 16, "cg_iterations": 2}),
    "dqn": ("dqn", "custom", {"prioritized": True}),
    "rainbow": ("rainbow", "images", {"prioritized": False}),
    "td3": ("td3", "continuous", {}),
    "sac": ("sac", "continuous", {}),
    "discrete sac": ("sac", "own rnn", {}),
}


def other_trainer_on(device, name, **changes):
    algorithm, network, params = OTHERS[name]
    env, policy = NETWORKS[network]
    if algorithm != "trpo":
        params = params | {"learning_starts": 1, "minibatch_size": 8, "lr": 1e-4}
        params |= {"rollout_steps": STEPS, "updates_per_step": 0.1}
    params = params | {"num_envs": ENVS, "engine": "torch"} | changes
    experiment = experiment_of(env, algorithm=algorithm, policy=policy, params=params, steps=1000)
    return contextlib.closing(experiment.spec.build_loop(experiment, device))


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_algorithms_also_do_on_a_gpu_what_they_do_on_a_cpu(name, tmp_path):
    with other_trainer_on(CPU, name) as on_cpu:
        on_cpu.train_until(64)
    with simulated_gpu():
        with other_trainer_on(GPU, name) as first:
            first.train_until(64)
            first.save(tmp_path)
        with other_trainer_on(GPU, name) as restored:
            restored.load(tmp_path)
            tensors = restored.export_policy()._network.tensors
            assert restored.learner.updater.network.weights.device == GPU
            assert restored.train_until(128).env_steps == 128
    for key, expected in on_cpu.export_policy()._network.tensors.items():
        np.testing.assert_allclose(tensors[key], expected, atol=1e-3, err_msg=key)


@pytest.mark.parametrize("name", ["rainbow", "td3", "sac", "discrete sac"])
def test_without_priorities_no_off_policy_minibatch_waits(name):
    with simulated_gpu() as counts, other_trainer_on(GPU, name, updates_per_step=1) as trainer:
        trainer.learner.updater.store(
            trainer.sampler.collector.collect(STEPS, trainer.learner.settings.params, 0)
        )
        counts.clear()
        trainer.learner.updater.update(0, 6, 1e-4, 0)
    assert (counts["waits"], counts["downloads"]) == (1, 0)


def test_an_rnn_that_moves_its_weights_is_still_trained():
    with trainer_on(CPU, "own rnn") as trainer:
        before = trainer.learner.network.arrays()
        trainer.train_until(2 * ENVS * STEPS)
        network = trainer.learner.network
        flat = torch.cat([each.detach().ravel() for each in network.trained_parameters()])
    assert torch.equal(flat, network.weights)
    assert (network.arrays()["custom.rnn.weight_ih_l0"] != before["custom.rnn.weight_ih_l0"]).any()


@pytest.mark.parametrize(
    ("env", "settings", "is_said"),
    [
        ("CartPole-v1", {}, True),
        ("CartPole-v1", {"algorithm": "dqn"}, True),
        ("Pendulum-v1", {"algorithm": "td3"}, True),
        ("Pendulum-v1", {"algorithm": "sac"}, True),
        ("CartPole-v1", {"resources.gpus": 0}, False),
        ("CartPole-v1", {"policy.hidden": [512, 512]}, False),
        ("CartPole-v1", {"params": {"num_envs": 256, "minibatch_size": 8192}}, False),
        ("tests.known_envs:Sprites", {}, False),
    ],
)
def test_a_gpu_that_would_be_slower_is_named_before_the_run(env, settings, is_said):
    notices = checked(experiment_of(env, **{"resources.gpus": 1} | settings)).notices
    assert any("slower than the compiled engine" in text for text in notices.values()) == is_said


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_slow_run():
    with pytest.raises(InputError, match="nstall a CUDA build"):
        training_device(is_gpu_asked=True)


BARE_MACHINE = """
import runpy, sys
for name in ("gymnasium", "pydantic", "ray", "mlflow", "ruamel", "psutil", "safetensors", "scipy"):
    sys.modules[name] = None
sys.argv[1:] = ["cpu", "64x64", "GRU", "sac"]
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def test_the_check_for_a_real_gpu_needs_only_torch_numpy_and_numba():
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", BARE_MACHINE], cwd=root, text=True)
    assert printed.count("| 0.0% | yes |") == 3
