import subprocess

import pytest

from tests.e2e.command import Command

# Each stage of a sweep starts its actors anew, and each actor spends seconds on its imports.
ONE_ACTOR = "search.parallel=1"
HOSTILE = "=<b>odd</b>"
SWEEP = f"""
name: "dial {HOSTILE}"
env: tests.sweep_envs:Risky
env_config: {{fate: lives, bonus: 0, table: scale.csv, diary: diary, api_key: my-own-key-123}}
steps: 2560
params: {{lr: 1e-8, num_envs: 4, rollout_steps: 32, epochs: 4}}
evaluation: {{episodes: 10, periodic_episodes: 4}}
storage: results
search:
  method: grid
  prune: off
  finalists: 1
  finalist_seeds: 2
  confirm_seeds: 5
  space:
    params.lr: {{choice: [1e-8, 1e-2]}}
    env_config.bonus: {{choice: [0, 100]}}
    env_config.fate: {{choice: [lives, "{HOSTILE}"]}}
"""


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
    options = {"cwd": project, "variables": variables, "sockets": True}
    return Command("train", "CartPole-v1", "--json", **options).finish()


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """`rollyard tune`, finished. It starts from a learning rate that learns nothing."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "scale.csv").write_text("2")
    (folder / "sweep.yaml").write_text(SWEEP)
    variables = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "8")
    options = {"cwd": folder, "variables": variables, "sockets": True}
    return Command("tune", "sweep.yaml", "--json", **options).finish()
