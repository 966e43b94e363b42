"""Rollyard as installed outside the checkout. Its dependencies are borrowed from this Python."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.e2e.command import ROOT, Command

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains_beside_a_users_own_envs(origin, project, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, ROOT], check=True)
        (source,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [python, *pip[1:], "install", *offline, "--ignore-installed", source], check=True
    )
    assert {path.name.partition("-")[0] for path in packages.iterdir() if path.is_dir()} == {
        "rollyard"
    }

    installed, source = (
        {path.relative_to(root) for path in root.rglob("*.*") if "__pycache__" not in path.parts}
        for root in (packages / "rollyard", ROOT / "pipeline/rollyard")
    )
    options = {"cwd": project, "program": [python.with_name("rollyard")]}
    options["variables"] = {"PYTHONPATH": ""}
    if origin == "git":  # which has only what is committed
        assert "ready to train" in Command("check", "CartPole-v1", **options).finish().stdout
        return
    assert installed == source
    settings = "algorithm=q_learning", "steps=2e5", f"storage={tmp_path / 'runs'}"
    command = Command("train", "FrozenLake-v1", *settings, "--json", **options).finish()
    assert command.json()["eval_return_mean"] > 0.5
    assert list(packages.glob("rollyard/algorithms/tabular/__pycache__/*.nbi"))
