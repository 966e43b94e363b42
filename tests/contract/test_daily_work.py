"""Scenarios, objectives, stopping, curricula and callbacks, in whole runs and sweeps."""

import contextlib
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

import rollyard
from rollyard import InputError, RunError
from rollyard.api import managing
from rollyard.cli import summary
from rollyard.config.layers import keyword_layer
from rollyard.launch.resuming import extended
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.training.recorder import Recorder
from rollyard.training.trial import Trial
from tests.e2e.command import curve
from tests.market import SMALL, Market, Watch
from tests.sweeps import new_sweep, tune_here
from tests.trials import experiment_of, go_on, scratch_run, train

MARKET, RULE = "tests.market:Market", "tests.market:sell_high"
LIMITED = {"maximize": "info.profit", "subject_to": {"info.wear": "<= 6"}}
QUICK = {"params.lr": 1e-2, "params.gamma": 0.1, "params.epochs": 4, "evaluation.every": 1280}
CURVES = "train/return_mean", "eval/return_mean", "update/policy_loss"


def sweep(folder, space, seeds=5, **settings):
    search = {"method": "grid", "prune": False, "confirm_seeds": seeds, "space": space}
    search |= {"finalists": 2, "finalist_seeds": 1}
    return tune_here(new_sweep(folder, MARKET, search, **QUICK | settings))


def test_a_policy_that_wins_in_training_and_loses_in_a_scenario_is_warned_of():
    scenarios = {"slump": {"low": -1}, 2025: {"low": 2}, "gap": {"breaks_at": 7}}
    evaluation = {"baseline": RULE, "scenarios": scenarios, "episodes": 4}
    result, _ = train(MARKET, **SMALL, evaluation=evaluation)
    assert (result.eval_return_mean, result.score.baseline_return_mean) == (20, 15)
    slump = result.scenarios["slump"]
    assert (slump.return_mean, slump.baseline_return_mean) == (10, 15)
    assert slump.lead_over_baseline_ci95 == (-5, -5)
    assert result.scenarios["2025"].return_mean == 25
    lost, failed = result.warnings
    assert lost.endswith("trained for, but is worse than that in the scenario slump.")
    assert failed.startswith("The scenario gap has no score")
    assert curve(result.run_dir, "scenario/slump/return_mean") == [(2560, 10)]
    assert "Scenario slump: 10  (95% interval 10 to 10; baseline 15" in summary.run_text(result)
    assert list(slump.table["baseline_return"]) == [15] * 4

    again = rollyard.evaluate(result)
    assert again.scenarios == result.scenarios
    assert rollyard.evaluate(result, env_config={"low": -1}).return_mean == 10
    assert rollyard.evaluate(result, evaluation={"scenarios": None}).scenarios == {}
    rule = rollyard.evaluate(RULE, env=result.run_dir / "experiment.yaml")
    assert (rule.return_mean, rule.baseline_return_mean) == (15, None)


@pytest.mark.slow
def test_changing_a_scenario_changes_no_choice(tmp_path):
    space, found = {"params.lr": {"choice": [1e-8, 3e-3, 1e-2]}}, []
    # In the first the best trial loses most, in the second it gains most, and the third fails.
    for changes in ({"low": -100}, {"low": 100}, {"breaks_at": 7}):
        settings = {"env_config.noise": 1, "params.lr": 1e-8, "evaluation.every": 256}
        result = sweep(tmp_path, space, 2, **settings, **{"evaluation.scenarios.next": changes})
        records = RunFolder(result.run_dir).trial_records()
        choices = [(each.name, each.score, each.rerun_score) for each in records]
        weights = (result.policy_dir / "weights.safetensors").read_bytes()
        found.append((result, (choices, weights, result.best_settings, result.confirmation)))
    assert found[0][1] == found[1][1] == found[2][1]
    losing, winning, failing = (result for result, _ in found)
    assert losing.scenarios["next"].return_mean < -400 < 400 < winning.scenarios["next"].return_mean
    assert losing.scenarios["next"].scores.keys() == losing.confirmation.best.scores.keys()
    assert losing.scenarios["next"].lead_over_start_ci95 is not None
    assert any("scenario next has no score" in text for text in failing.warnings)


