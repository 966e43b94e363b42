"""The parts that a resume stands on."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import rollyard
from rollyard import InputError
from rollyard.core.errors import StoreError
from rollyard.core.records import TrialReport
from rollyard.environment.loading.watchdog import HUNG_STATUS
from rollyard.storage import journal, migrations
from rollyard.storage.checkpoints import Checkpoints
from rollyard.storage.files import written_together
from rollyard.storage.ownership import owned
from rollyard.storage.run_folder import RunFolder
from rollyard.training.recorder import Recorder
from tests.trials import experiment_of, scratch_run
from tests.unit.test_onnx import untrained


def add(checkpoints, text, is_best=False):
    (folder := checkpoints.folder.with_name("content")).mkdir(exist_ok=True)
    (folder / "state").write_text(text * 1000)
    checkpoints.commit(checkpoints.put(folder), is_best)
    return checkpoints.files[-1]


def test_the_latest_two_and_the_best_are_kept_and_at_the_end_one_fewer(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for number in range(1, 7):
        add(checkpoints, str(number), is_best=number <= 2)
    assert [file.stem[16:] for file in checkpoints.files] == ["2_best", "5", "6"]
    checkpoints.keep(latest=1)
    assert [file.stem[16:] for file in checkpoints.files] == ["2_best", "6"]


def test_a_checkpoint_that_is_cut_or_garbled_gives_way_to_the_one_before(tmp_path):
    checkpoints, rng = Checkpoints(tmp_path / "checkpoints"), random.Random(0)
    add(checkpoints, "a")
    whole = (newer := add(checkpoints, "b")).read_bytes()
    cut = [whole[:length] for length in (0, len(whole) - 1, *rng.sample(range(len(whole)), 20))]
    for damaged in [*cut, bytes(len(whole)), whole.replace(b"bb", b"bc", 1)]:
        newer.write_bytes(damaged)
        assert checkpoints.get(tmp_path / "restored") == ["checkpoint_000002.zip"]
        assert (tmp_path / "restored/state").read_text() == "a" * 1000


def test_a_checkpoint_counts_only_once_it_is_committed(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    add(checkpoints, "a")
    (tmp_path / "content/state").write_text("b")
    checkpoints.put(tmp_path / "content")
    assert checkpoints.get(tmp_path / "restored") == []
    assert (tmp_path / "restored/state").read_text() == "a" * 1000
    checkpoints.discard_all_drafts()
    assert [file.name for file in tmp_path.rglob("*.zip")] == ["checkpoint_000001.zip"]


def test_what_a_restored_run_repeats_is_left_out_metric_by_metric():
    def row(step, **values):
        return {"kind": "metrics", "step": step, "values": values}

    frontier = journal.Frontier([row(1, a=1), row(2, a=2)])
    again = [row(1, a=9), journal.notice("x"), row(2, a=9, final=5), row(3, a=3), row(3, a=9)]
    assert frontier.beyond(again) == [journal.notice("x"), row(2, final=5), row(3, a=3)]


def test_an_end_stands_until_a_resume_and_the_pause_costs_no_budget():
    began = time.time() - 1000
    events = [{"kind": "end", "time": began + 30}, {"kind": "resumed", "time": began + 990}]
    assert (journal.end_among(events[:1]), journal.end_among(events)) == (events[0], None)
    assert journal.seconds_spent(events, began) == pytest.approx(40, abs=5)


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    with owned(tmp_path), pytest.raises(InputError, match="is still running"), owned(tmp_path):
        pass
    with owned(tmp_path) as lock:
        assert lock > 2


def test_resuming_where_there_is_no_run_says_so(tmp_path):
    with pytest.raises(InputError, match="There is no run in"):
        rollyard.resume(tmp_path / "nothing")


def test_a_reader_never_meets_half_of_two_policies(tmp_path):
    run, space = RunFolder(tmp_path), Discrete(2)
    versions = []

    def write_policy(files):
        with written_together(run.policy_dir) as draft:
            for name, content in files.items():
                (draft / name).write_bytes(content)

    for steps, width in enumerate((4, 8)):
        policy = untrained(space, space, hidden=[width])
        policy.env_steps = steps
        versions.append(policy._files())
    write_policy(versions[0])
    (run.policy_dir / "notes.txt").write_text("mine")

    def keep_replacing():
        for files in versions * 100:
            write_policy(files)

    seen = set()
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(keep_replacing)
        while not writing.done():
            policy = rollyard.load_policy(run.policy_dir)
            seen.add((policy.env_steps, policy._network.sizes[1]))
        writing.result()
    assert seen <= {(0, 4), (1, 8)}
    assert (run.policy_dir / "notes.txt").read_text() == "mine"

    with pytest.raises(TypeError):  # as a crash after the first file would leave it
        write_policy(versions[0] | {"policy.json": None})
    assert rollyard.load_policy(run.policy_dir).env_steps == 1
    (run.policy_dir / "weights.safetensors").write_bytes(versions[0]["weights.safetensors"])
    with pytest.raises(InputError, match="two different policies"):
        rollyard.load_policy(run.policy_dir)


def test_a_folder_that_cannot_be_written_to_is_named(tmp_path):
    tmp_path.chmod(0o500)
    is_root = os.geteuid() == 0  # who can write anywhere but on a read-only disk
    if is_root and subprocess.run(["mount", "-t", "tmpfs", "-r", "none", tmp_path]).returncode:
        pytest.skip("needs the right to mount a read-only disk")
    try:
        with pytest.raises(InputError, match="cannot be written to"), owned(tmp_path):
            pass
    finally:
        if is_root:
            subprocess.run(["umount", tmp_path], check=True)


WATCHED = """
import os, time
from gymnasium import spaces
from rollyard import CompiledEnv
from rollyard.algorithms.on_policy.learner import coefficients_at
from rollyard.environment.loading import watchdog
from rollyard.launch.worker import TIMEOUT_VARIABLE
from tests.workbench import Workbench

