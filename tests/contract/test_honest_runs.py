"""Whole trials on envs that used to give a wrong score without a word."""

import json

import pytest
import ray

from rollyard import InputError, load_policy
from rollyard.cli.summary import of_score
from rollyard.experiment.layers import keyword_layer
from rollyard.experiment.loading import resolve, to_yaml
from rollyard.policy.score import Score
from rollyard.sweep.preflight import Plan, checked
from rollyard.sweep.trial import Trial
from rollyard.tracking.journal import series
from rollyard.tracking.run_folder import RunFolder

SMALL = {"steps": 3200, "params.num_envs": 2, "params.rollout_steps": 80, "params.lr": 0.01}
SMALL |= {"evaluation": {"episodes": 20, "every": 1600}}


def ready(name, **settings):
    experiment = resolve(f"tests.simulators:{name}", keyword_layer(SMALL | settings)).experiment
    return checked(Plan(experiment)).experiment


def results_of(experiment, **config):
    trial, results = Trial({"experiment": to_yaml(experiment)} | config), []
    while not (results and results[-1]["done"]):
        results.append(trial.train())
    trial.stop()
    return results


def score_of(experiment, **config):
    last = results_of(experiment, **config)[-1]
    assert "error" not in last, last["error"]
    return Score(**last["summary"]["score"])


def test_copies_that_share_state_learn_in_processes_of_their_own():
    experiment = ready("SharedLamp")
    assert experiment.resources.env_copies == "one_per_process"
    assert score_of(experiment).return_mean == 10


@pytest.mark.parametrize("algorithm", ["ppo", "rllib_ppo"])
def test_no_two_open_copies_of_two_trials_share_their_indices(algorithm, tmp_path):
    config = {"address": str(hash(tmp_path))}
    experiment = ready("ListeningByIndex", env_config=config, algorithm=algorithm)
    assert score_of(experiment).return_mean == 10
    if algorithm == "ppo":
        other = ray.remote(Trial).remote({"experiment": to_yaml(experiment)})
        own = Trial({"experiment": to_yaml(experiment)})
        assert "error" not in own.train() | ray.get(other.train.remote())
        own.stop()


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_simulator_that_allows_one_copy_on_a_machine_learns(runners, tmp_path):
    settings = {"params.num_envs": 1, "resources.env_runners": runners}
    experiment = ready("Listening", env_config={"address": str(hash(tmp_path))}, **settings)
    assert score_of(experiment).return_mean == 10


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "refused"), [("ppo", 1), ("ppo", 2), ("rllib_ppo", 1)])
def test_an_envs_own_error_in_a_remote_runner_is_shown(algorithm, refused):
    settings = {"env_config": {"refused": refused}, "resources.env_runners": refused}
    layer = keyword_layer(SMALL | settings | {"algorithm": algorithm})
    error = results_of(resolve("tests.simulators:OnlyInFirstWorker", layer).experiment)[-1]["error"]
    assert "the licence server said no" in error
    assert "IndexError" not in error


def test_a_policy_that_is_better_sampled_records_that_and_is_scored_so(tmp_path):
    results = results_of(ready("Alternating"))
    score = Score(**results[-1]["summary"]["score"])
    assert (score.sampled, score.return_mean, score.warnings) == (
        True,
        pytest.approx(4.5, abs=1),
        [],
    )
    assert "Actions  sampled" in of_score(score, [])
    files = [result["policy"] for result in results if "policy" in result][-1]
    RunFolder(tmp_path).write_policy(dict(files))
    assert json.loads((tmp_path / "policy/policy.json").read_text())["format_version"] == 2
    policy = load_policy(tmp_path / "policy")
    policy.reset(seed=0)
    assert {policy.act(0) for _ in range(30)} >= {0, 1}
    assert len({policy.act(0, sample=False) for _ in range(30)}) == 1


@pytest.mark.parametrize(
    ("name", "actions", "sampled"),
    [("Alternating", "greedy", False), ("Signal", "sampled", True), ("Signal", "auto", False)],
)
def test_the_way_to_act_can_be_set(name, actions, sampled):
    score = score_of(ready(name, **{"evaluation.actions": actions}))
    assert score.sampled == sampled
    assert score.return_mean == 0 if name == "Alternating" else score.return_mean > 9


def test_action_values_cannot_be_sampled():
    with pytest.raises(InputError, match="no distribution to sample"):
        ready("Signal", algorithm="dqn", **{"evaluation.actions": "sampled"})


def test_a_resume_scores_the_kept_best_again_on_the_env_as_it_is_now(tmp_path):
    def dial(bonus):
        settings = SMALL | {"env_config": {"bonus": bonus}, "steps": 6400}
        return resolve("tests.known_envs:Dial", keyword_layer(settings)).experiment

    first = next(result for result in results_of(dial(100)) if "checkpoint" in result)
    RunFolder(tmp_path).checkpoints.add(first["checkpoint"])
    results = results_of(dial(0), folder=str(tmp_path), attempt=2)
    assert results[0]["score"] == pytest.approx(first["score"] - 1000)
    evaluations = series(
        [event for each in results for event in each["events"]], "eval/return_mean"
    )
    best_step, best = max(evaluations, key=lambda point: point[1])
    assert best > results[0]["score"]
    assert results[-1]["summary"]["policy_env_steps"] == best_step
