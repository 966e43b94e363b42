import subprocess

import pytest

from tests.e2e.command import Command


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A user's folder: a git repository with an `envs` of its own."""
    folder = tmp_path_factory.mktemp("user") / "my project"
    (folder / "envs").mkdir(parents=True)
    (folder / "envs/__init__.py").write_text("raise RuntimeError('not for Rollyard to import')")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="session")
def cart_pole(project, home):
    """`rollyard train CartPole-v1`, finished."""
    # Other spellings of "off", so that what the processes are given is seen to be the command's
    # doing, and yet nothing would be contacted if it failed to give it.
    variables = {
        "HOME": str(home),
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "MLFLOW_DISABLE_TELEMETRY": "TRUE",
    }
    return Command("train", "CartPole-v1", "--json", cwd=project, variables=variables).finish()
