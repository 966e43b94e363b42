import contextlib
import json
import shutil
import sqlite3
import threading
from urllib.parse import quote_plus

import mlflow
import numpy as np
import pandas as pd
import pytest

import rollyard
from rollyard import InputError
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.secrets import redact, scrub, secrets_in
from rollyard.core.cache import cache_folder
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import TrialRecord
from rollyard.tracking.addresses import sqlite_file, store_under, tracking_address
from rollyard.tracking.dashboard import find_store
from rollyard.tracking.mlflow_events import clean_key
from rollyard.tracking.mlflow_model import save_model
from rollyard.tracking.mlflow_run import MlflowRun
from rollyard.tracking.mlflow_store import TimedClient, open_client
from rollyard.tracking.shown_source import without_secrets
from rollyard.tracking.writer import follow
from tests.tasks import Shelves
from tests.workbench import Workbench


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("storage") / "my runs #1 (50%?) é"


@pytest.fixture(scope="module")
def client(storage):
    return open_client(store_under(storage))


@pytest.fixture
def new_run(storage):
    def new_run(**settings):
        experiment = resolve(
            "CartPole-v1", keyword_layer({"storage": storage} | settings)
        ).experiment
        return RunFolder.create(experiment, store_under(storage))

    return new_run


def row(step, values):
    return {"kind": "metrics", "time": 1e9, "step": step, "values": values}


def test_a_store_that_is_copied_from_the_kept_one_is_empty_and_as_migrations_make_it(
    client, tmp_path
):
    def layout(name):
        with contextlib.closing(sqlite3.connect(tmp_path / name / "mlflow.db")) as connection:
            columns = (
                "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"
            )
            queries = (
                "SELECT * FROM alembic_version",
                "SELECT type, name FROM sqlite_master",
                columns,
            )
            return [sorted(connection.execute(query)) for query in queries]

    copied = open_client(store_under(tmp_path / "copied"))
    mlflow.MlflowClient(store_under(tmp_path / "migrated")).search_experiments()
    assert layout("copied") == layout("migrated")
    assert [each.name for each in copied.search_experiments()] == ["Default"]
    assert copied.create_experiment("first") == "1"
    assert list(cache_folder().glob(f"mlflow-{mlflow.__version__}-*.db"))


def test_awkward_names_and_values_cost_nothing_else(client, new_run):
    run = new_run(env_config={"notes": "x" * 10_000, "a.b": 1, "a": {"b": 2}, "cost[0]": 3})
    view = MlflowRun(run, client.tracking_uri)
    values = {
        "hits": {"top[1]": 1, "top@1@": 2, "top_1_": np.array(3.0)},
        "/../a//b/": np.float32(4),
        "k" * 300 + "1": 5,
        "k" * 300 + "2": 6,
        "": 7,
        "label": "text",
        "vector": np.zeros(2),
    }
    view.send([row(10.0, values)])
    data = client.get_run(view.id).data
    assert sorted(data.metrics.values()) == [1, 2, 3, 4, 5, 6, 7]
    assert client.get_metric_history(view.id, "hits/top_1_")[0].step == 10
    assert len(data.params["env_config.notes"]) == 6000
    assert {value for key, value in data.params.items() if "env_config.a" in key} == {"1", "2"}
    assert data.params[clean_key("env_config.cost[0]")] == "3"


def test_sending_again_repeats_no_point(client, new_run):
    view = MlflowRun(new_run(), client.tracking_uri)
    for _ in range(2):
        view.send([row(step, {"a": step / 2}) for step in range(1500)])
    history = client.get_metric_history(view.id, "a")
    assert sorted((point.step, point.value) for point in history) == [
        (s, s / 2) for s in range(1500)
    ]


