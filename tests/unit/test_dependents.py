"""`delete` leaves no other run without a folder that it needs."""

import re
import shutil

import pytest
from pyarrow import fs

from rollyard import InputError
from rollyard.api import managing
from rollyard.storage import bucket
from rollyard.storage.dependents import note_dependent
from rollyard.storage.run_folder import RunFolder
from tests.trials import experiment_of
from tests.unit.test_managing import FINISHED, never_asked, stored

LANGUAGE = {"algorithm": "grpo", "dataset": "rows.jsonl"}
NEEDS = {
    "options.left": lambda run: {"options": {"left": str(run), "right": "rules.py:right"}},
    "reward_from": lambda run: {"reward_from": str(run)},
    "agents.fixed.guard": lambda run: {"agents": {"fixed": {"guard": str(run / "policy")}}},
    "evaluation.opponent": lambda run: {"agents": {}, "evaluation.opponent": str(run)},
    "init_from": lambda run: {"init_from": str(run)},
    "dataset": lambda run: {"algorithm": "bc", "dataset": str(run / "logs")},
    "env_config.rival": lambda run: {"env_config": {"rival": "/".join(run.parts[-3:])}},
    "model": lambda run: LANGUAGE | {"model": str(run / "policy"), "reward": "json"},
    "reward.model": lambda run: LANGUAGE | {"model": "a/b", "reward": {"model": str(run)}},
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(storage, settings):
    experiment = experiment_of(settings.pop("model", "CartPole-v1"), **settings)
    return RunFolder.create(experiment.model_copy(update={"storage": str(storage)}), "none")


def assert_is_kept_for(place, other, key):
    with pytest.raises(InputError, match=f"need it.*\n  {re.escape(f'{other} ({key})')}$"):
        managing.delete(str(place), never_asked)


@pytest.mark.parametrize("key", NEEDS)
def test_a_run_that_another_needs_is_kept_until_that_has_gone(key, tmp_path):
    first = stored(tmp_path / "runs", FINISHED)
    stored(tmp_path / "runs", tags={"after": str(first.path)})
    second = made(tmp_path / "runs", NEEDS[key](first.path))
    assert_is_kept_for(first.path, second.path, key)
    assert first.manifest_file.is_file()
    for run in (second, first):
        managing.delete(str(run.path), never_asked)
    assert not first.path.exists()


def test_a_finished_run_no_longer_needs_its_initial_policy(tmp_path):
    first = stored(tmp_path, FINISHED)
    stored(tmp_path, FINISHED, init_from=str(first.path))
    managing.delete(str(first.path), never_asked)
    assert not first.path.exists()


def test_a_sweeps_trial_is_needed_from_another_storage_and_a_copy_of_it_is_not(tmp_path):
    sweep = stored(tmp_path / "a/results", FINISHED)
    trial = sweep.open_trial("003", sweep.experiment())
    other = made(tmp_path / "b/results", {"reward_from": str(trial.path)})
    note_dependent(other, other.experiment().model_dump())
    assert_is_kept_for(sweep.path, other.path, "reward_from")
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    managing.delete(str(tmp_path / "c" / sweep.path.relative_to(tmp_path / "a")), never_asked)


def test_runs_that_moved_together_still_need_each_other(tmp_path):
    first = stored(tmp_path / "old/runs", FINISHED)
    second = made(tmp_path / "old/runs", {"reward_from": str(first.path)})
    new = (tmp_path / "old").rename(tmp_path / "new")
    first, second = (new.joinpath(*run.path.parts[-3:]) for run in (first, second))
    assert_is_kept_for(first, second, "reward_from")


def test_a_run_in_a_bucket_is_kept_for_the_others_there(tmp_path, monkeypatch):
    store = fs.SubTreeFileSystem(str(tmp_path / "store"), fs.LocalFileSystem())
    monkeypatch.setattr(bucket, "_s3", lambda *address: lambda request_timeout: store)

    def uploaded(settings):
        run = made(tmp_path / "store/team/runs", settings)
        run.record(address=(address := "s3://" + "/".join(run.path.parts[-4:])))
        return address

    first = uploaded({})
    for key, named in (("init_from", first), ("reward_from", f"/home/ray/{first[10:]}")):
        assert_is_kept_for(first, second := uploaded({key: named}), key)
        managing.delete(second, never_asked)
    managing.delete(first, never_asked)
    assert list(tmp_path.glob("store/team/runs/*/*")) == []
