"""What is sent to a cluster, and the files that describe one."""

import re
import socket
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from rollyard import InputError
from rollyard.api.submitting import submit
from rollyard.cluster.joined import shows_autoscaler
from rollyard.cluster.resources import Node, shortfall, trials_that_fit
from rollyard.cluster.shipping import files_to_send, rollyards_requirements, to_install
from rollyard.config.loading import resolve
from rollyard.config.places import JOB_VARIABLE, split_file_reference
from rollyard.config.schema import Resources
from rollyard.core.errors import require_supported_platform
from rollyard.launch.executor import TuneExecutor
from rollyard.storage.bucket import Bucket
from rollyard.tracking.addresses import tracking_address

ROOT = Path(__file__).parents[2]


def make(folder, sizes):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.truncate(size)


def test_cluster_yaml_passes_rays_own_schema_and_is_what_it_says():
    from ray.autoscaler._private.util import prepare_config, validate_config

    written = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(config := prepare_config(written))
    with pytest.raises(Exception, match="misspelt"):
        validate_config(config | {"misspelt": 1})
    head, spot, gpu = map(config["available_node_types"].get, ("head", "cpu-spot", "gpu"))
    assert (config["auth_mode"], head["resources"]["CPU"]) == ("token", 0)
    assert spot["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert spot["min_workers"] == gpu["min_workers"] == 0 < gpu["resources"]["GPU"]
    commands = [line for key in written if key.endswith("_commands") for line in config[key]]
    for line in commands:
        subprocess.run(["bash", "-n", "-c", line], check=True)
    assert set(re.findall(r"host[ =](\S+)", " ".join(commands))) == {"127.0.0.1"}
    assert all("-c constraints.txt" in line for line in commands if "pip install" in line)
    assert all("--torch-backend" in line for line in commands if "pip install" in line)
    assert all("Lock::Timeout" in each or "sleep" in each for each in commands if "apt-get" in each)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_results_stores_and_what_is_ignored_stay_at_home(tmp_path):
    big = 120 * 2**20
    left = ["runs/a", "out/b", "mlruns/c", "old/mlflow.db", "py/pyvenv.cfg", "py/lib/d", "e.log"]
    left += ["old/x/run.json", "old/x/journal.jsonl", "envs/cache/f", ".git/g"]
    sent = ["envs/runs/h.py", "envs/shop.py", "table.csv"]
    make(tmp_path, dict.fromkeys(left, big) | dict.fromkeys(sent, 10))
    (tmp_path / ".gitignore").write_bytes(b"\xef\xbb\xbf*.log\r\n*.csv\r\n")
    (tmp_path / ".rayignore").write_text("!table.csv\n.*ignore\n")
    (tmp_path / "envs/.gitignore").write_text("build\\\n!\n[z-a]\ncache/\n")
    (tmp_path / "envs/loop").symlink_to(tmp_path)
    assert files_to_send(tmp_path, tmp_path / "out") == [tmp_path / name for name in sent]


def test_an_upload_that_is_too_large_names_its_largest_parts_before_any_cluster_is_asked(
    tmp_path, monkeypatch
):
    make(tmp_path, {"videos/a": 70 * 2**20, "videos/b/c": 10 * 2**20, "d.bin": 30 * 2**20})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"110 MiB.*\n +80.0 MiB  videos/\n +30.0 MiB  d.bin\n"):
        submit("train", ["CartPole-v1"], [], None)


def test_an_experiment_outside_the_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("env: CartPole-v1")
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    with pytest.raises(InputError, match=r"\.\./a\.yaml would not be sent"):
        submit("train", [str(tmp_path / "a.yaml")], [], None)


