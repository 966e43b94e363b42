"""What is found out about an awkward env before training, and what `check` says of it."""

import os
import sys

import gymnasium
import numpy as np
import pytest

from rollyard import InputError, RunError
from rollyard.api.checking import check
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.places import starting_from
from rollyard.core.records import Plan
from rollyard.environment.checks.copies import find_copies
from rollyard.environment.source import EnvSource
from rollyard.tasks.env.single.score import ScoreSettings, score
from rollyard.tasks.preflight import memory_limit
from tests import simulators
from tests.trials import checked
from tests.unit.test_learning_tasks import QUICK
from tests.workbench import Workbench


def resolved(name, **settings):
    env = name if ":" in name or "-" in name else f"tests.simulators:{name}"
    return resolve(env, keyword_layer(settings))


def tried(name, **settings):
    return checked(resolved(name, **settings).experiment)


@pytest.mark.parametrize(
    ("name", "copies", "reason"),
    [
        ("Signal", "any", None),
        ("DrawsGlobally", "any", None),
        ("Unseeded", "any", None),
        ("UnseededSharedLamp", "one_per_process", "write to SharedLamp.board"),
        ("ListeningByIndex", "distinct_indices", None),
        ("SharedLamp", "one_per_process", "they share state"),
        ("NewestOwnsTheEngine", "one_per_process", "they share state"),
        ("HarderEachEpisode", "any", None),
        ("Seats", "one_per_process", "RuntimeError: no seat is free"),
        ("Listening", "one_at_a_time", "Address already in use"),
    ],
)
def test_it_is_found_which_copies_can_be_open_together(name, copies, reason, tmp_path):
    config = {"address": str(hash(tmp_path))} if "Listening" in name else {}
    found = find_copies(EnvSource(f"tests.simulators:{name}", config))
    assert found.source.copies == copies
    assert found.reason is None if reason is None else reason in found.reason


def test_copies_in_processes_of_their_own_step_as_undisturbed_ones_do():
    shared = EnvSource("tests.simulators:SharedLamp", copies="one_per_process")
    rollouts = []
    for source in (shared, EnvSource(simulators.Signal)):
        bench = Workbench(source, num_envs=3, rollout_steps=25)
        rollouts.append(bench.collect())
        bench.envs.close()
    assert bench.envs.processes == 1
    assert np.array_equal(*(rollout.rewards for rollout in rollouts))
    assert np.array_equal(*(rollout.inputs.features for rollout in rollouts))


def test_one_copy_on_a_machine_needs_one_env_and_says_so(tmp_path):
    with pytest.raises(InputError, match=r"already in use.*Set params\.num_envs=1"):
        tried("Listening", env_config={"address": str(hash(tmp_path))})


def test_check_opens_as_many_copies_as_training_would():
    few = {"env_config": {"seats": 5}, "params.num_envs": 2}
    assert checked(resolved("Seats", **few).experiment, is_thorough=True).notices == {}
    with pytest.raises(
        InputError, match=r"(?s)no seat is free.*copy 3 of 3.*lower params\.num_envs"
    ):
        check(resolved("Seats", **few | {"params.num_envs": 3}))


@pytest.mark.parametrize(
    ("how", "when", "message"),
    [
        ("exit", "making", r"(?s)cannot make tests.simulators:Ending.*called sys.exit"),
        ("exit", "stepping", r"(?s)failed at its step 1.*simulators.py.*called sys.exit"),
        ("hard exit", "making", "tests.simulators:Ending ended its process with exit status 0"),
        ("segfault", "stepping", r"tests.simulators:Ending crashed its process \(Segmentation"),
    ],
)
def test_an_env_that_exits_or_crashes_is_bad_input(how, when, message):
    task = resolved("Ending", env_config={"how": how, "when": when}).experiment.task()
    with pytest.raises(InputError, match=message):
        task.check(Plan())


def test_an_env_that_crashes_at_its_second_copy_gets_a_process_for_each():
    found = resolved("CrashesAtItsSecondCopy").experiment.task().check(Plan())
    assert found.experiment.resources.env_copies == "one_per_process"
    assert "trying several copies crashed that process" in found.notices["copies"]


def test_an_exit_later_in_training_is_a_failure_of_the_env():
    envs = EnvSource(simulators.Ending, {"how": "exit", "when": "stepping"}).plain_batch(1)
    with pytest.raises(RunError, match=r"called sys\.exit"):
        envs.step(np.zeros((1, 1)))


