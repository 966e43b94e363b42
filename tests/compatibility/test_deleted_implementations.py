"""A stopped run of one of RLlib's algorithms goes on in ours, with its weights and any buffer."""

import contextlib
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

import rollyard
from rollyard.config.loading import from_yaml, resolve
from rollyard.policy.player import Player
from rollyard.storage.run_folder import RunFolder

STORED = Path(__file__).parents[1] / "stored"
RUNS = [("0.1.0", "stopped-dqn"), ("0.2.0", "stopped-rllib-dqn"), ("0.2.0", "stopped-rllib-sac")]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in dict(RUNS):
        with tarfile.open(STORED / f"project-{release}.tar.xz") as archive:
            wanted = [each for each in archive if "mlartifacts" not in each.name]
            archive.extractall(folder / release, wanted, filter="data")
    return folder


@pytest.fixture(params=RUNS, ids=" ".join)
def run(request, unpacked, monkeypatch):
    release, name = request.param
    monkeypatch.chdir(unpacked / release / "shop")
    (folder,) = Path.cwd().glob(f"runs/{name}/*")
    return RunFolder(folder)


def outputs_of(policy, features):
    inputs = policy._encoder.blank(len(features), policy._decoder.num_options)
    inputs.features[:] = features
    return Player(policy._network, policy._decoder, inputs).outputs(True)[0]


def test_the_weights_and_the_buffer_carry_over(run, tmp_path):
    experiment = run.experiment()
    assert (experiment.params.engine, experiment.spec.needs_ray(experiment)) == ("auto", False)
    run.checkpoints.get(tmp_path)
    saved = pickle.loads((tmp_path / "stock.pkl").read_bytes())
    (held, (features, actions, rewards, *_)), (mean, std, scale) = saved["buffer"], saved["scales"]
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
        trainer.load(tmp_path)
        updater, policy = trainer.learner.updater, trainer.export_policy()
        assert "This run was RLlib's" in trainer.env_report.notices["implementation"]
        assert trainer.env_steps == saved["steps"] == held == updater.totals.stored
        columns = updater.buffer.rings.columns
        is_step = columns.outcomes > 0
        ours = np.c_[columns.features, columns.raw_actions, columns.rewards][is_step]
        theirs = np.c_[features * std + mean, actions, rewards * scale]
        np.testing.assert_allclose(
            *(np.sort(each @ np.arange(1, 7)) for each in (ours, theirs)), atol=1e-4
        )

        module = saved["algorithm"]["learner_group"]["learner"]["rl_module"]["default_policy"]

        def layer(name, x):
            return x @ module[f"{name}.net.mlp.0.weight"].T + module[f"{name}.net.mlp.0.bias"]

        if experiment.algorithm == "sac":
            expected = layer("pi", layer("pi_encoder", features).clip(0))[:, :1]
        else:
            hidden = layer("encoder", features).clip(0)
            advantages = layer("af", hidden) - layer("af", hidden).mean(1, keepdims=True)
            expected = (layer("vf", hidden) + advantages) * scale / updater.reward_scale
        np.testing.assert_allclose(outputs_of(policy, features * std + mean), expected, atol=1e-4)
        assert trainer.train_until(held + 256).metrics["value/loss"] >= 0


def test_its_file_trains_anew_with_a_notice_and_a_typed_one_is_refused(run, tmp_path):
    resolved = resolve(run.experiment_file)
    assert "Rollyard's own now runs it" in resolved.notices[0]
    (tmp_path / "typed.yaml").write_text(
        "env: CartPole-v1\nalgorithm: dqn\nparams: {engine: rllib}"
    )
    with pytest.raises(rollyard.InputError, match="has been removed, so leave this out"):
        resolve(tmp_path / "typed.yaml")


@pytest.mark.parametrize("name", ["bc", "marwil", "cql", "iql"])
def test_an_offline_run_goes_on_with_its_policy(name, tmp_path, monkeypatch):
    with tarfile.open(STORED / "rllib-offline-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "rllib-offline")
    experiment = from_yaml(Path(name, "experiment.yaml").read_bytes(), name)
    assert (experiment.params.weight_decay, experiment.spec.needs_ray(experiment)) == (0, False)
    trainer = experiment.spec.build_trainer(experiment, None)
    trainer.load(Path(name))
    observations = np.random.default_rng(0).uniform(-1, 1, (5, 3))
    expected = rollyard.load_policy(Path(name, "policy")).act_batch(observations)
    assert (trainer.env_steps, np.ptp(expected) > 0.01) == (256, True)
    np.testing.assert_allclose(trainer.export_policy().act_batch(observations), expected, atol=1e-5)
    assert list(trainer.train_until(4096).notices) == ["implementation"]
    assert (trainer.export_policy().act_batch(observations) != expected).any()
