"""What is sent to a cluster, and the files that describe one."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from rollyard import InputError
from rollyard.api.submitting import submit
from rollyard.cluster.resources import Node, shortfall, trials_that_fit
from rollyard.cluster.shipping import files_to_send
from rollyard.experiment.loading import resolve
from rollyard.experiment.places import JOB_VARIABLE, split_file_reference
from rollyard.experiment.schema import Resources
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
