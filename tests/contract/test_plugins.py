"""The toy learner and the toy value head, which no product file names, get all that ours do."""

from pathlib import Path

import numpy as np
import pytest
import torch

import rollyard
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import from_yaml, resolve, to_yaml
from rollyard.config.registry import ALGORITHMS
from rollyard.config.search import with_search
from rollyard.core.errors import InputError
from rollyard.nn.network import InputTensors
from rollyard.storage.run_folder import RunFolder
from tests.sweeps import tune_here
from tests.trials import checked, train, trained, trainer_of

TOYS = "toy_learner", "toy_value_head"
ROLLOUTS = {"num_envs": 4, "rollout_steps": 16}
CASES = {
    "elite": ("CartPole-v1", ROLLOUTS),
    "quantile_ppo": ("CartPole-v1", ROLLOUTS | {"epochs": 2}),
    "quantile_sac": ("Pendulum-v1", ROLLOUTS | {"learning_starts": 32, "updates_per_step": 0.1}),
}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (package := tmp_path / "site/toys-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: toys\nVersion: 1\n")
    lines = ["[rollyard.algorithms]", *(f"{name} = tests.{name}:SPECS" for name in TOYS)]
    (package / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(package.parent)
    vars(ALGORITHMS).clear()
    yield
    vars(ALGORITHMS).clear()


@pytest.mark.parametrize("name", TOYS)
def test_each_takes_under_a_hundred_lines(name):
    assert len((Path(__file__).parents[1] / f"{name}.py").read_text().splitlines()) < 100


def test_the_toy_learner_learns():
    result, _ = train("CartPole-v1", algorithm="elite", steps=100_000)
    assert result.score.return_mean > 4 * result.score.random_return_mean


def test_the_toy_head_learns_the_quantiles_of_the_return():
    params = {"gamma": 0, "normalize_rewards": False, "lr": 0.01, "num_envs": 16}
    trainer, _ = trained("tests.known_envs:Lottery", "quantile_ppo", 12_288, params=params)
    network = trainer.learner.network
    with torch.no_grad():
        embedding, _ = network.embed(InputTensors.of(trainer.sampler.collector.inputs))
        quantiles = network.value_outputs(embedding)[0]
    np.testing.assert_allclose(quantiles, [0.1, 0.3, 0.5, 0.7, 0.9], atol=0.04)


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact_with_and_without_env_runners(name, runners, tmp_path):
    env, params = CASES[name]
    settings = {"steps": 512, "params": params}
    with trainer_of(env, name, **settings) as unbroken:
        unbroken.train_until(256)
        expected = unbroken.train_until(512).metrics | {"speed/sampling_share": 0}
    settings["resources.env_runners"] = runners
    with trainer_of(env, name, **settings) as trainer:
        trainer.train_until(256)
        trainer.save(tmp_path)
        assert not runners or len(trainer.sampler.pool) == 1
    with trainer_of(env, name, **settings) as trainer:
        trainer.load(tmp_path)
        assert trainer.train_until(512).metrics | {"speed/sampling_share": 0} == expected
        assert trainer.export_policy()._files() == unbroken.export_policy()._files()


@pytest.mark.parametrize("name", CASES)
def test_a_sweep_confirms_a_winner(name, tmp_path):
    env, params = CASES[name]
    search = {"trials": 3, "finalists": 1, "finalist_seeds": 0, "confirm_seeds": 2}
    evaluation = {"episodes": 2, "periodic_episodes": 2, "every": 128}
    settings = {"algorithm": name, "steps": 256, "params": params, "evaluation": evaluation}
    settings |= {"search": search, "storage": str(tmp_path / "runs")}
    experiment = checked(with_search(resolve(env, keyword_layer(settings))).experiment, kind="tune")
    result = tune_here(RunFolder.create(experiment.experiment, "", kind="tune"))
    assert (len(result.trials), result.trials_failed) == (3, 0)
    assert result.confirmation is not None
    assert rollyard.load_policy(result.run_dir).algorithm == name


@pytest.mark.parametrize("name", ["engine", "exploration", "normalize_rewards"])
def test_a_param_that_the_toy_learner_does_not_implement_is_refused(name):
    with pytest.raises(InputError, match=f"unknown key params.{name}"):
        resolve("CartPole-v1", keyword_layer({"algorithm": "elite", f"params.{name}": "auto"}))


def test_a_package_that_is_broken_or_missing_is_named(tmp_path):
    stored = to_yaml(resolve("CartPole-v1", keyword_layer({"algorithm": "elite"})).experiment)
    file = tmp_path / "site/toys-1.dist-info/entry_points.txt"
    for lines, message in (("", "Install the package"), ("a = gone:SPECS", "toys adds .* gone:")):
        file.write_text(f"[rollyard.algorithms]\n{lines}")
        vars(ALGORITHMS).clear()
        with pytest.raises(InputError, match=message):
            from_yaml(stored, "a run")
