"""Compiling and tracking where no cache folder can be written to."""

import os
import subprocess
import sys

from rollyard import kernels
from rollyard.tracking import mlflow_store

ENV = """
import numba
from gymnasium import spaces
from rollyard import CompiledEnv

@numba.njit(cache=True)
def reset(state, parameters, rng, observation):
    state[0] = 3

def step(state, action, parameters, rng, observation):
    return state[0] + action[0], True

both = {"observation_space": spaces.Box(0, 1, (1,)), "action_space": spaces.Discrete(5)}
env = CompiledEnv(**both, state_size=1, reset=reset, step=step)
env.reset()
print(env.step(4)[1])
"""


def test_an_env_compiles_where_neither_its_folder_nor_the_home_takes_a_cache(tmp_path):
    # Even root can make no folder where a file is.
    (blocked := tmp_path / "__pycache__").touch()
    (tmp_path / "env.py").write_text(ENV)
    (temporary := tmp_path / "tmp").mkdir()
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    variables = os.environ | places | {"TMPDIR": str(temporary)}
    assert subprocess.check_output([sys.executable, tmp_path / "env.py"], env=variables) == b"7.0\n"
    (folder,) = temporary.iterdir()
    assert (folder.stat().st_mode & 0o777, len(list(folder.rglob("*.nbi")))) == (0o700, 2)


def test_a_temporary_folder_that_others_can_write_to_holds_no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    usual = kernels._private_folder.__wrapped__()
    assert kernels._private_folder.__wrapped__() == usual
    usual.chmod(0o777)
    other = kernels._private_folder.__wrapped__()
    assert (other != usual, other.stat().st_mode & 0o777) == (True, 0o700)


def test_a_new_store_opens_without_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(mlflow_store, "cache_folder", lambda: tmp_path / ("x" * 300))
    client = mlflow_store.open_client(f"sqlite:///{tmp_path}/mlflow.db")
    assert client.get_experiment(client.create_experiment("first")).name == "first"