@pytest.mark.slow
def test_a_constrained_sweep_picks_another_winner_than_the_unconstrained_one(tmp_path):
    space = {"env_config.wear_cost": {"choice": [0, 2, 4]}}
    settings = {"env_config.wear_cost": 0, "evaluation.baseline": RULE}
    free = sweep(tmp_path, space, 1, **settings, objective={"maximize": "info.profit"})
    limited = sweep(tmp_path, space, **settings, objective=LIMITED)
    assert free.best_settings == {"env_config.wear_cost": 0}
    assert limited.best_settings == {"env_config.wear_cost": 2}
    assert (limited.confirmation.best.iqm, limited.confirmation.baseline.iqm) == (15, None)
    assert limited.verdict.startswith("Tuning helped: on new seeds only the chosen settings meet")
    assert list(limited.trials["meets_constraints"]) == [True, True, False]
    assert rollyard.evaluate(limited).objective.constraints == {"info.wear": 5}
    assert "a run counts as failed unless info.wear <= 6" in summary.sweep_text(limited)


def test_a_sweep_in_which_nothing_meets_the_constraints_names_no_winner(tmp_path):
    objective = {"subject_to": {"info.profit": ">= 21"}}
    result = sweep(tmp_path, {"params.lr": {"choice": [3e-3, 1e-2]}}, objective=objective)
    assert result.verdict == "No trial met the constraints, so there is no winner."
    assert (result.policy_dir, result.best_experiment, result.best_settings) == (None, None, {})
    assert not (result.run_dir / "policy").exists()
    assert not (result.run_dir / "best.yaml").exists()
    assert "rollyard evaluate" not in summary.sweep_text(result)
    with pytest.raises(InputError, match="it named no winner"):
        rollyard.load_policy(result)


