import numpy as np
import pytest

from rollyard.cli.summary import scored_on
from rollyard.config.schema import Experiment
from rollyard.core import scores
from rollyard.core.records import Summary, TrialReport
from rollyard.core.scores import Score
from rollyard.storage.run_folder import RunFolder
from rollyard.tasks.env.single.score import ScoreSettings, score
from rollyard.training.recorder import Recorder
from tests.known_envs import Dial
from tests.tasks import Recall, Shelves
from tests.trials import scratch_run
from tests.unit.test_learning_tasks import QUICK
from tests.workbench import Workbench


def findings(name, values, is_poor=True, **settings):
    events = [
        {"kind": "metrics", "step": step, "values": {name: value}}
        for step, value in enumerate(values, start=1)
    ]
    run = RunFolder.create(Experiment(env="A", storage=str(scratch_run().path)), "")
    params = {"num_envs": 1, "rollout_steps": 2}  # so that the budget is not what is blamed
    recorder = Recorder(run, Experiment(env="A", steps=len(values), params=params, **settings))
    score = Score(100, 20, (5 if is_poor else 15, 25), 10, 20, 0)
    recorder.record(TrialReport(tuple(events), summary=Summary(1, 1, 1, 20, score)))
    return " ".join(text for text in recorder.warnings if text not in score.warnings)


class Lottery(Dial):
    def step(self, action):
        return self._show(), self.np_random.normal(), True, False, {}


@pytest.mark.parametrize(("env", "is_warned"), [(Lottery, True), (Recall, False)])
def test_a_critic_that_explains_nothing_is_named(env, is_warned):
    reports = Workbench(env, policy={"frames": 6}, **QUICK).train(8000)
    explained = np.nan_to_num([report["explained_variance"] for report in reports])
    assert ("critic did not learn" in findings("value/explained_variance", explained)) == is_warned


def test_a_critic_is_not_blamed_for_the_noise_of_a_solved_task():
    assert findings("value/explained_variance", [0] * 5 + [0.8] * 5 + [-3] * 50) == ""


@pytest.mark.parametrize("name", ["update/entropy", "update/action_std"])
def test_only_an_early_and_lasting_collapse_of_entropy_is_named(name):
    assert "collapsed by step 3," in findings(name, [1, 0.5] + [0.001] * 8)
    assert findings(name, [1] * 8 + [0.001] * 2) == ""
    assert findings(name, [1, 0.001] + [0.5] * 8) == ""


def test_an_info_key_that_never_came_is_named():
    text = findings("info/cost/mean", [1] * 3, info_metrics=["cost", "cots"])
    assert text == "info_metrics: no step's info had a number under cots."


def test_a_baseline_plays_the_same_episodes_with_a_fresh_instance_for_each():
    bench = Workbench(Recall)
    result = score(
        bench.policy(),
        bench.source,
        ScoreSettings(100, 0, num_envs=3, baseline="tests.tasks:Remembers"),
    )
    assert result.baseline_return_mean == 1
    assert np.mean(result.lead_over_baseline_ci95) == pytest.approx(result.return_mean - 1)
    assert "This policy is worse than the baseline." in result.warnings


def test_a_tie_with_the_baseline_is_not_called_a_win():
    bench = Workbench(Shelves, **QUICK)
    bench.train(5000)
    result = score(
        bench.policy(), bench.source, ScoreSettings(20, 0, baseline="tests.tasks:highest_open")
    )
    assert result.lead_over_baseline_ci95 == (0, 0)
    assert result.warnings == ["This policy is not clearly better than the baseline."]


def test_a_good_result_gets_no_warning_of_its_critic_or_its_entropy():
    assert findings("value/explained_variance", [0] * 20, is_poor=False) == ""
    assert findings("update/entropy", [1] + [0.001] * 9, is_poor=False) == ""
    assert not scores.is_poor(Score(100, 19.9, (19.8, 20), 10, 20, 0))
    assert scores.is_poor(Score(100, 10.2, (9.8, 10.6), 10, 20, 0))


def test_a_schedule_that_ends_on_another_env_than_is_scored_is_named(tmp_path):
    settings = {"env_config": {"wind": 0}, "schedule": {5: {"env_config.wind": 3}}}
    text = findings("train/episodes", [1] * 10, **settings)
    assert (
        'scored on env_config {"wind": 0}, but the schedule ended training on {"wind": 3}' in text
    )
    assert findings("train/episodes", [1] * 4, **settings) == ""
    as_trained = {"env_config": {"wind": 3}}
    assert findings("train/episodes", [1] * 10, evaluation=as_trained, **settings) == ""
    run = RunFolder.create(Experiment(env="A", storage=str(tmp_path), **settings), "")
    assert scored_on(run) == [("Env", 'scored with env_config {"wind": 0}')]
