"""Language models in a sweep, on two learners, sharded or not, and on env runners."""

import contextlib
import json

import numpy as np
import pytest
import ray

import rollyard
from rollyard import load_policy
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.search import with_search
from rollyard.core.errors import ProcessLostError
from rollyard.storage.run_folder import RunFolder
from rollyard.training.trial import Trial
from tests import agents
from tests.language import (
    experiment_of,
    flat,
    greedy_by_transformers,
    settings_of,
    tiny,
    trainer_of,
)
from tests.sweeps import tune_here
from tests.trials import finish, scratch_run


def gradients_of(trainer):
    state = trainer.learners.tell("state")
    return flat({name: value for name, value in state.items() if name.startswith("exp_avg/")})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "params", "resources"),
    [
        # A minibatch of one leaves a learner with nothing, and the micro-batches differ in number.
        ("ppo", {"shard": True, "batch_size": 3, "minibatch_size": 2, "micro_batch_tokens": 8}, {}),
        ("grpo", {"loss": "dapo", "lora_rank": 0}, {"env_runners": 2}),
    ],
)
def test_two_learners_make_the_update_of_one_and_resume_exactly(
    algorithm, params, resources, tmp_path
):
    params = params | {"lr": 1e-4, "gradient_checkpointing": True}
    alone = trainer_of(algorithm, params | {"shard": False})
    size, resources = alone.params.batch_size, resources | {"learners": 2}
    with contextlib.closing(trainer_of(algorithm, params, resources=resources)) as team:
        one, two = (each.train_until(2 * size).metrics for each in (alone, team))
        assert two == pytest.approx(one, rel=2e-3, abs=1e-5)
        expected = gradients_of(alone)
        assert np.linalg.norm(gradients_of(team) - expected) < 0.01 * np.linalg.norm(expected)
        team.save(tmp_path)
        later = team.train_until(4 * size).metrics
        team.load(tmp_path)
        assert team.train_until(4 * size).metrics == later
        ray.kill(team.learners._pool.actors[1])
        with pytest.raises(ProcessLostError, match="A learner's process died"):
            team.train_until(5 * size)


@pytest.mark.slow
def test_sharded_learners_evaluate_and_score_as_one_process_does():
    def result(params, **settings):
        experiment = experiment_of(
            "dpo", {"lora_rank": 0, "lr": 1e-4} | params, steps=32, **settings
        )
        return finish(Trial(experiment, scratch_run().checkpoints))[1].score

    alone, sharded = result({}), result({"shard": True}, resources={"learners": 2})
    np.testing.assert_allclose(sharded.table["margin"], alone.table["margin"], rtol=0.01)
    assert sharded.part.language.policy == pytest.approx(alone.part.language.policy, abs=0.01)
    assert alone.table["margin"].min() > 0.01


@pytest.mark.slow
def test_a_sweep_confirms_its_winner_and_only_that_is_kept_whole(tmp_path):
    search = {"method": "grid", "space": {"params.lr": {"choice": [1e-6, 0.01]}}}
    search |= {"finalist_seeds": 0, "confirm_seeds": 5}
    settings = settings_of("sft", {"lr": 1e-6}, storage=str(tmp_path), search=search)
    experiment = with_search(resolve(tiny(), keyword_layer(settings))).experiment
    result = tune_here(RunFolder.create(experiment, "", kind="tune"))
    assert (result.best_settings, result.confirmation.verdict) == ({"params.lr": 0.01}, "better")
    assert result.over_baseline.lead_ci95[0] > 0
    assert list(result.run_dir.rglob("model.safetensors")) == [
        result.policy_dir / "model.safetensors"
    ]
    assert "Completions before and after" in result.report.read_text()
    seed = json.loads((result.policy_dir / "policy.json").read_text())["origin"]["split"]["seed"]
    (trial,) = result.run_dir.glob(f"trials/[0-9]*-seed-{seed}")
    prompts = ["my film was", "one"]
    assert load_policy(trial).generate(prompts, sample=False) == greedy_by_transformers(
        result.policy_dir, prompts
    )
    scored = rollyard.evaluate(result)  # with the sweep's seed, and yet on the winner's own split
    assert scored.return_mean == pytest.approx(RunFolder(trial).score().return_mean, abs=1e-4)


@pytest.mark.slow
def test_env_runners_and_sharded_learners_play_the_episodes_of_one_process():
    def metrics(params, **resources):
        params |= {"lr": 1e-4, "batch_size": 6, "group_size": 3, "max_new_tokens": 2}
        trainer = agents.trainer_of("grpo", params, agents.UntilWrong, resources=resources)
        with contextlib.closing(trainer):
            return trainer.train_until(18).metrics

    alone = metrics({})
    assert 1 < alone["train/turns"] < 3  # so the shards make different numbers of passes
    assert metrics({}, env_runners=2) == pytest.approx(alone, rel=2e-3, abs=1e-5)
    assert metrics({"shard": True}, learners=2) == pytest.approx(alone, rel=2e-3, abs=1e-5)


@pytest.mark.slow
def test_a_sweep_finds_the_rate_that_learns_the_game(tmp_path):
    search = {"method": "grid", "space": {"params.lr": {"choice": [1e-6, 0.01]}}}
    search |= {"finalist_seeds": 0, "confirm_seeds": 0}
    settings = agents.settings_of(params={"lr": 1e-6}, steps=192, search=search)
    resolved = resolve(
        agents.named(agents.Echo), keyword_layer(settings | {"storage": str(tmp_path)})
    )
    result = tune_here(RunFolder.create(with_search(resolved).experiment, "", kind="tune"))
    assert result.best_settings == {"params.lr": 0.01}
    assert rollyard.evaluate(result).lead_over_baseline_ci95[0] > 0