def test_a_run_is_found_again_and_repeats_no_step_that_its_journal_had_lost(client, new_run):
    first = MlflowRun(run := new_run(), client.tracking_uri)
    first.send([row(step, {"a": 1}) for step in (1, 2)])
    run.record(mlflow=None)  # as if it had died before it could note the id
    again = MlflowRun(run, client.tracking_uri)
    again.send([row(step, {"a": 2}) | {"time": 2e9} for step in (2, 3)])
    history = client.get_metric_history(first.id, "a")
    assert sorted((point.step, point.value) for point in history) == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.slow
def test_the_writer_uploads_a_policy_that_mlflow_loads(client, new_run, monkeypatch):
    run, policy = new_run(name="costs $5 or $\\6 <b>"), Workbench("CartPole-v1").policy()
    policy.save(run.policy_dir)
    journal.append(run.journal_file, row(5, {"train/return_mean": 1}))
    journal.append(run.journal_file, {"kind": "end", "status": "KILLED"})
    follow(run, client.tracking_uri, threading.Event())
    stored = client.get_run(run.mlflow_ids()["run_id"])
    assert (stored.info.status, stored.data.metrics) == ("KILLED", {"train/return_mean": 1})

    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    observations = np.random.default_rng(0).normal(size=(20, 4))
    expected = [policy.act(observation) for observation in observations]
    assert set(expected) == {0, 1}
    model_id = stored.outputs.model_outputs[0].model_id
    for address in (f"runs:/{stored.info.run_id}/policy", f"models:/{model_id}"):
        model = mlflow.pyfunc.load_model(address)
        for batch in (observations, observations.tolist(), pd.DataFrame(observations)):
            assert model.predict(batch).tolist() == expected
        assert list(map(rollyard.load_policy(address).act, observations)) == expected
    assert rollyard.load_policy(f"runs:/{stored.info.run_id}").algorithm == "ppo"
    with pytest.raises(InputError, match="Cannot fetch"):
        rollyard.load_policy("runs:/0000/policy")


def test_the_model_of_a_masked_policy_takes_masks_and_fails_without(tmp_path):
    bench = Workbench(Shelves, {"convention": "info"})
    bench.collect()
    bench.policy().save(tmp_path / "policy")
    save_model(tmp_path / "policy", tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    observations, masks = np.zeros((5, 1)), np.eye(5, dtype=bool)
    batch = {"observation": observations, "action_mask": masks}
    table = pd.DataFrame({key: rows.tolist() for key, rows in batch.items()})
    columns = pd.DataFrame({"level": observations[:, 0], "action_mask": masks.tolist()})
    for each in (batch, table, table.to_dict("records"), columns):
        assert model.predict(each).tolist() == [-1, 0, 1, 2, 3]
    with pytest.raises(InputError, match="action_mask is missing"):
        model.predict(observations)


def test_a_deleted_experiment_comes_back(client, new_run):
    first, second = new_run(name="binned"), new_run(name="binned")
    MlflowRun(first, client.tracking_uri)
    client.delete_experiment(first.mlflow_ids()["experiment_id"])
    MlflowRun(second, client.tracking_uri)
    assert client.get_experiment_by_name("binned").lifecycle_stage == "active"


def test_an_artifact_store_that_cannot_be_written_fails_at_launch(client, new_run, tmp_path):
    (tmp_path / "file").touch()
    experiment_id = client.create_experiment("blocked", str(tmp_path / "file/artifacts"))
    with pytest.raises(NotADirectoryError):
        MlflowRun(new_run(name="blocked"), client.tracking_uri)
    assert [run.info.status for run in client.search_runs([experiment_id])] == ["FAILED"]


def test_the_store_is_where_its_address_says(client, storage):
    assert sqlite_file(client.tracking_uri) == storage / "mlflow.db"
    assert (storage / "mlflow.db").stat().st_size > 0


def test_a_relative_store_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tracking_address(None, "runs") == f"sqlite:///{tmp_path}/runs/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///team.db")
    assert tracking_address(None, "runs") == f"sqlite:///{tmp_path}/team.db"
    assert tracking_address("http://127.0.0.1:1", "runs") == "http://127.0.0.1:1"
    with pytest.raises(InputError, match=r"sqlite:///mlflow\.db"):
        tracking_address("./mlruns", "runs")


