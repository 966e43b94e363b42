"""The guide to daily work, the example notebook and `--debug`, as a user runs them."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import nbclient
import nbformat
import pandas as pd
import pytest

import rollyard
from rollyard.api.scores import public_score
from rollyard.storage.run_folder import runs_under
from tests.e2e.command import PATIENCE, ROLLYARD, ROOT, Command, curve

pytestmark = pytest.mark.slow


def test_the_guide_works_as_written(tmp_path):
    for name in ("envs/battery.py", "tuning/battery.yaml"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(ROOT / name, tmp_path / name)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "no_proxy": "127.0.0.1", "PYTHONPATH": ""}
    page, printed = (ROOT / "docs/daily-work.md").read_text(), []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "sh":
            shell = Command("-ec", block, cwd=tmp_path, program=["sh"], variables=variables)
            printed.append(shell.finish().stdout)
        else:
            (tmp_path / block.split()[1]).write_text(block)
    started, plain, _, tuned, longer, staged, tracked, imported, served = printed
    (plain_run,), (sweep,) = (runs_under(tmp_path / "runs" / n) for n in ("plain", "limited"))

    assert "ready to train" in started
    assert "trained for, but is worse than that in the scenario next_year" in plain
    episodes, steps = (pd.read_csv(tmp_path / name) for name in ("episodes.csv", "steps.csv"))
    assert list(steps.groupby("episode")["info.wear"].sum()) == list(episodes["info.wear"][:10])
    assert 4 < episodes["info.wear"][:10].mean() < 5
    summer = pd.read_csv(tmp_path / "summer.csv")
    assert (summer["info.price"][:10] != episodes["info.price"][:10]).all()

    assert "Best     wear_cost=50" in tuned
    assert "Scenario next_year: info.profit" in tuned
    assert "In the scenario next_year" in sweep.report_file.read_text()

    assert int(re.search(r"Trained  (\S+) steps", longer)[1].replace(",", "")) > 40_000
    client = mlflow.MlflowClient(plain_run.manifest()["tracking_uri"])
    stored = client.get_run(plain_run.mlflow_ids()["run_id"])
    assert (stored.data.tags["idea"], stored.data.tags["resumed.steps"]) == ("first", "100000")
    held_out = plain_run.score().scenarios["next_year"].return_mean
    assert stored.data.metrics["scenario/next_year/return_mean"] == held_out
    assert "report.html" in [each.path for each in client.list_artifacts(stored.info.run_id)]

    assert "Training ended in stage" not in staged
    assert re.search(r"runs/limited/\S+ +tune +finished .* keep=yes", tracked)
    assert list(rollyard.runs(tmp_path / "runs")["name"]) == ["plain", "limited"]
    assert "Score" in imported
    assert json.loads(served.splitlines()[-1]) == {"action": -1}


def test_the_example_notebook_runs_and_its_result_shows_the_score_and_the_curve(tmp_path):
    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=PATIENCE)
    shown = [
        output["data"]["text/html"]
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output["output_type"] == "execute_result"
    ]
    assert len(shown) == 5
    (run,) = runs_under(tmp_path / "runs")
    score = rollyard.evaluate(run.path)  # here, where none of its classes is defined
    assert score == public_score(run.score())
    assert score.lead_over_baseline_ci95[0] > 0
    assert f"Score {score.return_mean:.4g}" in shown[0]
    assert '<img class="curve"' in html.unescape(shown[0])
    assert curve(run.path, "custom/threshold")[-1][1] == pytest.approx(3, abs=0.7)


STOPPING = """
import os
from tests.market import Market

class Stopping(Market):
    def step(self, action):
        self.total = getattr(self, "total", 0) + 1
        if self.total == 200 and os.path.exists("runs"):  # in training, and not in the check
            breakpoint()
        return super().step(action)
"""


def test_with_debug_a_breakpoint_in_the_env_stops_in_the_commands_own_process(tmp_path):
    (tmp_path / "stopping.py").write_text(STOPPING)
    settings = "steps=256", "params.num_envs=1", "evaluation={episodes: 2, every: 256}"
    done = subprocess.run(
        [ROLLYARD, "train", "stopping.py:Stopping", *settings, "--debug", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path)},
        input="p ('seen', self.total, __import__('os').getppid())\nc\n",
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert f"('seen', 200, {os.getpid()})" in done.stderr
    result = json.loads(done.stdout)
    stored = mlflow.MlflowClient(result["tracking_uri"]).get_run(result["mlflow_run_id"])
    assert (result["env_steps"], stored.info.status) == (256, "FINISHED")
    assert not list(tmp_path.glob("*ray*"))
