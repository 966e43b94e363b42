"""Commands that are cut short in every way, and resumed."""

import signal
from pathlib import Path

import mlflow
import pytest

import rollyard
from rollyard.storage.run_folder import RunFolder, runs_under
from tests.e2e.command import Command, assert_one_curve, curve, newest_run, runs_of_sweep, wait_for
from tests.e2e.conftest import ONE_ACTOR, SWEEP
from tests.trials import train

pytestmark = pytest.mark.slow


def client_of(run):
    return mlflow.MlflowClient(run.manifest()["tracking_uri"])


def status_of(run):
    return client_of(run).get_run(run.mlflow_ids()["run_id"]).info.status


def cut_short(command, sent, condition):
    wait_for(lambda: condition() or command.process.poll() is not None, "the moment")
    command.observe()
    command.process.send_signal(sent)
    command.finish(-9 if sent == signal.SIGKILL else 128 + sent)
    assert "Traceback" not in command.stderr
    if sent != signal.SIGKILL:
        assert "To go on from here: rollyard resume" in command.stderr
        assert command.survivors() == []


def kill_everything(command, condition):
    """As a power cut would."""
    wait_for(condition, "the moment")
    for process in [command.process, *command.process.children(recursive=True)]:
        process.kill()
    command.finish(-9)


def test_a_run_survives_each_signal_and_a_torn_checkpoint_with_its_curve_unchanged(tmp_path):
    # Long enough to be still going when MLflow has started, which training does not wait for.
    whole, _ = train("CartPole-v1", steps=2_048_000, evaluation={"every": 40_960})
    command = Command(
        "train", "CartPole-v1", "steps=2048000", "evaluation.every=40960", cwd=tmp_path
    )
    run = newest_run(tmp_path)

    def has_saved(count):
        return lambda: run.checkpoints.next_number > count and run.mlflow_ids()

    wait_for(has_saved(1), "a checkpoint")
    with pytest.raises(rollyard.InputError, match="is still running"):
        rollyard.resume(run.path)
    (trial,) = (each for each in command.process.children() if "local_trial" in str(each.cmdline()))
    trial.kill()
    cut_short(command, signal.SIGINT, has_saved(run.checkpoints.next_number + 1))
    assert "restarts from its last checkpoint (restart 1 of 3)" in command.stderr
    assert status_of(run) == "KILLED"
    assert rollyard.evaluate(run.path, episodes=3).return_mean > 100

    orphaned = Command("resume", cwd=tmp_path)
    cut_short(orphaned, signal.SIGKILL, has_saved(run.checkpoints.next_number + 1))
    command = Command("resume", run.path, cwd="/")  # at once, while the orphans wind down
    kill_everything(command, has_saved(run.checkpoints.next_number + 2))
    assert orphaned.survivors() == []
    assert status_of(run) == "RUNNING"
    assert [event["status"] for event in run.events() if event["kind"] == "end"] == ["KILLED"] * 2

    newest = run.checkpoints.files[-1]
    newest.write_bytes(newest.read_bytes()[:-500])
    resumed = Command("resume", "--json", cwd=tmp_path).finish()
    assert f"goes on from the one before: {newest.name} is damaged" in resumed.stderr
    assert resumed.json()["env_steps"] == 2_048_000
    for name in (
        "train/return_mean",
        "update/policy_loss",
        "eval/return_mean",
        "final/return_mean",
    ):
        assert curve(run.path, name) == curve(whole.run_dir, name)
    weights = "policy/weights.safetensors"
    assert (run.path / weights).read_bytes() == (whole.run_dir / weights).read_bytes()

    client, ids = client_of(run), run.mlflow_ids()
    (stored,) = client.search_runs([ids["experiment_id"]])
    assert (stored.info.status, stored.info.run_id) == ("FINISHED", resumed.json()["mlflow_run_id"])
    assert_one_curve(client, ids["run_id"], run, range(20_480, 2_048_001, 20_480))
    (model,) = client.search_logged_models([ids["experiment_id"]])
    logged = Path(model.artifact_location.removeprefix("file://"), "weights.safetensors")
    assert logged.read_bytes() == (run.path / weights).read_bytes()


def test_a_sweep_is_resumed_in_each_of_its_stages(tuned, tmp_path):
    (tmp_path / "scale.csv").write_text("2")
    (tmp_path / "sweep.yaml").write_text(SWEEP)
    command = Command("tune", "sweep.yaml", ONE_ACTOR, cwd=tmp_path)
    (run,) = wait_for(lambda: runs_under(tmp_path / "results"), "the folder")

    def ended(stage):
        return [each for each in run.trial_records() if each.stage == stage and each.has_ended]

    kill_everything(command, lambda: len(ended("search")) >= 3 and run.mlflow_ids())
    done = {each.name: run.trial(each.name).journal_file.read_bytes() for each in ended("search")}
    for stage, sent in (("choose", signal.SIGTERM), ("confirm", signal.SIGINT)):
        cut_short(Command("resume", run.path, cwd="/"), sent, lambda stage=stage: ended(stage))
        stored = runs_of_sweep(client_of(run), run.mlflow_ids()["run_id"])
        assert status_of(run) == "KILLED"
        assert "RUNNING" not in {each.info.status for each in stored.values()}
    result, expected = (
        Command("resume", "results", "--json", cwd=tmp_path).finish().json(),
        tuned.json(),
    )

    for key in ("trials", "trials_failed", "best_settings", "verdict"):
        assert result[key] == expected[key]
    assert all(run.trial(name).journal_file.read_bytes() == was for name, was in done.items())
    client = client_of(run)
    after = runs_of_sweep(client, result["mlflow_run_id"])
    records = {each.name: each for each in RunFolder(Path(expected["run_dir"])).trial_records()}
    assert {each.name for each in run.trial_records()} == after.keys()
    assert len(after) == len(records)
    assert all(after[name].info.run_id == each.info.run_id for name, each in stored.items())
    for record in run.trial_records():
        each, trial = after[record.name], run.trial(record.name)
        assert each.info.run_id == trial.mlflow_ids()["run_id"]
        assert each.info.status == record.status.upper()
        if record.status == "finished":
            assert_one_curve(client, each.info.run_id, trial, range(128, 2561, 128))

    journal = run.journal_file.read_bytes()
    again = Command("resume", run.path, "--json", cwd=tmp_path).finish()
    assert "has already finished" in again.stderr
    assert (again.json(), run.journal_file.read_bytes()) == (result, journal)
    assert not any("launch.driver" in line for line, _ in again.started.values())
    assert len(client.search_model_versions()) == 1
