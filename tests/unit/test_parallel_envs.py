import contextlib
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

from rollyard import RunError
from rollyard.config.schema import Experiment
from rollyard.core.errors import ProcessLostError
from rollyard.environment.batch.base import Reading
from rollyard.environment.checks.copies import worthwhile_processes
from rollyard.environment.source import EnvSource
from rollyard.seeds import Episodes, seed_global_generators
from rollyard.tasks.env.single.score import ScoreSettings, score
from tests.e2e.command import ROOT, wait_for
from tests.trials import checked
from tests.workbench import Workbench

ENV = "tests.known_envs:Simulator"


@contextlib.contextmanager
def bench(processes, num_envs=4, **config):
    seed_global_generators(0, Episodes.TRAINING)
    source = EnvSource(ENV, config, reading=Reading(info_keys=["turn"]), processes=processes)
    before = set(psutil.Process().children())
    work = Workbench(source, num_envs=num_envs, rollout_steps=32, minibatch_size=64, epochs=1)
    try:
        yield work
    finally:
        work.envs.close()
    assert set(psutil.Process().children()) <= before


def outcome(work):
    work.train(500)
    return work.network.weights.tolist(), work.envs.take_report()


def test_any_number_of_processes_gives_the_same_weights_report_and_score():
    results = []
    for processes in (1, 3):
        with bench(processes, num_envs=5) as work:
            weights, report = outcome(work)
            # Seven episodes on five envs leave some idle.
            scored = score(work.policy(), work.source, ScoreSettings(7, 0, num_envs=5))
        results.append((weights, report.tallies, scored))
    assert results[0] == results[1]
    assert report.masked
    assert report.tallies["turn/mean"][1] == 640
    assert list(report.notices) == ["bounds of observation['level']"]


def test_an_env_that_cannot_be_made_elsewhere_stays_in_one_process():
    with bench(1) as alone, bench(2, only_in=os.getpid()) as shared:
        weights, report = outcome(shared)
        assert weights == outcome(alone)[0]
        assert shared.envs.processes == 1
    assert "could not be made in a second process" in report.notices["processes"]


def test_a_process_with_nothing_to_step_goes_to_sleep():
    before = set(psutil.Process().children())
    with bench(2) as work:
        work.collect()
        (helper,) = set(psutil.Process().children()) - before
        assert work.envs.processes == 2
        assert wait_for(lambda: helper.status() == psutil.STATUS_SLEEPING, "the helper to sleep")


def test_global_draws_are_seeded_apart_and_pointed_out():
    results = []
    for _ in range(2):
        with bench(2, draws_globally=True) as work:
            rollout = work.collect()
            chosen = rollout.raw_actions[..., 0] + rollout.raw_actions[..., 1].clip(-1, 1)
            results.append((rollout.rewards - chosen).round(4))
            assert "global generators" in work.envs.take_report().notices
    np.testing.assert_array_equal(*results)
    assert len(set(results[0][0])) == 4


def test_an_error_in_another_process_arrives_with_the_users_traceback():
    text = "known_envs.py(.|\n)*ZeroDivisionError: in the last copy"
    with bench(2, fault="raises") as work, pytest.raises(RunError, match=text):
        work.collect()


def test_a_crash_in_another_process_counts_as_a_loss_and_so_restarts_the_trial():
    with bench(2, fault="dies") as work, pytest.raises(ProcessLostError, match="copies 2 to 3"):
        work.collect()


def test_a_hung_process_ends_with_its_parent():
    program = f"""
from rollyard.environment.source import EnvSource
envs = EnvSource({ENV!r}, {{"seconds": 1000}}, processes=2).fastest_batch(2)
envs.reset([0, 1])
print(flush=True)
envs.step(envs.rewards.repeat(2).reshape(2, 2))
"""
    with psutil.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (helper,) = parent.children()
        parent.kill()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return helper.status() == psutil.STATUS_ZOMBIE
        return True

    assert wait_for(has_ended, "the helper to end")


def test_an_env_that_forks_is_still_closed(tmp_path):
    with bench(2, forks=str(tmp_path)):
        pass
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("config", "processes"),
    [
        ({}, 4),
        ({"draws_globally": True}, 1),
        ({"shares": "generator"}, 1),
        ({"shares": "data"}, 1),
        ({"shares": "seed"}, 1),
        ({"only_in": os.getpid()}, 1),
    ],
    ids=["nothing", "random", "generator", "data", "seed", "licence"],
)
@pytest.mark.slow
def test_only_an_env_whose_curve_stays_the_same_is_shared_out_unasked(config, processes):
    found = checked(Experiment(env=ENV, env_config={"seconds": 0.01} | config), idle_cores=4)
    assert found.env_processes == processes


@pytest.mark.parametrize(
    ("seconds", "envs", "steps", "processes"),
    [(5e-6, 1024, 10**9, 1), (1e-4, 1, 10**6, 1), (1e-4, 9, 10**6, 4), (1e-2, 16, 100, 1)],
)
def test_a_process_is_started_only_for_work_that_repays_it(seconds, envs, steps, processes):
    assert worthwhile_processes(seconds, envs, steps) == processes
