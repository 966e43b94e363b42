"""Whole trials on envs where a wrong score would otherwise go unnoticed."""

import json

import pytest
import ray

from rollyard import InputError, load_policy
from rollyard.cli.summary import score_text
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve, to_yaml
from rollyard.core.errors import RollyardError
from rollyard.launch.executor import TrialActor
from rollyard.storage.journal import series
from rollyard.storage.run_folder import RunFolder
from rollyard.training.trial import Trial
from tests.contract.test_trial import next_report
from tests.trials import checked, events_in, finish, reports_of, scratch_run

SMALL = {"steps": 3200, "params.num_envs": 2, "params.rollout_steps": 80, "params.lr": 0.01}
SMALL |= {"evaluation": {"episodes": 20, "every": 1600}}


def ready(name, **settings):
    experiment = resolve(f"tests.simulators:{name}", keyword_layer(SMALL | settings)).experiment
    return checked(experiment).experiment


def score_of(experiment):
    return finish(Trial(experiment, scratch_run().checkpoints))[1].score


def test_copies_that_share_state_learn_in_processes_of_their_own():
    experiment = ready("SharedLamp")
    assert experiment.resources.env_copies == "one_per_process"
    assert score_of(experiment).return_mean == 10


@pytest.mark.parametrize("algorithm", ["ppo", "rllib_ppo"])
def test_no_two_open_copies_share_their_indices(algorithm, tmp_path):
    config = {"address": str(hash(tmp_path))}
    experiment = ready("ListeningByIndex", env_config=config, algorithm=algorithm)
    assert score_of(experiment).return_mean == 10


@pytest.mark.slow
def test_no_two_trials_on_a_machine_share_their_indices(tmp_path):
    experiment = ready("ListeningByIndex", env_config={"address": str(hash(tmp_path))})
    own = Trial(experiment, scratch_run().checkpoints)
    other = ray.remote(TrialActor).remote({"experiment": to_yaml(experiment), "folder": tmp_path})
    assert (own.advance().error, next_report(other).error) == (None, None)
    own.close()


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
    with pytest.raises(RollyardError, match="the licence server said no") as error:
        score_of(resolve("tests.simulators:OnlyInFirstWorker", layer).experiment)
    assert "IndexError" not in str(error.value)


def test_a_policy_that_is_better_sampled_records_that_and_is_scored_so(tmp_path):
    store = RunFolder(tmp_path).checkpoints
    reports = reports_of(Trial(ready("Alternating"), store))
    score, drafts = reports[-1].summary.score, [each.policy for each in reports if each.policy]
    assert (score.sampled, score.return_mean, score.warnings) == (
        True,
        pytest.approx(4.5, abs=1),
        [],
    )
    assert "Actions  sampled" in score_text(score, [])
    store.unpack_draft(drafts[-1], tmp_path / "policy")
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

    store = RunFolder(tmp_path).checkpoints
    first = next(report for report in reports_of(Trial(dial(100), store)) if report.checkpoint)
    store.commit(first.checkpoint)
    reports = reports_of(Trial(dial(0), store, attempt=2))
    assert reports[0].score == pytest.approx(first.score - 1000)
    evaluations = series(events_in(reports), "eval/return_mean")
    best_step, best = max(evaluations, key=lambda point: point[1])
    assert best > reports[0].score
    assert reports[-1].summary.policy_env_steps == best_step