def test_each_copy_starts_in_the_project_and_no_copy_moves_the_command(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    monkeypatch.chdir(tmp_path)
    resolved("Wandering").experiment.task().check(Plan())
    with starting_from(tmp_path):
        assert EnvSource(simulators.Wandering).plain_batch(3).size == 3
    assert os.listdir() == ["engine"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"evaluation.env_config": {"level": "missing"}}, "evaluation.env_config"),
        ({"schedule": {9: {"env_config.level": "missing"}}}, "schedule.9"),
    ],
)
def test_each_configuration_is_reset_and_the_bad_one_is_named(settings, key):
    with pytest.raises(InputError, match=f"(?s)^{key}: .*no such level"):
        tried("Levelled", **settings)


def learned(source):
    bench = Workbench(source, **QUICK | {"num_envs": 4})
    bench.train(4000)
    return score(bench.policy(), bench.source, ScoreSettings(10, 0)).return_mean


@pytest.mark.parametrize(
    "name", ["DictOptions", "normalized_inside", "normalized_vector", "sb3_vector"]
)
def test_it_learns_and_is_scored_in_its_own_units(name):
    assert learned(EnvSource(f"tests.simulators:{name}")) == 10


def test_normalizers_are_taken_off_with_a_notice_and_ours_are_switched_on():
    found = tried("normalized_inside", params={"normalize_observations": False})
    assert found.experiment.params.normalize_observations
    assert ["taken off" in text for text in found.notices.values()] == [True, True]
    kept = EnvSource(simulators.Hot, wrappers=["NormalizeObservation"], keeps_normalizers=True)
    assert isinstance(kept.make(), gymnasium.wrappers.NormalizeObservation)
    with pytest.raises(InputError, match=r"TransformObservation changes observations.*Remove"):
        tried("doubled_after_normalizing")
    with pytest.raises(InputError, match=r"Clipping may change observations.*keep_normalizers"):
        tried("clipped_by_hand")
    assert "is kept" in tried("clipped_by_hand", keep_normalizers=True).notices["keep_normalizers"]


def test_an_id_from_a_plugins_entry_point_is_found(tmp_path, monkeypatch):
    (about := tmp_path / "lamps-2.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: lamps\nVersion: 2.0\n")
    (about / "entry_points.txt").write_text("[gymnasium.envs]\nLamps = lamps:register\n")
    (tmp_path / "lamps.py").write_text(
        "import gymnasium\n"
        "def register(): gymnasium.register('Lamps/Signal-v0', 'tests.simulators:Signal')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    found = resolved("Lamps/Signal-v0").experiment.task().check(Plan())
    assert found.provenance.versions["lamps"] == "2.0"
    assert "lamps" not in sys.modules


@pytest.mark.parametrize("limit", [50, 700])
def test_the_setting_replaces_a_compiled_envs_own_time_limit(limit):
    source = EnvSource("envs/drone_hover.py:DroneHover", max_episode_steps=limit)
    assert (source.fastest_batch(2).time_limit, source.plain_batch(1).time_limit) == (limit, limit)


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"steps": 10**5, "schedule": {10**5: {"params.lr": 1}}}, "schedule.100000 does nothing"),
        ({"policy.memory_size": 8}, "policy.memory_size does nothing while policy.memory is none"),
        ({"params.sequence_steps": 8}, "params.sequence_steps does nothing"),
        ({"policy.log_std_init": -1}, "policy.log_std_init does nothing"),
        ({"algorithm": "dqn", "steps": 500}, "params.learning_starts is 1,000"),
        ({"algorithm": "dqn", "params.value_limit": 5}, "params.value_limit does nothing"),
        ({"policy": {"memory": "gru", "memory_size": 8}}, None),
    ],
    ids=str,
)
def test_a_setting_that_does_nothing_gets_a_notice(settings, notice):
    notices = [
        *resolved("Signal", **settings).notices,
        *tried("Signal", **settings).notices.values(),
    ]
    assert [notice in text for text in notices] == ([] if notice is None else [True])


def test_a_longer_limit_than_the_envs_own_is_only_a_notice_for_a_run_that_has_trained():
    experiment = resolved("Any-v0", max_episode_steps=900).experiment
    found = checked(experiment, lambda: gymnasium.make("CartPole-v1"), has_trained=True)
    assert "a TimeLimit of 500 of its own" in found.notices["max_episode_steps"]


def test_what_cannot_fit_into_memory_is_refused_with_its_size(monkeypatch):
    assert memory_limit() > 2**28
    monkeypatch.setattr("rollyard.tasks.preflight.memory_limit", lambda: 5 * 2**30)
    with pytest.raises(InputError, match=r"policy\.hidden: .* at least 30\.0 GiB .* 5\.0 GiB"):
        tried("CartPole-v1", policy={"hidden": [8192] * 16})
    with pytest.raises(InputError, match=r"params\.buffer_size: .* at least 189\.9 GiB"):
        tried(
            "Taxi-v3",
            algorithm="dqn",
            steps=10**8,
            params={"buffer_size": 10**8},
            action_masks=False,
        )