def test_the_dashboard_finds_the_store_of_a_run_or_a_folder(client, new_run, storage, tmp_path):
    run = new_run()
    MlflowRun(run, client.tracking_uri)
    uri, found = find_store(run.path)
    assert (uri, found.path) == (client.tracking_uri, run.path)
    assert find_store(storage)[0] == client.tracking_uri
    with pytest.raises(InputError, match="no run in"):
        find_store(tmp_path)


def test_a_name_cannot_lead_out_of_the_storage(new_run, storage):
    for name in ("../../etc", "..", "ALE/Pong-v5"):
        assert new_run(name=name).path.resolve().parents[1] == storage


def test_a_run_of_a_newer_format_is_refused(new_run):
    run = new_run()
    run.manifest_file.write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        rollyard.load_policy(run.path)


def test_a_torn_journal_line_loses_only_itself(tmp_path):
    file = tmp_path / "journal.jsonl"
    journal.append(file, row(1, {"a": 1}))
    with file.open("a") as stream:
        stream.write('{"kind": "met')
    reader = journal.JournalReader(file)
    assert journal.series(reader.read(), "a") == [(1, 1)]
    journal.append(file, row(2, {"a": 2}))
    assert journal.series(reader.read(), "a") == [(2, 2)]


def test_secrets_are_hidden_by_name_and_in_addresses():
    assert (
        scrub("at postgresql://ann:p@ss@db/x?password=1&a=2")
        == "at postgresql://db/x?password=<hidden>&a=2"
    )
    settings = {"apiKey": "k", "db": {"password": 123}, "max_tokens": 5, "key": "C", "author": "a"}
    assert redact(settings) == settings | {"apiKey": "<hidden>", "db": {"password": "<hidden>"}}
    assert redact({"env_vars": {"ANY": "x"}}) == {"env_vars": {"ANY": "<hidden>"}}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dbpassword", "hunter2"),
        ("db_pass", "hunter2"),
        ("apitoken", "hunter2"),
        ("openai_key", "sk-hunter2-hunter2-abc"),
        ("storage", "s3://KEY:7/hunter2@bucket/runs"),
        ("headers", ["Authorization: Bearer hunter2"]),
        ("headers", [["X-Api-Key", "hunter2"]]),
        ("dsn", "host=db password='hunter2 x'"),
        ("command", 'sim --token="hunter2"'),
        ("command", "sim --api-key hunter2"),
        ("arguments", ["--user", "ann", "--password", "hunter2"]),
        ("headers", '{"Authorization": "Basic hunter2"}'),
        ("dsn", "host=db password=hunter2"),
        ("database", "postgresql://ann:a/hunter2@db/x"),
    ],
)
def test_a_secret_as_people_write_it_is_hidden_and_marked(key, value):
    (shown,) = redact({key: value}).values()
    assert "hunter2" not in str(shown)
    assert "<hidden>" in str(shown)


