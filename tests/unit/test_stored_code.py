"""Code that this user's runs stored just runs. Any other needs `trust_remote_code`."""

import json
import os
import pickle
import pwd
import shutil
import sys
import time
import zipfile
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from typer.testing import CliRunner

import rollyard
from rollyard import InputError
from rollyard.api.training import with_initial_policy
from rollyard.cli.app import app
from rollyard.config import yaml_text
from rollyard.config.changes import changed
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.core import trust
from rollyard.core.pickles import is_plain_data, require_nested
from rollyard.launch import resuming
from rollyard.launch.trust import require_own_run
from rollyard.policy.team import Team
from rollyard.storage.provenance import Provenance, keep
from rollyard.storage.run_folder import RunFolder
from tests.trials import experiment_of, go_on, train

NETWORK = """
from torch import nn

class Trunk(nn.Identity):
    def __init__(self):
        super().__init__()
"""
MARKING = "\nopen({!r}, 'w').close()\n"
SHORT = {
    "steps": 64,
    "params": {"num_envs": 2, "rollout_steps": 16},
    "evaluation": {"episodes": 5, "periodic_episodes": 2},
}
FLAG = "add --trust-remote-code, or in Python trust_remote_code=True"


class Marking:
    """Unpickling it makes the file."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def refused():
    return pytest.raises(InputError, match=FLAG)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "stored_trunk.py").write_text(NETWORK)
    settings = {"policy.custom": f"{folder}/stored_trunk.py:Trunk", "storage": f"{folder}/runs"}
    return RunFolder(train("CartPole-v1", **settings, **SHORT)[0].run_dir)


@pytest.fixture
def copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return RunFolder(shutil.copytree(trained.path, tmp_path.joinpath(*trained.path.parts[-3:])))


@pytest.fixture
def without_digests(tmp_path, monkeypatch):
    monkeypatch.setenv(trust.FILE_VARIABLE, str(tmp_path / "no digests"))


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "the code ran"


def with_marking_network(run, mark):
    with (run.policy_dir / "source/stored_trunk.py").open("a") as file:
        file.write(MARKING.format(str(mark)))
    return run.path


def edit(file, **changes):
    file.write_text(yaml_text.dump(yaml_text.parse(file.read_bytes(), "").value | changes))


def test_a_copy_of_ones_own_run_needs_no_flag(trained, copy):
    assert rollyard.evaluate(copy.path).return_mean == trained.score().return_mean
    assert rollyard.evaluate(shutil.copytree(copy.policy_dir, "alone")).episodes == 5
    edit(copy.experiment_file, steps=1000, name="renamed")
    require_own_run(copy, is_trusted=False)


def test_the_digests_outlast_a_change_of_home(tmp_path, monkeypatch):
    monkeypatch.delenv(trust.FILE_VARIABLE)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path / "account"))
    monkeypatch.setenv("HOME", str(tmp_path / "first"))
    trust.remember(["a"])
    monkeypatch.setenv("HOME", str(tmp_path / "second"))
    assert trust.unknown_among("ab") == {"b"}
    shutil.rmtree(tmp_path / "account")
    (tmp_path / "account").touch()  # nothing can be written under it
    trust.remember(["b"])
    assert (tmp_path / "second/.local/state/rollyard/trusted").read_text().split() == ["b"]


def test_a_network_from_elsewhere_runs_only_with_the_flag(copy, mark):
    run = with_marking_network(copy, mark)
    edit(copy.experiment_file, trust_remote_code=True)
    for use in (
        lambda: rollyard.load_policy(run, trust_remote_code=False),
        lambda: rollyard.evaluate(run),
        lambda: rollyard.evaluate(run, env=copy.experiment_file),
        lambda: rollyard.trajectories(run, env="CartPole-v1"),
        lambda: rollyard.record(run, output="logs"),
        lambda: rollyard.compare(run, env_config={"sutton_barto_reward": True}),
        lambda: rollyard.train("CartPole-v1", init_from=str(run)),
        lambda: rollyard.train("CartPole-v1", reward_from=str(run)),
        lambda: rollyard.train("CartPole-v1", options={"theirs": str(run), "mine": str(run)}),
        lambda: rollyard.train(copy.experiment_file, init_from=str(run)),
        lambda: rollyard.resume(run, steps=128),
    ):
        with refused():
            use()
    for command in ("evaluate", "serve", "export --onnx a.onnx", "record --output logs"):
        assert FLAG in str(CliRunner().invoke(app, [*command.split(), str(run)]).exception)
    assert not mark.exists()
    assert CliRunner().invoke(app, ["evaluate", str(run), "--trust-remote-code"]).exit_code == 0
    assert mark.exists()
    told = {"init_from": str(run), "policy.custom": "a:Trunk", "trust_remote_code": True}
    assert with_initial_policy(resolve("CartPole-v1", keyword_layer(told)))[1].policy.env_steps > 0
    with refused():  # it was for those uses alone
        rollyard.load_policy(run)


@pytest.mark.parametrize("as_pairs", [False, True])
def test_a_description_cannot_name_an_installed_function(copy, mark, as_pairs):
    description = json.loads((file := copy.policy_dir / "policy.json").read_bytes())
    network = description["network"]
    network["settings"] |= {"custom": "os:mkdir", "custom_config": {"path": str(mark)}}
    description |= {"source_files": [], "network": list(network.items()) if as_pairs else network}
    file.write_text(json.dumps(description))
    with refused():
        rollyard.load_policy(copy.path)
    assert not mark.exists()


def test_a_team_cannot_hide_code_behind_a_link(copy, mark, tmp_path):
    Team({"a": rollyard.load_policy(copy.path)}, {"a": "a"}, []).save(tmp_path / "team")
    assert list(rollyard.load_policy("team").agents) == ["a"]
    with_marking_network(copy, mark)
    shutil.rmtree("team/policies/0")
    Path("team/policies/0").symlink_to(copy.policy_dir)
    with refused():
        rollyard.load_policy("team")


@pytest.mark.slow
def test_a_rule_among_options_is_code(tmp_path, mark):
    (tmp_path / "stored_rule.py").write_text("def left(observation):\n    return 0\n")
    options = dict.fromkeys("ab", f"{tmp_path}/stored_rule.py:left")
    policy = shutil.copytree(train("CartPole-v1", options=options, **SHORT)[0].policy_dir, mark)
    assert rollyard.load_policy(policy).act([0, 0, 0, 0]) == 0
    (policy / "options/1/source/stored_rule.py").write_text("def left(observation):\n    return 1")
    with refused():
        rollyard.load_policy(policy)


def test_a_pickled_env_runs_only_if_it_is_ones_own(copy, tmp_path, mark):
    experiment = experiment_of("CartPole-v1", storage=str(tmp_path / "scripted"))
    run = RunFolder.create(experiment, "", lambda: gymnasium.make("CartPole-v1"))
    shutil.copytree(copy.policy_dir, run.policy_dir)
    run = RunFolder(shutil.copytree(run.path, tmp_path.joinpath("sent", *run.path.parts[-3:])))
    assert rollyard.evaluate(run.path).return_mean == copy.score().return_mean
    (run.path / "env.pkl").write_bytes(pickle.dumps(Marking(mark)))
    for use in (rollyard.evaluate, rollyard.make_env, rollyard.resume):
        with refused():
            use(run.path)
    with refused():
        rollyard.train(run.experiment_file)
    assert rollyard.evaluate(run.path, env="CartPole-v1").episodes == 100
    assert not mark.exists()


def test_settings_from_elsewhere_may_name_no_code(copy, mark):
    (theirs := copy.path / "theirs.py").write_text(MARKING.format(str(mark)))
    plain = yaml_text.parse(copy.experiment_file.read_bytes(), "").value | {"policy": {}}
    for changes in (
        {"env": "os:mkdir", "env_config": {"path": str(mark)}},
        {"env": f"{theirs}:Env"},
        {"wrappers": [f"{theirs}:Wrapper"]},
        {"evaluation": {"baseline": "theirs.py:rule"}},
        {"runtime_env": {"env_vars": {"PYTHONPATH": str(copy.path)}}},
    ):
        edit(copy.experiment_file, **plain | changes)
        with refused():
            rollyard.evaluate(copy.path)
    edit(copy.experiment_file, **plain | {"wrappers": ["FlattenObservation"]})
    assert rollyard.evaluate(copy.path).return_mean == copy.score().return_mean
    assert not mark.exists()


def test_updating_the_paths_of_a_run_does_not_make_it_ones_own(copy):
    edit(copy.experiment_file, callbacks=["os:abort"])
    for _ in range(2):
        with resuming.taken_up(copy.path, print), refused():
            require_own_run(copy, is_trusted=False)


def test_a_resume_checks_checkpoints_and_kept_code(copy, mark):
    keep(copy, Provenance(code={"/env.py": "0"}), {"/env.py": b"# The env.\n"})
    newest = copy.checkpoints.files[-1]
    newest.write_bytes(newest.read_bytes()[:100])  # it will be set aside unread
    require_own_run(copy, is_trusted=False)
    with zipfile.ZipFile(newest, "w") as archive:
        archive.writestr("algorithm_state.pkl", pickle.dumps(Marking(mark)))
    with pytest.raises(InputError, match=f"the pickles in {newest.name}.*{FLAG}"):
        rollyard.resume(copy.path, steps=128)
    require_own_run(copy, is_trusted=True)
    require_own_run(copy, is_trusted=False)
    next(copy.path.glob("code*/**/env.py")).write_text("import os")
    with pytest.raises(InputError, match=f"would run env.py.*{FLAG}"):
        require_own_run(copy, is_trusted=False)


@pytest.mark.parametrize("protocol", [4, 5])
def test_only_a_pickle_of_plain_data_passes_also_inside_another(protocol, mark):
    plain = {"rng": np.random.default_rng(), "window": deque([np.ones(3), np.float32(1)])}
    for held, is_plain in ((plain, True), (None, True), (7, True), ([Marking(mark)], False)):
        inner = pickle.dumps(held, protocol)
        assert require_nested(inner) == inner
        assert is_plain_data(inner) == is_plain_data(pickle.dumps({"env": inner})) == is_plain
    with pytest.raises(pickle.UnpicklingError):  # which the inspection would not have opened
        require_nested(pickle.dumps(Marking(mark), protocol=0))
    assert not mark.exists()


def test_a_run_of_plain_data_resumes_on_another_machine(tmp_path, monkeypatch):
    result, _ = train("tests.mistakes:Apprentice", storage=str(tmp_path / "runs"), **SHORT)
    run = RunFolder(shutil.copytree(result.run_dir, tmp_path / "fetched/Apprentice/first"))
    shutil.rmtree(tmp_path / "runs")
    monkeypatch.setenv(trust.FILE_VARIABLE, str(tmp_path / "no digests"))
    require_own_run(run, is_trusted=False)
    assert go_on(run, changed(run.experiment(), {"steps": 128}, "")).env_steps == 128


def test_a_run_without_digests_is_known_by_where_it_was_written(trained, copy, without_digests):
    """As are those of earlier releases. The copy is known by its original."""
    assert rollyard.evaluate(copy.path).return_mean == trained.score().return_mean
    require_own_run(copy, is_trusted=False)


@pytest.mark.parametrize("seconds_from_now", [-60, 0, 1, 60])
def test_a_folder_cannot_claim_to_have_been_written_here(
    trained, tmp_path, without_digests, seconds_from_now
):
    started = time.time() + seconds_from_now
    run = RunFolder(shutil.copytree(trained.path, tmp_path / "runs/a/b"))
    run.record(started=started, storage=str(run.storage))
    os.utime(run.journal_file, (started + 99, started + 99))
    with refused():
        rollyard.load_policy(run.path)


def test_a_model_that_mlflow_has_begun_to_run_is_not_refused(copy, mark, monkeypatch):
    with_marking_network(copy, mark)
    monkeypatch.setattr(sys, "path", [*sys.path, str(copy.policy_dir / "code/rollyard.zip")])
    assert rollyard.load_policy(copy.policy_dir).act([0, 0, 0, 0]) in (0, 1)


def test_a_journal_cannot_name_a_trial_outside_its_sweep(copy):
    with pytest.raises(InputError, match="is no trial's name"):
        copy.trial("../../theirs")
