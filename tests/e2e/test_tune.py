import contextlib
import os
import pkgutil
import pty
import signal
import subprocess
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import rollyard
from rollyard.cluster.unused_parts import UNUSED_PARTS
from rollyard.config.loading import resolve
from rollyard.core.variables import RAY_NO_TELEMETRY
from rollyard.storage.run_folder import RunFolder
from tests.e2e.command import ROLLYARD, Command, curve, is_loopback, newest_run
from tests.e2e.conftest import HOSTILE
from tests.known_envs import Dial
from tests.sweep_envs import read_diary

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tuned):
    return RunFolder(Path(tuned.json()["run_dir"]))


def children(client, parent):
    experiment = client.get_run(parent).info.experiment_id
    return client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent}'")


def test_the_result_is_the_confirmation_on_seeds_that_nothing_else_saw(tuned, run):
    result, records = tuned.json(), run.trial_records()
    confirmation = result["confirmation"]
    assert (result["trials"], result["trials_failed"]) == (8, 4)
    assert (confirmation["verdict"], confirmation["probability_of_improvement"]) == ("better", 1)
    assert "Tuning helped" in tuned.stderr
    search, choose, confirm = (
        {record.seed for record in records if record.stage == stage}
        for stage in ("search", "choose", "confirm")
    )
    assert (len(search), len(choose), len(confirm), len(search | choose | confirm)) == (1, 2, 5, 8)
    for side in ("best", "baseline"):
        found = confirmation[side]
        assert (found["seeds"], set(map(int, found["scores"]))) == (5, confirm)
        assert found["iqm"] == pytest.approx(sum(sorted(found["scores"].values())[1:4]) / 3)
        assert found["ci95"][0] < found["iqm"] < found["ci95"][1]
    # The middle of the dial misses by 2 on average, ten times, at the scale in the relative file.
    assert confirmation["baseline"]["iqm"] == pytest.approx(-40, abs=4)


def test_an_easier_env_gains_nothing_and_failures_rank_last(run):
    table = pd.read_csv(run.table_file)
    assert list(table["status"]) == ["finished"] * 4 + ["failed"] * 4
    assert list(table["params.lr"][:4]) == [1e-2, 1e-2, 1e-8, 1e-8]
    assert table["search_score"].max() < 0
    assert set(table["env_config.fate"][4:]) == {f"'{HOSTILE}"}
    assert all("nan" in error for error in table["error"][4:])
    assert set(table["device"]) == {"cpu"}


def test_the_best_file_and_the_policy_give_the_confirmed_score(tuned, run):
    best = resolve(tuned.json()["best_experiment"]).experiment
    assert (best.params.lr, best.search, best.evaluation.env_config["bonus"]) == (1e-2, None, 0)
    with contextlib.chdir(run.path.parents[2]):
        score = rollyard.evaluate(run.path, env=run.best_file)
    assert score.return_mean == tuned.json()["confirmation"]["best"]["scores"][str(best.seed)]


def test_actors_are_reused_within_their_threads_and_nothing_is_left(tuned, run):
    diary, cores = read_diary(run.path.parents[2] / "diary"), len(os.sched_getaffinity(0))
    assert {entry["threads"] for entry in diary} == {1}
    assert len({entry["pid"] for entry in diary}) <= 3 * cores + 1  # each stage's, and the video's
    assert f"{cores} at a time" in tuned.stderr
    assert tuned.survivors() == []
    assert all(map(is_loopback, tuned.listening | tuned.peers))
    assert not run.checkpoints.folder.exists()


def test_rays_processes_are_told_to_contact_nothing(tuned):
    assert len(tuned.listening) >= 5
    assert "Started a local Ray instance" in Path(tuned.json()["run_dir"], "run.log").read_text()
    for name in ("gcs_server", "raylet/raylet", "log_monitor.py"):
        lines = {process: line.split()[:3] for process, (line, _) in tuned.started.items()}
        (process,) = (process for process, line in lines.items() if name in " ".join(line))
        assert RAY_NO_TELEMETRY.items() <= tuned.started[process][1].items()
        assert process in tuned.bootstrapped


def test_the_parts_of_ray_that_a_run_has_no_use_for_are_skipped(tuned):
    assert all(callable(pkgutil.resolve_name(name)) for name in UNUSED_PARTS)
    scripts = {Path(word).name for line, _ in tuned.started.values() for word in line.split()[:3]}
    assert scripts & {"log_monitor.py", "monitor.py", "dashboard.py"} == {"log_monitor.py"}


