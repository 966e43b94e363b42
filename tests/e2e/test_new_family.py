"""The toy of tests/toy.py, which no product file names, through the real commands."""

import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

import mlflow
import psutil
import pytest

import rollyard
from rollyard.core.errors import InputError
from tests import toy
from tests.e2e.command import ROOT, Command, curve, newest_run
from tests.e2e.conftest import ONE_ACTOR

pytestmark = pytest.mark.slow

GIB = 2**30
EXPERIMENT = f"""
algorithm: descent
dataset: number.txt
steps: 4
params: {{ballast_bytes: {GIB}}}
"""
USE = """
import json, sys, rollyard
policy, score = rollyard.load_policy(sys.argv[1]), rollyard.evaluate(sys.argv[1])
print(json.dumps([type(policy).__name__, policy.act(None), score.return_mean]))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command to its end, and notes the most memory that each of its processes held."""
    (package := tmp_path / "site/toy-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (package / "entry_points.txt").write_text(toy.ENTRY_POINTS)
    (tmp_path / "number.txt").write_text("16")
    (tmp_path / "toy.yaml").write_text(EXPERIMENT)

    def run(*arguments, status=0, **options):
        variables = {"PYTHONPATH": f"{ROOT}:{package.parent}"}
        command = Command(*arguments, cwd=tmp_path, variables=variables, **options)
        command.peaks = {}
        while command.process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                for process in (command.process, *command.process.children(recursive=True)):
                    found = re.search(
                        r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
                    )
                    command.peaks[process.pid, " ".join(process.cmdline())] = 1024 * int(found[1])
            with contextlib.suppress(psutil.TimeoutExpired):
                command.process.wait(0.25)
        return command.finish(status)

    yield run
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)  # pytest would keep its gigabytes


def assert_no_process_held_a_checkpoint(command, recorder):
    # Between fork and exec, a child has its parent's command line too.
    assert max(peak for (_, line), peak in command.peaks.items() if recorder in line) < GIB / 2
    assert max(command.peaks.values()) < GIB


def test_it_is_trained_resumed_evaluated_and_loaded(run, tmp_path):
    failed = run("train", "toy.yaml", "evaluation.every=2", "params.fails_at=3", status=1)
    assert "The power went." in failed.stderr
    stored = newest_run(tmp_path)
    assert [file.stat().st_size > GIB for file in stored.checkpoints.files] == [True]

    resumed = run("resume", "--json")
    result = resumed.json()
    assert curve(stored.path) == [(1, -8), (2, -4), (3, -2), (4, -1)]
    assert (result["eval_return_mean"], result["random_return_mean"]) == (-1, -16)
    for command in (failed, resumed):
        assert_no_process_held_a_checkpoint(command, "launch.local_trial")
    logged = mlflow.MlflowClient(result["tracking_uri"]).get_run(result["mlflow_run_id"])
    assert (logged.info.status, logged.data.metrics["final/return_mean"]) == ("FINISHED", -1)

    assert run("evaluate", stored.path, "--json").json()["return_mean"] == -1
    used = run("-c", USE, stored.policy_dir, program=[sys.executable])
    assert json.loads(used.stdout) == ["Guess", 15, -1]
    with pytest.raises(InputError, match="of the kind 'guess', which is not known here"):
        rollyard.load_policy(stored.path)


def test_it_is_checked_and_tuned(run):
    assert run("check", "toy.yaml").stdout.split() == ["Result", "ready", "to", "train"]
    assert "descent has no use for env" in run("check", "toy.yaml", "env=A", status=2).stderr
    search = (
        "{method: grid, space: {params.lr: {choice: [1]}}, finalist_seeds: 0, confirm_seeds: 0}"
    )
    tuned = run("tune", "toy.yaml", f"search={search}", ONE_ACTOR, "--json")
    result = tuned.json()
    assert (result["trials"], result["best_settings"]) == (2, {"params.lr": 1})
    assert result["model_uri"] == "models:/descent@winner"
    assert "this task has nothing to render" in Path(result["report"]).read_text()
    assert_no_process_held_a_checkpoint(tuned, "launch.driver")