def test_in_a_job_code_moves_with_the_folder_and_results_start_from_home(tmp_path, monkeypatch):
    make(tmp_path, {"first/envs/a.py": 0, "second/envs/a.py": 0})
    for name, value in {JOB_VARIABLE: "{}", "RAY_ADDRESS": "127.0.0.1:1", "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path / "first")
    experiment = resolve("envs/a.py:A").experiment
    monkeypatch.chdir(tmp_path / "second")
    assert split_file_reference(experiment.env) == (tmp_path / "second/envs/a.py", "A")
    for storage in ("runs", "s3://bucket/runs"):
        assert tracking_address(None, storage) == f"sqlite:///{tmp_path}/runs/mlflow.db"


def test_each_of_several_learners_needs_its_own_card():
    resources = Resources(learners=2, gpus=1, env_runners=1)
    assert trials_that_fit(resources, [Node(8, 1)] * 5) == 2
    assert trials_that_fit(resources, [Node(8, 1), Node(8)]) == 0
    assert "4 CPUs: 1 CPU and 1 GPU for each of 2 learners" in shortfall(resources, [Node(8, 1)])


def test_the_rayjob_starts_in_the_project_without_a_shell_operator():
    page = (ROOT / "docs/cluster.md").read_text()
    spec = yaml.safe_load(re.search(r"```yaml\n(apiVersion.*?)```", page, re.DOTALL)[1])["spec"]
    assert re.fullmatch(r"rollyard [\w ./]+", spec["entrypoint"])
    cluster = spec["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["spec"]["containers"][0]["workingDir"] == "/project"


def test_a_head_gets_what_rllib_adds_and_any_package_of_an_unfit_version():
    here = {name: version(name) for name in rollyards_requirements()}
    assert to_install(here) == []
    plain = here | {"dm-tree": None, "pydantic": "1.10.0", "gymnasium": "1.3.0"}
    wanted = {each.name: each.specifier for each in map(Requirement, to_install(plain))}
    assert wanted.keys() == {"dm_tree", "gymnasium", "pydantic"}
    assert list(wanted["gymnasium"].filter(["1.2.1", "1.2.2", "1.3.0"])) == ["1.2.2"]
    with pytest.raises(InputError, match=r"runs Ray 2\.9\.0, and Rollyard needs"):
        to_install(here | {"ray": "2.9.0"})


MONITOR = ["python", "ray/autoscaler/v2/monitor.py", "--gcs-address=10.0.0.1:6379"]


@pytest.mark.parametrize(
    ("commands", "has_groups", "can_grow"),
    [
        ([MONITOR], False, False),
        ([MONITOR], True, False),  # KubeRay with a fixed size
        ([[*MONITOR, "--autoscaling-config=c.yaml"]], False, True),  # ray up
        ([], True, True),  # KubeRay's autoscaler, in a container of its own
        ([[*MONITOR[:2], "--gcs-address=10.0.0.1:7000", "--autoscaling-config=c"]], False, False),
    ],
)
def test_an_autoscaler_is_known_by_the_heads_monitor(commands, has_groups, can_grow):
    assert shows_autoscaler(commands, "6379", has_groups) == can_grow


@pytest.mark.parametrize(
    ("room", "per_node", "most", "at_once"),
    [(16, 0, 999, 17), (16, 16, 999, 64), (16, 16, 40, 32), (16, 16, 5, 16), (1, 1, 999, 16)],
)
def test_a_growing_cluster_is_asked_for_whole_nodes(room, per_node, most, at_once):
    executor = TuneExecutor(None, resolve("A").experiment, room, per_node, None)
    assert executor._at_once(most) == at_once


def test_the_region_of_s3_is_that_of_the_variable(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert Bucket("s3://KEY:SECRET@bucket/runs")._files.region == "eu-north-1"


@pytest.mark.slow
def test_a_google_bucket_that_does_not_answer_is_given_up():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        place = f"endpoint_override=127.0.0.1:{unanswered.getsockname()[1]}&scheme=http"
        bucket = Bucket(f"gs://anonymous@bucket/runs?{place}")
        assert bucket._files.__reduce__()[1][0]["retry_time_limit"].total_seconds() == 5
        with pytest.raises(InputError, match="cannot open gs://bucket/runs"):
            bucket.require()


def test_training_installs_no_extra_and_windows_is_told_what_to_use():
    plan = subprocess.check_output(["make", "--dry-run", "--always-make", "train"], cwd=ROOT)
    assert re.findall(rb"-e (\S+)", plan) == [b"."]
    with pytest.raises(InputError, match="WSL 2"):
        require_supported_platform("win32")
