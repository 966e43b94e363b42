"""Several agents sampled by Ray actors."""

import contextlib

import pytest
import ray

from rollyard.core.errors import ProcessLostError
from tests.trials import experiment_of


@pytest.mark.slow
def test_a_league_on_env_runners_resumes_exactly_and_a_lost_runner_restarts_the_trial(tmp_path):
    experiment = experiment_of(
        "pettingzoo.classic.tictactoe_v3",
        preset="none",
        steps=1000,
        agents={"self_play": "league", "sides": []},
        params={"num_envs": 5, "rollout_steps": 20},
        resources={"env_runners": 2},
    )
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
        trainer.train_until(300)
        trainer.save(tmp_path)
        expected = trainer.train_until(600).metrics
    assert 0.9 * 600 < expected["train/episodes"] * expected["train/episode_length_mean"] <= 600
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
        trainer.load(tmp_path)
        metrics = trainer.train_until(600).metrics
        assert metrics | {"speed/sampling_share": 0} == expected | {"speed/sampling_share": 0}
        ray.kill(trainer.sampler.pool.actors[1])
        with pytest.raises(ProcessLostError, match="An env runner was lost"):
            trainer.train_until(1000)
