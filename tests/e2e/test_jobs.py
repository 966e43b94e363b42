"""Jobs on a cluster whose workers see neither the code nor the results, with a team's stores."""

import contextlib
import io
import multiprocessing
import os
import re
import shutil
import subprocess
import zipfile
from concurrent.futures import ProcessPoolExecutor

import pytest

from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.storage.bucket import Bucket, address_under
from rollyard.storage.mirror import Mirror
from rollyard.storage.run_folder import RunFolder
from tests.e2e.command import ROOT, Command, assert_one_curve, curve, runs_of_sweep, wait_for
from tests.e2e.relay import Relay
from tests.e2e.site import (
    BIN,
    BUCKET,
    DASHBOARD,
    HEAD,
    KEY,
    MLFLOW,
    SECRET,
    Site,
    kill_tree,
    own_network,
)

pytestmark = pytest.mark.slow

ENV = """
import os, time
import gymnasium, numpy as np
from pay import PAY

class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 5, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pause=0, packaged=False):
        self.pause, self.pay = pause, PAY * float(open("scale.csv").read())
        if packaged:
            from own_package import FACTOR
            self.pay *= FACTOR * len(os.environ["LICENCE"])

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(self.pause)
        self.steps += 1
        return np.full(1, self.steps, np.float32), self.pay, self.steps == 5, False, {}
"""
SWEEP = """
env: ../envs/shop.py:Shop
steps: 2048
params: {num_envs: 4, rollout_steps: 32, epochs: 1, engine: torch}
evaluation: {episodes: 2, periodic_episodes: 1, every: 256}
search:
  {method: random, trials: 3, prune: off, finalist_seeds: 0, confirm_seeds: 0,
   space: {params.lr: {uniform: [1e-4, 1e-2]}}}
"""
RETURN = 5 * 2 * 3  # steps, PAY and the scale


@pytest.fixture(scope="module")
def site():
    with own_network(), contextlib.ExitStack() as stack:
        site = Site(stack)
        site.start_s3()
        site.start_mlflow()
        site.start_head()
        site.add_worker(cpus=1)
        site.wait_until_up()
        yield site


