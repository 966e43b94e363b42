"""Listing, tagging and deleting runs, with a real MLflow store."""

import json
import shutil
import threading

import pytest
from typer.testing import CliRunner

import rollyard
from rollyard import InputError
from rollyard.api import managing
from rollyard.cli.app import app
from rollyard.storage import journal
from rollyard.storage.ownership import owned
from rollyard.storage.run_folder import RunFolder
from rollyard.tracking.addresses import store_under
from rollyard.tracking.mlflow_store import open_client
from rollyard.tracking.writer import follow
from tests.trials import experiment_of

FINISHED = {"kind": "end", "status": "FINISHED", "result": {"score": {"return_mean": 7.5}}}


def stored(storage, *events, **settings):
    experiment = experiment_of("CartPole-v1", storage=str(storage), **settings)
    run = RunFolder.create(experiment, store_under(storage))
    points = [{"kind": "metrics", "step": 10 * n, "values": {"a": n}} for n in (1, 2)]
    journal.append(run.journal_file, *points, *events)
    return run


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("project") / "runs"


@pytest.fixture
def tracked(storage):
    run = stored(storage, FINISHED, tags={"data": 2024, "idea": "wider"})
    follow(run, store_under(storage), threading.Event())
    return run, open_client(store_under(storage)), run.mlflow_ids()["run_id"]


def never_asked(reason):
    raise AssertionError(reason)


def test_runs_are_listed_with_their_status_and_a_damaged_one_hides_none(tmp_path):
    killed = {"kind": "end", "status": "KILLED"}
    stored(tmp_path, killed, {"kind": "resumed"}, FINISHED, name="a: b\n#", tags={"x": "1"}, seed=3)
    stored(tmp_path, {"kind": "end", "status": "FAILED"}, algorithm="dqn")
    stored(tmp_path, FINISHED, {"kind": "resumed"})
    live = stored(tmp_path)
    stored(tmp_path).manifest_file.write_text("{")
    with owned(live.path):
        rows = json.loads(CliRunner().invoke(app, ["runs", str(tmp_path), "--json"]).stdout)["runs"]
    statuses = ["damaged", "finished", "failed", "stopped", "running"]
    assert [row["status"] for row in rows] == statuses
    expected = {
        "name": "a: b\n#",
        "algorithm": "ppo",
        "seed": 3,
        "env_steps": 20,
        "tags": {"x": "1"},
    }
    assert (expected | {"eval_return_mean": 7.5}).items() <= rows[1].items()
    assert list(rollyard.runs(tmp_path)["status"]) == [*statuses[:-1], "stopped"]
    assert len(CliRunner().invoke(app, ["runs", str(tmp_path)]).stdout.splitlines()) == 6
    assert rollyard.history(live.path).to_dict("list") == {"env_steps": [10, 20], "a": [1, 2]}
    assert rollyard.runs(tmp_path / "nothing").empty
    with pytest.raises(InputError, match="nothing is not a folder"):
        CliRunner().invoke(app, ["runs", str(tmp_path / "nothing")], catch_exceptions=False)


def test_a_tag_reaches_the_folder_and_mlflow_and_a_secret_neither(tracked):
    run, client, run_id = tracked
    assert client.get_run(run_id).data.tags["data"] == "2024"
    tags = managing.tag(str(run.path), ["idea=", "note=1.10 = a", "api_key=hunter2-hunter2"])
    assert tags == run.tags() == {"data": "2024", "note": "1.10 = a", "api_key": "<hidden>"}
    in_mlflow = client.get_run(run_id).data.tags
    assert tags.items() <= in_mlflow.items()
    assert "idea" not in in_mlflow
    for wrong, says in (
        ("idea", "not KEY=VALUE"),
        ("run_key=1", "uses that name"),
        ("a/..=1", "letters"),
    ):
        with pytest.raises(InputError, match=says):
            managing.tag(str(run.path), [wrong])
    assert run.tags() == tags


def test_delete_takes_the_folder_and_mlflows_run_but_a_copy_takes_only_itself(tracked):
    run, client, run_id = tracked
    copy = shutil.copytree(run.path, run.path.with_name("copy"))
    managing.delete(str(copy), never_asked)
    assert (copy.exists(), client.get_run(run_id).info.lifecycle_stage) == (False, "active")
    managing.delete(str(run.path), never_asked)
    assert (run.path.exists(), client.get_run(run_id).info.lifecycle_stage) == (False, "deleted")


def test_delete_refuses_a_live_run_and_all_that_is_not_one_run(tracked, tmp_path):
    run, client, run_id = tracked
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    trial = run.open_trial("000", run.experiment())
    for place in (tmp_path, run.path.parent, run.storage, run.checkpoints.folder, trial.path):
        with pytest.raises(InputError, match=r"not the folder of one run|is one trial"):
            managing.delete(str(place), never_asked)
    with owned(run.path), pytest.raises(InputError, match="is still running"):
        managing.delete(str(run.path), never_asked)
    assert (trial.path.is_dir(), client.get_run(run_id).info.lifecycle_stage) == (True, "active")


def test_delete_asks_before_a_registered_model_goes(tracked):
    run, client, run_id = tracked
    client.create_registered_model("served")
    client.create_model_version("served", client.get_run(run_id).info.artifact_uri, run_id)
    refused = CliRunner().invoke(app, ["delete", str(run.path)])
    assert "add --yes" in str(refused.exception)
    assert "registered as models:/served/1" in refused.stderr
    assert (run.path.is_dir(), len(client.search_model_versions())) == (True, 1)
    assert CliRunner().invoke(app, ["delete", str(run.path), "--yes"]).exit_code == 0
    assert (run.path.is_dir(), len(client.search_model_versions())) == (False, 0)


def test_a_store_that_fails_leaves_the_folder_as_it_is(tmp_path):
    run = stored(tmp_path, FINISHED)
    run.record(mlflow={"experiment_id": "1", "run_id": "a"}, tracking_uri="http://127.0.0.1:1")
    with pytest.raises(InputError, match="folder is left as it is"):
        managing.delete(str(run.path), never_asked)
    assert run.manifest_file.is_file()


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"rollyard {rollyard.__version__}\n"
