"""Search, imitation, `meta` and `options` through a sweep, a resume and `load_policy`."""

import contextlib
from pathlib import Path

import gymnasium
import pytest

import rollyard
from rollyard.config.changes import changed
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.search import with_search
from rollyard.storage.run_folder import RunFolder
from tests.datasets import logged
from tests.sweeps import tune_here
from tests.trials import checked, experiment_of, go_on, train

ROOMS = Path(__file__).parents[2] / "envs/rooms.py"
PPO = {"num_envs": 4, "rollout_steps": 16, "minibatch_size": 32, "epochs": 1}
SEARCH = {"num_envs": 8, "simulations": 3, "play_simulations": 3, "minibatch_size": 16}
CASES = {
    "alphazero": ("pettingzoo.classic.tictactoe_v3", {"algorithm": "alphazero", "params": SEARCH}),
    "alphazero on copies": ("tests.duels:Nim", {"algorithm": "alphazero", "params": SEARCH}),
    "muzero in a game": (
        "tests.duels:Nim",
        {"algorithm": "muzero", "agents": {}, "params": SEARCH},
    ),
    "muzero": ("CartPole-v1", {"algorithm": "muzero", "params": SEARCH}),
    "gail": ("CartPole-v1", {"algorithm": "gail", "params": PPO}),
    "airl": ("CartPole-v1", {"algorithm": "airl", "params": PPO}),
    "meta": ("CartPole-v1", {"meta": {"episodes": 2}, "params": PPO}),
    "options": (
        f"{ROOMS}:Rooms",
        {
            "options": {name: f"{ROOMS}:{name}" for name in ("to_key", "wait")},
            "env_config": {"rooms": 1, "size": 3},
            "params": PPO,
        },
    ),
}


def case(name, folder):
    env, settings = CASES[name]
    evaluation = {"episodes": 2, "periodic_episodes": 2, "every": 128}
    settings = settings | {"steps": 256, "evaluation": evaluation, "storage": str(folder / "runs")}
    if name in ("gail", "airl"):
        logged(gymnasium.make(env), 3).to_parquet(folder / "log.parquet")
        settings["dataset"] = str(folder / "log.parquet")
    return env, settings


def files_in(folder):
    return {each.relative_to(folder): each.read_bytes() for each in folder.rglob("*.safetensors")}


# The others train in Python envs, whose episodes in flight start anew.
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("meta", "options")])
def test_a_restored_trainer_goes_on_exactly(name, tmp_path):
    env, settings = case(name, tmp_path)
    experiment = checked(experiment_of(env, **settings)).experiment
    for place in ("straight", "restored"):
        with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
            if place == "straight":
                trainer.train_until(128)
                trainer.save(tmp_path)
                trainer.export_policy().save(tmp_path / "halfway")
            else:
                trainer.load(tmp_path)
            trainer.train_until(256)
            trainer.export_policy().save(tmp_path / place)
    straight = files_in(tmp_path / "straight")
    assert files_in(tmp_path / "restored") == straight != files_in(tmp_path / "halfway")


@pytest.mark.parametrize("name", CASES)
def test_a_finished_run_trains_longer_and_its_stored_policy_repeats_its_score(name, tmp_path):
    env, settings = case(name, tmp_path)
    run = RunFolder(train(env, **settings)[0].run_dir)
    longer = go_on(run, changed(run.experiment(), {"steps": 384}, ""))
    assert longer.env_steps == 384
    assert rollyard.load_policy(run.path).algorithm == settings.get("algorithm", "ppo")
    assert rollyard.evaluate(run.path).return_mean == longer.score.return_mean


@pytest.mark.parametrize("name", ["alphazero", "muzero", "gail", "airl", "meta", "options"])
@pytest.mark.slow
def test_a_sweep_of_its_default_space_confirms_a_winner(name, tmp_path):
    env, settings = case(name, tmp_path)
    search = {"method": "random", "trials": 2, "finalist_seeds": 0, "confirm_seeds": 2}
    asked = with_search(resolve(env, keyword_layer(settings | {"search": search, "steps": 128})))
    result = tune_here(
        RunFolder.create(checked(asked.experiment, kind="tune").experiment, "", kind="tune")
    )
    assert result.trials_failed == 0
    assert len(result.trials) == 2
    assert result.confirmation is not None
    assert ("Adapting to a new task" in result.report.read_text()) == (name == "meta")
    assert rollyard.load_policy(result.run_dir).env_steps >= 128
