"""A run knows the code and the data that it ran, and finds its project wherever that has gone."""

import hashlib
import importlib
import inspect
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete

import rollyard
from rollyard import InputError
from rollyard.api.results import train_result
from rollyard.api.training import settings_layer
from rollyard.cli.summary import next_steps
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve, to_yaml
from rollyard.core.records import Plan
from rollyard.core.variables import variables_set
from rollyard.environment.loading import kept_code
from rollyard.environment.loading.own_code import fingerprint
from rollyard.environment.loading.passed_objects import as_passed
from rollyard.environment.loading.separate_process import call_in_new_process
from rollyard.environment.source import EnvSource
from rollyard.launch import resuming
from rollyard.storage import journal
from rollyard.storage.provenance import index_of_copies, provenance_of, warnings_about_files
from rollyard.storage.run_folder import RunFolder, write_shareable
from rollyard.storage.trials import TrialRecord
from rollyard.tracking.addresses import store_of, store_under, tracking_address
from rollyard.tracking.mlflow_store import open_client
from rollyard.tracking.relocation import update_paths
from rollyard.tracking.writer import follow
from tests.unit.test_onnx import untrained

STALL = """
import gymnasium
import costs

API_KEY = "written-in-the-code"

class Stall(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    bonus = 0

    def __init__(self, table="table.csv", password=None):
        self.price = float(open("prices.csv").read()) + float(open(table).read())
        open("diary.txt", "a").write("made")

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.price + self.bonus - costs.RENT, True, False, {}

    def render(self):
        import drawing

def rule(observation):
    return Stall.bonus
"""
FILES = {"stall.py": STALL, "costs.py": "RENT = 1", "drawing.py": "", "unused.py": ""}
FILES |= {"prices.csv": "10", "table.csv": "0", "rules.py": "def first(observation): return 0"}
MODULES = ("stall", "costs", "rules")


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new) + "\n")


def forget_modules():
    for name in MODULES:
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "market").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield folder
    forget_modules()


def stored_run(kind="train", status="FINISHED", uri=None, **settings):
    """All that a command leaves, without training."""
    settings = {"env_config.table": "table.csv", "evaluation.episodes": 2} | settings
    experiment = resolve("stall.py:Stall", keyword_layer(settings)).experiment
    found = experiment.task().check(Plan())
    run = RunFolder.create(experiment, uri or store_under("runs"), kind=kind)
    resuming.store_findings(run, replace(found, experiment=run.experiment()))
    untrained(Discrete(2), Discrete(2)).save(run.policy_dir)
    write_shareable(run.experiment(), run.policy_dir)
    score = asdict(rollyard.Score(2, 9, (9, 9), 9, 1, 0))
    result = {"score": score, "warnings": [], "env_steps": 1, "policy_env_steps": 1}
    end = {"kind": "end", "status": status, "result": result | {"steps_per_second": 1}}
    journal.append(run.journal_file, end)
    return run


def names(digests):
    return sorted(Path(name).name for name in digests)


def test_the_code_and_data_in_use_are_kept_and_reach_mlflow_without_secrets(project):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *arguments], check=True)
    run = stored_run(**{"evaluation.baseline": "rules.py:first", "env_config.password": "RENT"})
    kept = provenance_of(run)
    assert names(kept.code) == ["costs.py", "drawing.py", "rules.py", "stall.py"]
    assert names(kept.data) == ["prices.csv", "table.csv"]
    assert names(kept.digests.keys() - kept.env_files) == ["rules.py"]
    assert (run.path / "code/stall.py").read_text() == STALL

    follow(run, store_under("runs"), threading.Event())
    client, run_id = open_client(store_under("runs")), run.mlflow_ids()["run_id"]
    tags = client.get_run(run_id).data.tags
    assert tags["data.prices.csv"] == hashlib.sha256(b"10").hexdigest()
    assert tags["code.stall.py"] == hashlib.sha256(STALL.encode()).hexdigest()
    assert (tags["mlflow.source.git.commit"], tags["version.gymnasium"]) == (
        subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip(),
        gymnasium.__version__,
    )
    shown = Path(client.download_artifacts(run_id, "code/stall.py", str(project.parent)))
    assert shown.read_text() == STALL.replace("written-in-the-code", "<hidden>").replace(
        "RENT", "<hidden>"
    )