def reset(state, parameters, rng, observation):
    pass

def step(state, action, parameters, rng, observation):
    while rng.random() > parameters[0]:
        pass
    return 1.0, False

def make(end):
    box = spaces.Box(0, 1, (1,))
    return CompiledEnv(
        observation_space=box, action_space=box, state_size=1, reset=reset, step=step,
        parameters=[end],
    )

def until_it_takes_seconds(call):
    size, seconds = 1, 0
    while seconds < 3:
        size, started = 2 * size, time.monotonic()
        call(size)
        seconds = time.monotonic() - started

slow, hung = (Workbench(make, {"end": end}, rollout_steps=32, epochs=1) for end in (1e-4, -1))
rollout = slow.collect()
watchdog._STARVED_SECONDS = 2
watchdog.watch_this_thread(float(os.environ[TIMEOUT_VARIABLE]), lambda text: None)

def update(size):
    slow.updater.params = slow.params.model_copy(update={"epochs": 100 * size})
    slow.updater.update(rollout, coefficients_at(slow.params, 0), 0)

until_it_takes_seconds(update)
until_it_takes_seconds(lambda size: slow.collector.collect(100 * size, slow.params, 0))
print("healthy", flush=True)
hung.collect()
"""


@pytest.mark.slow
def test_only_compiled_code_that_makes_no_progress_counts_as_hung():
    variables = {"ROLLYARD_STEP_TIMEOUT": "2"}
    done = subprocess.run(
        [sys.executable, "-c", WATCHED],
        env=os.environ | variables,
        capture_output=True,
        timeout=280,
    )
    assert (done.stdout, done.returncode) == (b"healthy\n", HUNG_STATUS), done.stderr.decode()


def test_a_failing_disk_stops_the_run_and_is_not_held_against_the_trial(tmp_path):
    (tmp_path / "content").mkdir()
    with pytest.raises(StoreError, match="cannot be reached") as caught:
        Checkpoints(tmp_path / "unmounted/checkpoints").put(tmp_path / "content")
    recorder = Recorder(run := scratch_run(), experiment_of("CartPole-v1"))
    with pytest.raises(StoreError, match="resume the run"):
        recorder.record(TrialReport(error=str(caught.value), has_store_failed=True))
    assert run.end() is None


def test_the_drafts_of_an_attempt_that_was_killed_go_when_the_next_one_starts(tmp_path):
    (run := scratch_run()).checkpoints.put(tmp_path)
    Recorder(run, experiment_of("CartPole-v1"))
    assert not list(run.path.rglob("*.zip"))


def test_policies_that_the_first_release_pickled_still_act_the_same():
    """A stored run holds such a pickle if its env is a function that closes over a policy."""
    stored = Path(__file__).parents[1] / "stored"
    for name, pickled in migrations.unpickle((stored / "policies-0.1.0.pkl").read_bytes()).items():
        loaded = rollyard.load_policy(stored / "format-1" / name)
        assert isinstance(pickled, rollyard.Policy)
        loaded.observation_space.seed(0)
        for observation in (loaded.observation_space.sample() for _ in range(20)):
            np.testing.assert_equal(pickled.act(observation), loaded.act(observation))
