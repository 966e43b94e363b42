import contextlib
import json
import subprocess
import sys
import time

import psutil
import pytest

from rollyard.environment.child_process import ChildProcess

MODULE = """
import json, os, subprocess, sys, time
from pathlib import Path
from rollyard.environment.child_process import ChildProcess

def main(argument, parent_gone):
    job, file = argument
    if job == "parent":
        ChildProcess(__name__, ["hang", file])
        time.sleep(60)
    simulator = subprocess.Popen(["sleep", "60"]).pid if job == "wind down" else None
    facts = {"pid": os.getpid(), "simulator": simulator, "path": os.environ.get("PYTHONPATH")}
    Path(f"{file}.draft").write_text(json.dumps(facts))
    Path(f"{file}.draft").replace(file)
    if job == "hang":
        time.sleep(60)
    if job == "wind down":
        parent_gone.wait()
        print("dismissed")
        return 3
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The module is on this process's import path alone."""
    (tmp_path / "child_module.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def start(job, **options):
        file = tmp_path / "facts.json"
        child = ChildProcess("child_module", [job, str(file)], **options)
        wait_until(file.exists)
        return child, json.loads(file.read_text())

    return start


def test_a_child_has_the_import_path_and_passes_none_on(start):
    child, facts = start("return")
    assert (child.wait(30), facts["path"]) == (None, None)


def test_a_child_that_hangs_ends_when_its_parent_is_killed(start):
    parent, facts = start("parent")
    assert not has_ended(facts["pid"])
    assert (parent.wait(0), parent.was_killed) == ("exit status -9", True)
    wait_until(lambda: has_ended(facts["pid"]))


def test_a_dismissed_child_says_why_it_failed_and_leaves_no_process(start):
    child, facts = start("wind down", is_detached=True, stdout=subprocess.PIPE)
    assert child.running
    child.dismiss()
    assert (child.wait(30), child.exit_status) == ("dismissed", 3)
    wait_until(lambda: has_ended(facts["simulator"]))
