"""Searches that are interrupted, beside the same searches left alone."""

import os
import signal
import threading
import time

import pytest

from rollyard.cluster.variables import driver_variables
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.search import with_search
from rollyard.launch.executor import TuneExecutor
from rollyard.search.stages import Sweep
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import ranked
from tests.contract.test_sweeps import SEARCH_ONLY, SMALL
from tests.e2e.command import curve

pytestmark = pytest.mark.slow


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Runs a search twice, once with a Ctrl-C after `count` events of a `kind`."""
    for name, value in driver_variables().items():
        monkeypatch.setenv(name, value)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def both(search, kind, count, **settings):
        settings = {"storage": str(tmp_path), "evaluation.episodes": 4} | SMALL | settings
        layer = keyword_layer(settings | {"search": SEARCH_ONLY | search})
        experiment = with_search(resolve("CartPole-v1", layer)).experiment
        whole, cut = (RunFolder.create(experiment, "", kind="tune") for _ in range(2))
        interrupted = threading.Event()

        def interrupt():
            while sum(event["kind"] == kind for event in cut.events()) < count:
                time.sleep(0.02)
            interrupted.set()
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            Sweep(TuneExecutor(cut, experiment, 1, False, interrupted)).run()
        assert sum(record.has_ended for record in cut.trial_records()) < search["trials"]
        for run in (cut, whole):
            Sweep(TuneExecutor(run, experiment, 1, False, threading.Event())).run()
        return cut, whole

    yield both
    signal.signal(signal.SIGINT, before)


def story(run):
    return [
        (each.name, each.status, each.score, each.lineage, curve(run.trial(each.name).path))
        for each in ranked(run.trial_records())
    ]


def test_optuna_and_pruning_go_on_with_what_they_had_learned(both):
    search = {"trials": 10, "parallel": 1, "space": {"params.lr": {"log_uniform": [1e-6, 1e-2]}}}
    cut, whole = both(search, "rung", 10)
    assert story(cut) == story(whole)
    # Without the history, too few would have reached a rung for any of these to be pruned.
    assert any(record.status == "pruned" for record in whole.trial_records())


def test_a_population_goes_on_from_its_round(both):
    space = {"params.lr": {"log_uniform": [1e-4, 1e-2]}}
    search = {"method": "pb2", "trials": 2, "space": space}
    cut, whole = both(search, "round", 2, **{"evaluation.every": 256, "steps": 1024})
    assert story(cut) == story(whole)
    assert sum(len(record.lineage) for record in whole.trial_records()) > 3