def test_a_runs_processes_import_the_code_as_it_was(project, monkeypatch):
    def reward_of(reference):
        env = EnvSource(reference).make()
        return env.step(0)[1], Path(inspect.getfile(type(env.unwrapped)))

    run = stored_run()
    edit("stall.py", "bonus = 0", "bonus = 1000")
    Path("costs.py").unlink()
    monkeypatch.setenv(kept_code.INDEX_VARIABLE, str(index_of_copies(run)))
    assert call_in_new_process("Stall", reward_of, "stall.py:Stall") == (9, project / "stall.py")


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("costs.py", "their envs differ"),
        ("prices.csv", "their envs differ"),
        ("rules.py", "that takes 5 seeds"),
        ("unused.py", "differ only in their seeds"),
    ],
)
@pytest.mark.slow
def test_compare_tells_runs_apart_by_their_files(name, verdict, project):
    settings = {"evaluation.baseline": "rules.py:first"}
    first = stored_run(seed=0, **settings)
    edit(name, "1", "2")
    result = rollyard.compare(first.path, stored_run(seed=1, **settings).path)
    assert verdict in result.verdicts[0]
    differing = [[]] if name == "unused.py" else [[f"file.{name}"]] * 2
    assert [list(group.settings) for group in result.groups] == differing


def resumed(run):
    """All that a resume does before it starts Ray. Gives its notices."""
    heard = []
    supervisor = SimpleNamespace(run=run, listen=heard.append, run_to_end=lambda *_, **__: None)
    resuming.resume(supervisor)
    return [event["text"] for event in heard]


def test_a_resume_names_what_changed_and_keeps_both_versions(project, capsys):
    run = stored_run(status="KILLED")
    assert (resumed(run), warnings_about_files(run)) == ([], [])
    edit("costs.py", "1", "2")
    assert rollyard.evaluate(run.path).return_mean == 8
    assert "costs.py changed after this policy was trained" in capsys.readouterr().err
    (notice,) = resumed(run)
    assert notice.startswith("costs.py changed after the run began")
    kept = [(run.path / each / "costs.py").read_text() for each in ("code", "code-2")]
    assert kept == ["RENT = 1", "RENT = 2\n"]
    edit("prices.csv", "10", "11")
    before, during = warnings_about_files(run)
    assert before.startswith("costs.py changed before a resume")
    assert during.startswith("prices.csv changed while this ran")
    edit("stall.py", "Discrete(2)", "Discrete(3)")
    with pytest.raises(InputError, match=r"env has changed.*Discrete\(2\).*Discrete\(3\)"):
        resumed(run)


def test_a_sweep_that_has_scores_resumes_with_its_own_copy(project):
    run = stored_run("seeds", "KILLED")
    journal.append(run.journal_file, TrialRecord("a", "seeds", 0, status="finished").as_event())
    edit("stall.py", "Discrete(2)", "Discrete(3)")
    (notice,) = resumed(run)
    assert "stall.py changed after the sweep began. It goes on with its own copy" in notice
    assert (provenance_of(run).changed, list(run.path.glob("code-*"))) == ([], [])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("store", [None, "sqlite:///team.db", "sqlite:///../shared.db"])
def test_a_copy_uses_its_own_files_and_store_and_leaves_the_original(store, project, monkeypatch):
    uri = tracking_address(store, "runs")
    original = stored_run(status="KILLED", uri=uri)
    follow(original, uri, threading.Event())
    copy = shutil.copytree(project, project.with_name("copy"))
    (copy / "prices.csv").write_text("20")
    before, run = contents(project), RunFolder(copy / original.path.relative_to(project))
    monkeypatch.chdir(project.parent)

    assert rollyard.evaluate(run.path).return_mean == 19
    again = resolve(run.experiment_file).experiment
    assert (again.env, again.storage) == (f"{copy}/stall.py:Stall", f"{copy}/runs")
    update_paths(run)
    assert resumed(run)[0].startswith("prices.csv changed")
    # In a process of its own, as always: MLflow remembers where a run's artifacts were.
    call_in_new_process("Stall", lambda: follow(run, store_of(run), threading.Event()))
    is_shared = store == "sqlite:///../shared.db"
    assert store_of(run) == (uri if is_shared else uri.replace(str(project), str(copy)))
    assert (run.mlflow_ids() != original.mlflow_ids()) == is_shared
    # A shared store keeps the artifacts of an experiment in one place, and gains a new run's.
    after = contents(project)
    assert ({file: after[file] for file in before} if is_shared else after) == before