def test_mlflow_has_a_run_for_each_trial_and_the_winner_in_its_registry(tuned, run, monkeypatch):
    result = tuned.json()
    client = mlflow.MlflowClient(result["tracking_uri"], result["tracking_uri"])
    parent = client.get_run(result["mlflow_run_id"])
    assert parent.data.metrics["confirm/best_iqm"] == result["confirmation"]["best"]["iqm"]
    trials = children(client, parent.info.run_id)
    trials.sort(key=lambda trial: trial.data.metrics["search/rank"])
    assert [trial.info.status for trial in trials] == ["FINISHED"] * 4 + ["FAILED"] * 4
    assert all(trial.info.run_name.startswith("failed: ") for trial in trials[4:])
    assert "lr=0.01" in trials[0].info.run_name
    assert trials[0].data.params["params.lr"] == "0.01"
    history = client.get_metric_history(trials[0].info.run_id, "train/return_mean")
    assert sorted((at.step, at.value) for at in history) == curve(trials[0].data.tags["run_dir"])
    stages = [each.data.tags["stage"] for each in children(client, trials[0].info.run_id)]
    assert sorted(stages) == ["choose"] * 2 + ["confirm"] * 5

    monkeypatch.setenv("MLFLOW_TRACKING_URI", result["tracking_uri"])
    registered, exported = map(rollyard.load_policy, (result["model_uri"], result["policy_dir"]))
    assert registered.act([1000.5]) == exported.act([1000.5])
    storage = run.path.parents[1]
    shared = [storage / "mlflow.db", run.report_file, run.table_file, run.log_file]
    shared += [file for file in (storage / "mlartifacts").rglob("*") if file.is_file()]
    assert not any(b"my-own-key" in file.read_bytes() for file in shared)


def test_from_python_a_population_is_one_run_a_trial_with_its_changes_as_metrics(tmp_path):
    search = {"method": "pbt", "trials": 2, "finalist_seeds": 0, "confirm_seeds": 0}
    sweep = rollyard.tune(
        lambda: Dial(),
        steps=4096,
        params={"lr": 1e-9, "rollout_steps": 32},
        evaluation={"every": 2048, "episodes": 4},
        search=search | {"space": {"params.lr": {"log_uniform": [3e-3, 1e-2]}}},
        storage=tmp_path,
    )
    assert (sweep.confirmation, sweep.verdict[:10]) == (None, "No verdict")
    assert sorted(sweep.trials["trial"]) == [0, 1]
    assert sweep.trials["params.lr"].min() >= 3e-3
    client = mlflow.MlflowClient(sweep.tracking_uri)
    start, _ = sorted(children(client, sweep.mlflow_run_id), key=lambda run: run.info.run_name)
    assert start.data.params["params.lr"] == "1e-09"
    history = client.get_metric_history(start.info.run_id, "pbt/params.lr")
    assert [at.value > 1e-9 for at in sorted(history, key=lambda at: at.step)] == [0] * 4 + [1] * 4


def test_several_seeds_are_one_command_and_can_be_compared(run, tmp_path):
    arguments = ["tests.known_envs:Dial", "steps=512", "seed=7", "evaluation.episodes=4"]
    result = Command("train", *arguments, "--seeds", 3, "--json", cwd=tmp_path).finish().json()
    scores = result["estimate"]["scores"]
    assert (list(scores), len(set(scores.values()))) == (["7", "8", "9"], 3)
    assert rollyard.evaluate(result["runs"][1]).return_mean == scores["8"]
    groups = rollyard.compare(result["run_dir"], run.path).groups
    assert [group.estimate.seeds for group in groups] == [3, 5]
    assert groups[0].estimate.iqm == result["estimate"]["iqm"]


def test_an_interrupted_sweep_shows_a_live_table_and_keeps_what_it_has(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [ROLLYARD, "tune", "CartPole-v1", "steps=1e9", "evaluation.every=2e4"]
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=theirs, env=variables) as process:
        os.close(theirs)
        screen = b""
        try:
            while b"40,960" not in screen:
                screen += os.read(ours, 4096)
        finally:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(OSError):
                while os.read(ours, 4096):
                    pass
            os.close(ours)
    assert process.returncode == 143
    assert all(word in screen for word in (b"rank", b"start", b"running", b"gae_lambda"))
    run = newest_run(tmp_path)
    assert set(pd.read_csv(run.table_file)["status"]) == {"stopped"}
    assert resolve(run.best_file).experiment.steps == 10**9
    assert rollyard.load_policy(run.path).env_steps > 0
    client = mlflow.MlflowClient(run.manifest()["tracking_uri"])
    stored = client.search_runs([run.mlflow_ids()["experiment_id"]])
    assert {each.info.status for each in stored} == {"KILLED"}


@pytest.mark.parametrize(
    ("override", "says"),
    [
        (f"resources.env_runners={len(os.sched_getaffinity(0))}", "Available: "),
        ("search.space.env_config.lenght={choice: [1]}", "takes no such argument"),
    ],
)
def test_what_cannot_run_exits_2_before_anything_starts(override, says, tmp_path):
    settings = "tests.known_envs:Counter", "params.num_envs=1024", override
    assert says in Command("tune", *settings, cwd=tmp_path).finish(2).stderr
    assert list(tmp_path.iterdir()) == []
