"""What the real command shows and stores: no secret, and every notice."""

import json

import mlflow
import pytest

from rollyard.storage.journal import notices_in
from tests.e2e.command import Command, newest_run

pytestmark = pytest.mark.slow

FEED = """
import os

from tests.orders import Cycles

print("importing with", os.environ["BROKER_API_KEY"])


class Feed(Cycles):
    def __init__(self, address):
        super().__init__()
        os.write(2, f"connecting to {address}\\n".encode())
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 600 and os.path.exists("outage"):
            raise PermissionError(f"the broker rejects {os.environ['BROKER_API_KEY']}")
        return super().step(action)
"""
KEY, PASSWORD = "k7f3-9921-zzqa", "tr0ub4dor"


def test_a_run_hides_the_secrets_of_variables_and_keeps_its_notices(tmp_path):
    def finished(*arguments, status=0):
        command = Command(*arguments, cwd=tmp_path, variables={"BROKER_API_KEY": KEY})
        command.finish(status)
        assert KEY not in command.stdout + command.stderr
        assert PASSWORD not in command.stdout + command.stderr
        return command

    (tmp_path / "feed.py").write_text(FEED)
    (tmp_path / "outage").touch()
    address = f"env_config.address=postgresql://feed:{PASSWORD}@db/prices"
    settings = "steps=4096", "params.num_envs=2", "params.rollout_steps=64", "policy.memory_size=8"
    failed = finished("train", "feed.py:Feed", address, *settings, status=1)
    assert "connecting to postgresql://db/prices" in failed.stderr
    assert "the broker rejects <hidden>" in failed.stderr

    (tmp_path / "outage").unlink()
    printed = json.loads(finished("resume", "steps=4224", "--json").stdout)
    run = newest_run(tmp_path)
    stored = mlflow.MlflowClient(printed["tracking_uri"]).get_run(printed["mlflow_run_id"])
    assert printed["notices"] == notices_in(run.events())
    for text in ("memory_size does nothing", "a cycle of 40 episodes", "now follows the new one"):
        assert text in " ".join(printed["notices"])
        assert text in run.report_file.read_text()
        assert text in stored.data.tags["notices"]
    files = (file for file in (tmp_path / "runs").rglob("*") if file.is_file())
    assert [file.name for file in files if KEY.encode() in file.read_bytes()] == []
