"""Searches that are interrupted, beside the same searches left alone."""

import os
import signal
import threading
import time

import pytest

from rollyard.cluster.variables import driver_variables
from rollyard.storage.trials import ranked
from tests.e2e.command import curve
from tests.sweeps import new_sweep, run_here, run_with_tune

pytestmark = pytest.mark.slow


def story(run):
    return [
        (each.name, each.status, each.score, each.lineage, curve(run.trial(each.name).path))
        for each in ranked(run.trial_records())
    ]


def count(run, kind):
    return sum(event["kind"] == kind for event in run.events())


def test_optuna_and_pruning_go_on_with_what_they_had_learned(tmp_path):
    search = {"trials": 10, "space": {"params.lr": {"log_uniform": [1e-6, 1e-2]}}}
    cut, whole = (new_sweep(tmp_path, "CartPole-v1", search) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        run_here(cut, is_interrupted=lambda: count(cut, "rung") >= 10)
    assert 0 < sum(record.has_ended for record in cut.trial_records()) < 10
    for run in (cut, whole):
        run_here(run)
    assert story(cut) == story(whole)
    # Without the history, too few would have reached a rung for any of these to be pruned.
    assert any(record.status == "pruned" for record in whole.trial_records())


def test_a_population_goes_on_from_its_round(tmp_path, monkeypatch):
    for name, value in driver_variables().items():
        monkeypatch.setenv(name, value)
    search = {"method": "pb2", "trials": 2, "space": {"params.lr": {"log_uniform": [1e-4, 1e-2]}}}
    settings = {"evaluation.every": 256, "steps": 1024, "resources.cpus": 4}  # one actor fits
    cut, whole = (new_sweep(tmp_path, "CartPole-v1", search, **settings) for _ in range(2))
    interrupted = threading.Event()

    def interrupt():
        while count(cut, "round") < 2:
            time.sleep(0.02)
        interrupted.set()
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            run_with_tune(cut, interrupted=interrupted)
    finally:
        signal.signal(signal.SIGINT, before)
    assert sum(record.has_ended for record in cut.trial_records()) < 2
    for run in (cut, whole):
        run_with_tune(run)
    assert story(cut) == story(whole)
    assert sum(len(record.lineage) for record in whole.trial_records()) > 3