@pytest.mark.parametrize(
    "settings",
    [
        {"password": "hun\\ter'2\"é"},
        {"token": 48213},
        {"password": "h2x!"},
        {"headers": ["Authorization: Bearer hunter2-ter"]},
        {"url": "https://ann:hunter2ter@db/x"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "quoted", [str, repr, json.dumps, lambda text: repr(repr(text)), quote_plus]
)
def test_a_secret_is_hidden_however_an_error_quotes_it(settings, quoted):
    (secret,) = secrets_in(settings)
    shown = scrub(f"denied for {quoted(secret)}!", secrets_in(settings))
    assert shown.replace("\\", "").replace("'", "").replace('"', "") == "denied for <hidden>!"


def test_ordinary_settings_are_not_taken_for_secrets():
    settings = {"eos_token_id": 151_643, "pad_token": "PADDING", "allow_pass": "always"}
    settings |= {"image_token": 151_655, "cookie": 3}
    settings |= {"rewards": {"pass": -1, "token": 5}, "sep": "eos_token=END", "bypass": "road"}
    assert (redact(settings), secrets_in(settings)) == (settings, [])
    layer = keyword_layer({"policy": {"custom": "a.py:A", "custom_config": settings}})
    assert resolve("A", layer).experiment.policy.custom_config == settings


def test_after_the_storage_is_moved_new_artifacts_stay_inside_it(
    client, new_run, storage, tmp_path
):
    MlflowRun(new_run(name="moved"), client.tracking_uri)
    copy = shutil.copytree(storage, tmp_path / "runs")
    experiment = resolve("A", keyword_layer({"storage": copy, "name": "moved"})).experiment
    view = MlflowRun(RunFolder.create(experiment, store_under(copy)), store_under(copy))
    assert (copy / "mlartifacts" / view.id / "artifacts/experiment.yaml").is_file()


@pytest.mark.parametrize("uri", ["databricks", "databricks://team", "azureml://west/workspace"])
def test_a_store_that_cannot_work_is_refused(uri):
    with pytest.raises(InputError, match="not supported"):
        tracking_address(uri, "runs")


def test_a_trial_that_is_deleted_in_the_dashboard_holds_nothing_up(client, storage):
    experiment = resolve("A", keyword_layer({"storage": storage})).experiment
    sweep = RunFolder.create(experiment, client.tracking_uri, kind="seeds")
    view, runs = MlflowRun(sweep, client.tracking_uri), []
    for seed, name in enumerate(("deleted", "kept")):
        runs.append(sweep.open_trial(name, experiment))
        journal.append(runs[-1].journal_file, row(1, {"a": 1}))
        view.send([TrialRecord(name, "seeds", seed).as_event()])
    client.delete_run(runs[0].mlflow_ids()["run_id"])
    end = {"kind": "end", "status": "FINISHED", "time": 1e9}
    for run in runs:
        journal.append(run.journal_file, row(2, {"a": 2}), end)
    view.send([])
    view.finish(end)
    for run_id in (view.id, runs[1].mlflow_ids()["run_id"]):
        assert client.get_run(run_id).info.status == "FINISHED"


def test_a_printed_buffer_is_scrubbed_in_one_pass():
    text = f"frame={bytes(50_000)!r} and the start of another, data={bytes(100)!r:.200}"
    assert scrub(text) == text


@pytest.mark.parametrize(
    "line",
    [
        'headers["X-Api-Key"] = "hunter22"',
        'DB_PASSWORD = os.getenv("PW") or "hunter22"',
        'PASSWORD = """hunter22"""',
        "TOKEN = 22222222",
        'get(url, auth=("ann", "hunter22"))',
        'ftp.login("ann", "hunter22")',
        'key = os.environ.get("API_KEY", "hunter22")',
        'def connect(host="db", *, password: str = "hunter22"): pass',
        'url = "postgresql://ann:hunter22@db/x"  # password=hunter22',
        'k = "sk-hunter22-4f9a8b7c6d5e4f"',
    ],
)
def test_source_is_shown_without_its_secrets_and_otherwise_as_it_is(line):
    plain = 'f(token=tok, password=None)\nprice = observation["price"] * 1000\n'
    shown = without_secrets(plain + line, [])
    assert shown.startswith(plain)
    assert "22" not in shown


def test_a_large_upload_is_given_more_time_before_it_counts_as_hung(tmp_path):
    allowed, folder = [], tmp_path / "model"
    folder.mkdir()
    (folder / "weights").write_bytes(bytes(3 * 2**20))
    client = TimedClient(
        open_client(f"sqlite:///{tmp_path}/mlflow.db"),
        lambda seconds: contextlib.nullcontext(allowed.append(seconds)),
    )
    run = client.create_run(client.create_experiment("a", (tmp_path / "artifacts").as_uri()))
    client.log_artifacts(run.info.run_id, str(folder))
    assert allowed == [0, 0, 3]