def test_the_objective_chooses_the_checkpoint():
    evaluation = {"every": 128, "episodes": 4}
    settings = SMALL | {"env_config": {"wear_cost": -1}, "evaluation": evaluation, "seed": 1}
    by_return, _ = train(MARKET, **settings)
    by_wear, _ = train(MARKET, **settings, objective={"minimize": "info.wear"})
    assert (by_return.eval_return_mean, by_return.policy_env_steps) == (30, 2560)
    # It soon learns always to sell, so it wore least at its first evaluation.
    assert (by_wear.eval_return_mean, by_wear.policy_env_steps) == (20, 128)
    assert by_wear.score.objective.mean == 5
    assert curve(by_wear.run_dir) == curve(by_return.run_dir)

    impossible, _ = train(MARKET, **SMALL, objective={"subject_to": {"info.profit": "> 20"}})
    assert impossible.score.objective.broken == ["info.profit is 20 and must be > 20"]
    assert "No checkpoint met the constraints, so there is no winner" in " ".join(
        impossible.warnings
    )
    assert rollyard.evaluate(impossible, objective=None).objective is None
    assert "counts as failed, since it breaks a constraint: info.profit is 20" in " ".join(
        rollyard.compare(impossible).warnings
    )
    with pytest.raises(InputError, match=r"Did you mean info\.wear"):
        rollyard.evaluate(by_return, objective={"subject_to": {"info.waer": "<= 1"}})
    assert rollyard.evaluate(lambda _: 0, env=MARKET, objective=LIMITED).objective.broken == []


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_finished_run_that_is_trained_longer_equals_one_that_was_longer_from_the_start(algorithm):
    params = {"lr_schedule": "constant"}
    if algorithm == "dqn":
        params |= {"learning_starts": 256, "exploration_share": 1e-9, "minibatch_size": 16}
    settings = {"algorithm": algorithm, "evaluation.every": 256, "preset": "none"}
    settings["params"] = params | {"num_envs": 4, "rollout_steps": 32}
    short, _ = train("CartPole-v1", **settings, steps=512)
    run = RunFolder(short.run_dir)
    longer = go_on(run, extended(run, keyword_layer({"steps": 1024})))
    assert run.experiment().steps == 1024

    def batches_at(name):  # RLlib's last batch is whole, so it may pass a milestone a little
        return [step // 128 for step, _ in curve(run.path, name)]

    assert batches_at("final/return_mean") == [4, 8]
    assert batches_at("eval/return_mean") == [2, 4, 6, 8]
    assert longer.env_steps // 128 == 8
    if algorithm == "ppo":  # RLlib's runners start new episodes
        whole, _ = train("CartPole-v1", **settings, steps=1024)
        assert [curve(run.path, n) for n in CURVES] == [curve(whole.run_dir, n) for n in CURVES]
    for wrong, says in (({"steps": 1024}, "has taken 1,0"), ({"params.lr": 1}, "cannot change")):
        with pytest.raises(InputError, match=says):
            extended(run, keyword_layer(wrong))


def interrupted_at(env_steps, **settings):
    """A run that was cut short just after the checkpoint at that step."""
    experiment = experiment_of(MARKET, **SMALL | settings, storage=str(scratch_run().path))
    run = RunFolder.create(experiment, "")
    recorder = Recorder(run, experiment)
    with contextlib.closing(Trial(experiment, run.checkpoints)) as trial:
        while journal.Frontier(run.events()).env_steps < env_steps:
            recorder.record(trial.advance())
    recorder.end(journal.KILLED)
    return run


def test_a_run_that_fails_in_training_longer_is_finished_again_by_its_earlier_steps():
    settings = SMALL | {"steps": 512, "evaluation": {"every": 128, "episodes": 4}}
    first, _ = train(MARKET, **settings, callbacks=["tests.market:FailsAtSeven"])
    run = RunFolder(first.run_dir)
    with pytest.raises(RunError, match="Seven is too many"):
        go_on(run, extended(run, keyword_layer({"steps": 2048})))
    again = go_on(run, extended(run, keyword_layer({"steps": 512})))
    assert (again.env_steps, again.score) == (768, rollyard.evaluate(again))


def test_a_run_that_has_passed_its_last_stage_can_be_trained_longer():
    passed, _ = train(MARKET, **SMALL | {"steps": 1280}, curriculum=[{"until_return": 0}])
    assert (passed.stopped_by, passed.env_steps) == ("curriculum", 128)
    run = RunFolder(passed.run_dir)
    longer = go_on(run, extended(run, keyword_layer({"steps": 1536})))
    assert (longer.stopped_by, longer.env_steps) == (None, 1536)


def test_a_plateau_stops_training_and_its_count_survives_a_resume():
    settings = {
        "steps": 10**6,
        "stop": {"patience": 4},
        "evaluation": {"every": 128, "episodes": 4},
    }
    whole, _ = train(MARKET, **SMALL | settings)
    evaluations = [value for _, value in curve(whole.run_dir, "eval/return_mean")]
    assert whole.stopped_by == "stop.patience"
    assert evaluations.index(20) == len(evaluations) - 5
    run = interrupted_at(whole.env_steps - 256, **settings)
    assert go_on(run).env_steps == whole.env_steps
    longer = go_on(run, extended(run, keyword_layer({"stop.patience": 2})))
    assert longer.env_steps == whole.env_steps + 256


def test_a_time_budget_stops_training_and_the_result_says_that_it_depends_on_the_clock():
    result, _ = train(MARKET, **SMALL | {"steps": 10**4}, stop={"minutes": 1e-9})
    assert (result.stopped_by, result.env_steps) == ("stop.minutes", 128)
    assert any("depends on the clock" in text for text in result.warnings)
    with pytest.raises(InputError, match=r"ended by stop\.minutes"):
        extended(RunFolder(result.run_dir), keyword_layer({"steps": 10**5}))


def test_a_curriculum_advances_on_its_own_evaluation_and_survives_a_resume():
    stages = [
        {"env_config": {"low": 10}, "until_return": 65},
        {"env_config": {"low": 5}, "until_return": 40},
        {"env_config": {"low": 2}, "until_return": 99},
        {"env_config": {"low": -2}},
    ]
    settings = {"curriculum": stages, "evaluation": {"every": 256, "episodes": 4}, "steps": 2560}
    whole, _ = train(MARKET, **SMALL | settings)
    stage_at = dict(curve(whole.run_dir, "curriculum/stage"))
    passed = [
        step
        for step, reached in curve(whole.run_dir, "curriculum/return_mean")
        if reached >= stages[stage_at[step] - 1]["until_return"]
    ]
    assert [(stage_at[step], stage_at[step + 128]) for step in passed] == [(1, 2), (2, 3)]
    # Always selling earns 65, 40, 25 and 5 in the four stages. The last one is what is scored.
    assert max(value for _, value in curve(whole.run_dir, "train/return_max")) == 65
    assert curve(whole.run_dir, "train/return_mean")[-1] == (2560, 25)
    assert curve(whole.run_dir, "eval/return_mean")[-1] == (2560, 5)
    assert "Training ended in stage 3 of the curriculum's 4" in " ".join(whole.warnings)

    run = interrupted_at(passed[0], **settings)
    go_on(run)
    assert dict(curve(run.path, "curriculum/stage"))[passed[0] + 128] == 2


def test_callbacks_add_metrics_keep_their_state_over_a_resume_and_change_no_curve():
    settings = {"evaluation": {"every": 1280, "episodes": 4}}
    plain, _ = train(MARKET, **SMALL, **settings)
    watched, _ = train(MARKET, **SMALL, **settings, callbacks=[Watch], tensorboard=True)
    assert [curve(watched.run_dir, n) for n in CURVES] == [curve(plain.run_dir, n) for n in CURVES]
    assert curve(watched.run_dir, "custom/action") == [(1280, 1), (2560, 1)]

    run = interrupted_at(1280, **settings, callbacks=["tests.market:Watch"])
    go_on(run)
    assert curve(run.path, "custom/reports") == [(128 * n, n) for n in range(1, 21)]
    assert sum("Watch.lock cannot be pickled" in e.get("text", "") for e in run.events()) == 2

    (file,) = (watched.run_dir / "tensorboard").iterdir()
    points, content = [], file.read_bytes()
    while content:  # a length and its checksum, then an event and its checksum
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        points += [
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "custom/steps"
        ]
    assert points == [(step, step) for step in range(128, 2561, 128)]


def test_a_callback_can_stop_the_run_which_is_then_scored():
    result, _ = train(MARKET, **SMALL, callbacks=["tests.market:StopAtFive"])
    assert (result.stopped_by, result.env_steps) == ("callback", 640)
    assert result.eval_return_mean == rollyard.evaluate(result).return_mean


def test_what_no_file_defines_is_stored_with_the_run(tmp_path):
    def wrap(env):
        return Market(low=2)

    def sales(steps):
        return steps["action"].sum()

    settings = {"wrappers": [wrap], "evaluation": {"baseline": lambda observation: 0}}
    settings["objective"] = {"subject_to": {sales: "<= 10"}}
    runs = [train(MARKET, **SMALL, **settings, seed=n, storage=tmp_path / "a")[0] for n in (0, 1)]
    assert [group.estimate.seeds for group in rollyard.compare(*runs).groups] == [2]
    moved = runs[0].run_dir.rename(tmp_path / "moved")
    score = rollyard.evaluate(moved)
    assert (score.return_mean, score.baseline_return_mean) == (25, 0)
    assert score.objective.constraints == {"sales": 10}


def test_compare_scores_every_seed_again_on_changed_settings(tmp_path):
    for cost in (0, 2):
        for seed in range(2):
            train(
                MARKET,
                **SMALL,
                env_config={"wear_cost": cost},
                seed=seed,
                storage=tmp_path / str(cost),
            )
    folders = tmp_path / "0", tmp_path / "2"
    assert rollyard.compare(*folders).groups[1].comparison is None  # their envs differ
    first, second = rollyard.compare(*folders, env_config={"wear_cost": 0, "low": -1}).groups
    assert (first.estimate.scores, second.estimate.scores) == ({0: 10, 1: 10}, {0: 15, 1: 15})
    assert second.comparison.lead == 5


@pytest.mark.slow
def test_what_init_writes_trains_as_it_is_and_beats_its_heuristic(tmp_path):
    _, experiment = managing.init(tmp_path / "new project")
    result, notices = train(experiment, evaluation={"episodes": 20})
    assert result.score.lead_over_baseline_ci95[0] > 0
    assert (notices, list(result.scenarios)) == ([], ["cold"])
    with pytest.raises(InputError, match="exists, and is left as it is"):
        managing.init(experiment.parent)
