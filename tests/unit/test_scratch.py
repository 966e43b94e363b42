"""What a killed process leaves in the temporary folder goes, and nothing else does."""

import platform
import signal
import subprocess
import sys
import tempfile

import pytest

from rollyard.core.scratch import Scratch
from tests.trials import finish, trial_of

KILLED = """
import os, signal
from rollyard.core.scratch import Scratch

with Scratch() as folder:
    (folder / "buffer").write_bytes(bytes(1000))
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def abandoned(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", KILLED], check=False).returncode == -signal.SIGKILL
    (file,) = tmp_path.glob("*/buffer")
    return file


def test_the_next_trial_removes_it(abandoned, tmp_path):
    finish(trial_of("FrozenLake-v1", algorithm="q_learning", steps=100))
    assert list(tmp_path.iterdir()) == []


def test_folders_in_use_and_those_of_others_stay(abandoned, tmp_path, monkeypatch):
    (other := tmp_path / "rollyard-notes").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(platform, "node", lambda: "another machine")
        Scratch().close()
    assert abandoned.is_file()
    with Scratch() as first, Scratch() as second:
        assert (first.is_dir(), second.is_dir(), abandoned.exists()) == (True, True, False)
    assert list(tmp_path.iterdir()) == [other]
