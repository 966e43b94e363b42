"""A sweep with no env, whose seeds are all confirmed on the same episodes."""

import numpy as np
import pytest

import rollyard
from benchmarks.hidden_worlds import Pricing
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.search import with_search
from rollyard.storage.run_folder import RunFolder
from tests.sweeps import tune_here
from tests.trials import checked


@pytest.mark.parametrize("rows", [6000, 100])
def test_a_sweep_confirms_with_the_luck_of_the_episodes(rows, tmp_path):
    Pricing().logs(rows, 1).to_csv(file := tmp_path / "log.csv")
    search = {"method": "grid", "finalist_seeds": 0, "confirm_seeds": 2, "prune": False}
    search["space"] = {"params.beta": {"choice": [0.0, 10.0]}}
    settings = {"columns": Pricing().columns(), "search": search, "storage": str(tmp_path / "runs")}
    settings |= {"steps": 40_000, "evaluation.every": 40_000, "params.beta": 0}
    experiment = checked(with_search(resolve(file, keyword_layer(settings))).experiment).experiment
    result = tune_here(RunFolder.create(experiment, "", kind="tune"))
    best = result.confirmation.best
    if rows == 100:
        assert (best.iqm, best.is_unknown) == (None, True)
        assert "the held-out episodes cannot tell" in result.verdict
        return
    true = Pricing().value(rollyard.load_policy(result).act_batch)
    assert result.best_settings == {"params.beta": 10}
    assert best.ci95[0] < true < best.ci95[1]
    assert np.ptp(result.over_baseline.lead_ci95) > 0.6