@pytest.fixture(scope="module")
def folder(site):
    """A git repository, with more earlier results in it than a job can upload."""
    folder = site.private / "my project"
    files = {"envs/shop.py": ENV, "envs/pay.py": "PAY = 2", "scale.csv": "3"}
    for name, text in (files | {"tuning/sweep.yaml": SWEEP}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    experiment = resolve("CartPole-v1", keyword_layer({"storage": folder / "results"})).experiment
    with RunFolder.create(experiment, "").log_file.open("wb") as log:
        log.truncate(120 * 2**20)
    return folder


@pytest.fixture
def run(site, folder):
    def run(*arguments, program="rollyard", **variables):
        variables = site.variables | {"PYTHONPATH": ""} | variables
        return Command(*arguments, cwd=folder, program=[BIN / program], variables=variables)

    return run


def wheel(folder):
    """A package that only the env needs, and that is installed nowhere."""
    file, info = folder / "own_package-1-py3-none-any.whl", "own_package-1.dist-info"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("own_package.py", "FACTOR = 7")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: own_package\nVersion: 1")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
    return file


def test_a_sweep_outlives_a_node_its_job_and_the_heads_disk(site, folder, run):
    storage = f"s3://{KEY}:{SECRET}@{BUCKET}/runs"
    settings = [
        f"storage={storage}",
        f"tracking_uri={MLFLOW.replace('://', '://ann:my-password@')}",
        "env_config={pause: 0.004, packaged: true}",
        f"runtime_env={{pip: [{wheel(site.root)}], env_vars: {{LICENCE: my-licence}}}}",
    ]
    submitted = run(
        "submit", "tune", folder / "tuning/sweep.yaml", *settings, "--no-wait", "--json"
    )
    job = submitted.finish().json()["job_id"]
    log = site.private / f"r/session_latest/logs/job-driver-{job}.log"

    def reached(trial):
        assert "Error" not in (log.read_text() if log.exists() else "")
        return any(site.home.glob(f"runs/Shop/*/trials/{trial}/checkpoints/checkpoint_000002*"))

    wait_for(lambda: reached("001"), "the second trial's checkpoint")
    kill_tree(site.workers[0])
    site.add_worker(cpus=1)
    refused = run("resume", storage).finish(2)
    assert "is still running" in refused.stderr
    wait_for(lambda: "001 lost a process, and restarts" in log.read_text(), "the restart")
    wait_for(lambda: re.search("^  001  finished", log.read_text(), re.M) or reached("002"), "more")

    run("job", "stop", "--address", DASHBOARD, job, program="ray").finish()
    (copy,) = map(RunFolder, site.home.glob("runs/Shop/*"))
    parent = copy.mlflow_ids()["run_id"]
    before = runs_of_sweep(site.mlflow, parent)
    assert site.mlflow.get_run(parent).info.status == "KILLED"
    assert {each.info.status for each in before.values()} <= {"FINISHED", "KILLED"}
    first_trial = copy.trial("000").journal_file.read_bytes()
    shutil.rmtree(site.home / "runs")

    resumed = run("submit", "resume", storage, "--json").finish()
    result = resumed.json()
    assert result["run_dir"] == f"s3://{BUCKET}/runs/Shop/{copy.path.name}"
    assert (result["trials"], result["trials_failed"], result["mlflow_run_id"]) == (3, 0, parent)
    assert copy.trial("000").journal_file.read_bytes() == first_trial
    after = runs_of_sweep(site.mlflow, parent)
    assert all(after[name].info.run_id == each.info.run_id for name, each in before.items())
    assert len(after) == 3
    for name, each in after.items():
        assert each.info.status == "FINISHED"
        assert_one_curve(site.mlflow, each.info.run_id, copy.trial(name), range(128, 2049, 128))
        assert each.data.metrics["search/score"] == RETURN * 7 * len("my-licence")
    stored = site.mlflow.get_run(parent)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()
    assert (stored.info.status, stored.data.tags["mlflow.source.git.commit"]) == (
        "FINISHED",
        commit,
    )

    objects = site.objects()
    assert any(key.startswith("art/") and key.endswith("/report.html") for key in objects)
    assert sum("/trials/001/checkpoints/" in key for key in objects) == 1  # the latest is the best
    told = [log.read_text(), resumed.stderr, refused.stderr, repr(stored), repr(after)]
    everything = "".join(told).encode() + b"".join(map(site.read, objects))
    assert not any(secret.encode() in everything for secret in (KEY, SECRET, "my-password"))
    assert "my-licence" not in "".join(told)
    exported = run("export", result["policy_dir"], "--onnx", site.root / "a.onnx", **site.keys)
    assert "observation" in exported.finish().stdout

    keys, address = site.keys | {"MLFLOW_TRACKING_URI": MLFLOW}, result["run_dir"]
    run("tag", address, "idea=wider", **keys).finish()
    (row,) = run("runs", f"s3://{BUCKET}/runs", "--json", **keys).finish().json()["runs"]
    assert (row["run_dir"], row["status"], row["tags"]) == (address, "finished", {"idea": "wider"})
    assert site.mlflow.get_run(parent).data.tags["idea"] == "wider"
    compared = run("compare", address, "--report", site.root / "a.html", "--json", **keys)
    ((compared_run,),) = (group["runs"] for group in compared.finish().json()["groups"])
    assert compared_run.startswith(f"{address}/trials/")
    assert "add --yes" in run("delete", address, **keys).finish(2).stderr
    run("delete", address, "--yes", **keys).finish()
    assert not any(copy.path.name in key for key in site.objects("runs"))
    assert site.mlflow.get_run(parent).info.lifecycle_stage == "deleted"


def test_a_team_is_trained_as_a_job_against_a_rule_in_the_project(folder, run):
    (folder / "rules.py").write_text("def rock(observation):\n    return 0\n")
    settings = "agents.fixed.player_1=rules.py:rock", "steps=4096", "params.rollout_steps=16"
    job = run("submit", "train", "pettingzoo.classic.rps_v2", *settings, "--json")
    result = job.finish().json()
    assert (result["wins"], result["agent_return_means"]) == (
        100,
        {"player_0": 15, "player_1": -15},
    )


def test_submit_gives_the_jobs_status_and_needs_the_token(run):
    assert "There is no run in" in run("submit", "resume", "nowhere").finish(2).stderr
    stranger = run("submit", "train", "CartPole-v1", RAY_AUTH_TOKEN="0" * 64).finish(2)
    assert "does not accept this machine's token" in stranger.stderr


def test_ray_job_submit_works_as_typed_and_keeps_results_out_of_its_folder(site, folder, run):
    installed = shutil.copytree(ROOT / "pipeline/rollyard", site.packages / "rollyard")
    script = site.root / "python/bin/rollyard"
    script.write_text('#!/bin/sh\nexec python -P -m rollyard "$@"\n')
    script.chmod(0o755)
    command = ["rollyard", "tune", "tuning/sweep.yaml", "search.trials=1", "storage=results"]
    try:
        typed = "job", "submit", "--working-dir", ".", "--", *command
        job = run(*typed, program="ray", RAY_ADDRESS=DASHBOARD).finish()
    finally:
        shutil.rmtree(installed)
    assert f"so storage is {site.home}/results" in job.stdout
    assert re.search(r"the node 10\.77\.0\.\d cannot see", job.stdout)
    (path,) = site.home.glob("results/Shop/*")
    # The job's copy of the code is gone, and the env is found from the project's own folder.
    assert "_ray_pkg" not in (path / "best.yaml").read_text()
    assert run("evaluate", path, "--json").finish().json()["return_mean"] == RETURN


def test_one_trial_across_nodes_without_a_job(site, run):
    site.add_worker(cpus=3)
    settings = ["resources={env_runners: 1, learners: 2}", "steps=512", "storage=results"]
    trained = run("train", "tuning/sweep.yaml", *settings, "--json", RAY_ADDRESS=f"{HEAD}:6379")
    assert trained.finish().json()["eval_return_mean"] == RETURN
    assert curve(trained.json()["run_dir"]) == [(step, RETURN) for step in range(128, 513, 128)]
    assert trained.survivors() == []


def test_a_bucket_that_hangs_gets_one_warning_and_is_caught_up(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warnings = []
    with Relay(8333) as relay:
        options = f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{relay.port}"
        storage = f"s3://{KEY}:{SECRET}@{BUCKET}/away?{options}"
        experiment = resolve("CartPole-v1", keyword_layer({"storage": storage})).experiment
        stored = RunFolder.create(experiment, "")
        mirror = Mirror(stored, Bucket(address_under(storage, *stored.path.parts[-2:])))
        with mirror.running(warnings.append):
            relay.delay = 1000
            for number in range(4):
                (tmp_path / "state").mkdir(exist_ok=True)
                (tmp_path / "state/number").write_text(str(number))
                stored.checkpoints.commit(stored.checkpoints.put(tmp_path / "state"))
            last = stored.checkpoints.files[-1].read_bytes()
            wait_for(lambda: warnings, "the outage to be seen")
            relay.delay = 0
            wait_for(lambda: any("/checkpoints/" in key for key in site.objects("away")), "a pass")
            stored.checkpoints.keep(latest=1)
    assert len(warnings) == 1
    assert [site.read(key) for key in site.objects("away") if "/checkpoints/" in key] == [last]

    # What was cleared away here comes back, and a copy that another has overtaken is kept.
    address, notices = (
        address_under(storage, *stored.path.parts[-2:]).replace(f":{relay.port}", ":8333"),
        [],
    )
    shutil.rmtree(stored.checkpoints.folder)
    elsewhere = RunFolder(tmp_path / "elsewhere")
    elsewhere.path.mkdir()
    for copy in (stored, elsewhere, stored):
        mirror = Mirror(copy, Bucket(address))
        mirror.take_over(notices.append)
        with mirror.running(warnings.append):
            assert [file.read_bytes() for file in copy.checkpoints.files] == [last]
    (aside,) = stored.path.glob(".earlier-*")
    assert notices == [
        f"The run has gone on elsewhere. This machine's earlier copy is now in {aside}"
    ]


def upload_twice_and_download(folder, earlier):
    class FailingDisk(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("Input/output error")
            return super().read(size)

    options = "scheme=http&region=us-east-1&endpoint_override=127.0.0.1:8333"
    bucket, size = Bucket(f"s3://{KEY}:{SECRET}@{BUCKET}/large?{options}"), len(earlier)
    bucket.upload("weights", io.BytesIO(earlier), size, has_checksums=False)
    with pytest.raises(OSError, match="Input/output"):
        bucket.upload("weights", FailingDisk(bytes(size)), size, has_checksums=False)
    bucket.download(bucket.names(), folder)


def test_a_large_upload_that_is_cut_short_leaves_the_earlier_file(site, tmp_path):
    earlier = os.urandom(20 * 2**20)
    # The threads that Arrow started for earlier tests are outside the site's network.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        new_process.submit(upload_twice_and_download, tmp_path, earlier).result()
    assert [file.read_bytes() == earlier for file in tmp_path.iterdir()] == [True]


def test_storage_that_cannot_be_written_is_refused_before_ray_starts(run):
    wrong = run("train", "CartPole-v1", f"storage=s3://{KEY}:wrong-word@{BUCKET}/runs").finish(2)
    assert f"storage: cannot open s3://{BUCKET}/runs" in wrong.stderr
    assert "wrong-word" not in wrong.stderr