def test_a_renamed_project_is_evaluated_from_anywhere_also_through_mlflow(project, monkeypatch):
    run = stored_run("tune", **{"search": {"space": {}}})
    run.best_file.write_text(to_yaml(run.experiment()))
    with variables_set({"MLFLOW_TRACKING_URI": store_under("runs")}):
        follow(run, store_under("runs"), threading.Event())
    address, inside = run.manifest()["model_uri"], run.path.relative_to(project)
    renamed = project.rename(project.with_name("renamed"))
    monkeypatch.chdir(renamed.parent)
    assert rollyard.evaluate(renamed / inside).return_mean == 9
    assert (Path.cwd(), rollyard.make_env(renamed / inside).unwrapped.price) == (renamed.parent, 10)
    monkeypatch.chdir(renamed)
    assert (address, rollyard.evaluate(address).return_mean) == ("models:/Stall@winner", 9)
    assert not Path("mlflow.db").exists()
    assert not project.exists()


def test_runs_that_are_copied_without_their_project_still_find_it(project):
    run = stored_run()
    backup = shutil.copytree(project / "runs", project.parent / "backup/runs")
    copy = RunFolder(backup / run.path.relative_to(project / "runs"))
    assert copy.project == project
    copy.record(env="python:Stall")  # as for a class from a script, which names no file
    assert copy.project == project


def test_a_sweeps_env_is_its_winners(project):
    run = stored_run("tune")
    Path("better.csv").write_text("5")
    best = run.experiment().model_copy(update={"env_config": {"table": "better.csv"}})
    run.best_file.write_text(to_yaml(best))
    assert rollyard.make_env(run.path).unwrapped.price == 15


def test_a_result_serves_as_its_run_and_only_hints_that_work_are_given(project):
    result = train_result(run := stored_run())
    assert rollyard.evaluate(result).return_mean == 9
    assert rollyard.compare(result).groups[0].runs == [run.path]
    assert settings_layer({"init_from": result}).values == {"init_from": str(run.path)}
    assert "--video" not in next_steps(run)
    assert resolve("CartPole-v1").experiment.task().check(Plan()).provenance.can_render


def test_a_typo_in_a_stored_experiment_is_named(project):
    run = stored_run(status="KILLED")
    edit(run.experiment_file, "gae_lambda", "gae_lamda")
    with pytest.raises(InputError, match=r"yaml:\d+: unknown key .*Did you mean params.gae_lambda"):
        rollyard.resume(run.path)


def test_an_object_is_trained_as_it_was_passed(project):
    sys.path.append(str(project))
    stall = importlib.import_module("stall")
    assert as_passed(stall.Stall) == (f"{project}/stall.py:Stall", [])
    stall.Stall.bonus, stall.costs.RENT = -5, 2
    for passed in (stall.Stall, lambda: stall.Stall()):
        env, (notice,) = as_passed(passed)
        assert "Stall.bonus, costs.RENT is not" in notice
        assert call_in_new_process("Stall", lambda factory: factory().step(0)[1], env) == 3
    (notice,) = settings_layer({"evaluation": {"baseline": stall.rule}}).notices
    assert re.match(r"evaluation.baseline: Stall.bonus.*is used as it was passed", notice)


@pytest.mark.parametrize(
    "make", [pd.Series, np.array, lambda prices: SimpleNamespace(prices=prices), tuple]
)
def test_a_change_inside_any_usual_container_shows(make):
    one, same, other = (type("Shop", (), {"prices": make([1, last])}) for last in (2, 2, 3))
    assert fingerprint(one) == fingerprint(same) != fingerprint(other)


def test_a_folder_that_the_settings_name_is_watched_and_a_log_splits_no_group(project):
    (outside := project.parent / "data").mkdir()
    (outside / "extra.csv").write_text("1")
    edit("stall.py", "password=None):", "password=None, folder=None, log=None):")
    edit("stall.py", '.write("made")', '.write(open(f"{folder}/extra.csv").read())')
    runs, settings = [], {"env_config.folder": "../data", "env_config.log": "unused.txt"}
    for seed in range(2):
        Path("unused.txt").write_text(f"before {seed}")
        runs.append(run := stored_run(seed=seed, **settings))
        Path("unused.txt").write_text("an episode")
        assert warnings_about_files(run)[0].startswith("unused.txt changed while this ran")
    assert str(outside / "extra.csv") in provenance_of(run).env_files
    assert len(rollyard.compare(*(run.path for run in runs)).groups) == 1
