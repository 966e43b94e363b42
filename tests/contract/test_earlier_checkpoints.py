"""RLlib's `from_checkpoint` opens the PPO checkpoints of each release."""

import pickle
import tarfile
import zipfile
from pathlib import Path

from ray.rllib.algorithms.algorithm import Algorithm

import rollyard

STORED = Path(__file__).parents[1] / "stored"


def test_one_of_the_first_release_trains_on(tmp_path):
    (file,) = STORED.glob("format-1/CartPole-v1/*/checkpoints/checkpoint_000004.zip")
    with zipfile.ZipFile(file) as archive:
        archive.extractall(tmp_path)
    algorithm = Algorithm.from_checkpoint(str(tmp_path))
    result = algorithm.train()
    algorithm.stop()
    assert result["num_env_steps_sampled_lifetime"] == 4 * 4096 + 512
    assert result["env_runners"]["episode_return_mean"] > 50


def test_one_of_the_second_release_acts_as_it_did(tmp_path, monkeypatch):
    with tarfile.open(STORED / "project-0.2.0.tar.xz") as project:
        wanted = [each for each in project if "runs/ppo/" in each.name or each.name.count("/") == 1]
        project.extractall(tmp_path, wanted, filter="data")
    with zipfile.ZipFile(max(tmp_path.rglob("checkpoint_*.zip"))) as archive:
        archive.extractall(folder := tmp_path / "checkpoint")
    # As `from_checkpoint` reads it. The env's file has moved since.
    saved = pickle.loads((folder / "class_and_ctor_args.pkl").read_bytes())
    (config,), _ = saved["ctor_args_and_kwargs"]
    monkeypatch.chdir(tmp_path / "shop")
    config.environment(f"{tmp_path}/shop/shop.py:Shop")
    algorithm = Algorithm.from_checkpoint(str(folder), config=config)
    policy, (run,) = algorithm.to_policy(), tmp_path.glob("shop/runs/ppo/*")
    algorithm.stop()
    assert policy.env_steps == 6400
    assert list(map(policy.act, range(4))) == list(map(rollyard.load_policy(run).act, range(4)))
    assert len(set(map(policy.act, range(4)))) == 4
