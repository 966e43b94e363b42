"""Training several agents, their score, and what can be done with the team."""

import contextlib
import json
import re
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import rollyard
from rollyard import InputError
from rollyard.cli.app import app
from rollyard.core.records import Evaluation
from rollyard.reports.figures import draw_learning_curve
from rollyard.reports.ratings import ratings_with_intervals
from rollyard.reports.report import report_of_run
from rollyard.storage.journal import series
from rollyard.storage.run_folder import RunFolder
from rollyard.training.state import TrialState
from rollyard.training.trial import Trial
from tests import games
from tests.simulated_gpu import GPU, simulated_gpu
from tests.trials import checked, events_in, experiment_of, reports_of, scratch_run, train
from tests.unit.test_serving import served

REPEAT, HIGHER, UNEQUAL = (f"tests.games:{name}" for name in ("Repeat", "Higher", "Unequal"))
TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3"
ON_POLICY = {"num_envs": 8, "rollout_steps": 16, "epochs": 4, "lr": 5e-3, "gamma": 0.5}
REPLAY = {"num_envs": 8, "rollout_steps": 4, "learning_starts": 200, "minibatch_size": 32}
REPLAY |= {"lr": 3e-3, "gamma": 0.5, "updates_per_step": 0.25}
PARAMS = dict.fromkeys(("ppo", "mappo"), ON_POLICY) | dict.fromkeys(
    ("dqn", "vdn", "qmix", "maddpg"), REPLAY
)
METRICS_PAGE = Path(__file__).parents[2] / "docs/metrics.md"


def trained(env, algorithm="ppo", steps=2048, **settings):
    settings = {"agents": {}, "params": PARAMS[algorithm], "evaluation.episodes": 20} | settings
    return train(env, algorithm=algorithm, steps=steps, **settings)[0]


@pytest.fixture(scope="module")
def echoes():
    return trained(REPEAT)


@pytest.fixture(scope="module")
def unequal():
    return trained(UNEQUAL, steps=4096, policy={"log_std_init": -1.5})


@pytest.fixture(scope="module")
def league():
    return trained(HIGHER, agents={"self_play": "league"})


@pytest.mark.parametrize("algorithm", PARAMS)
@pytest.mark.slow
def test_each_algorithm_learns_within_the_masks(algorithm):
    result = trained(REPEAT, algorithm)
    assert (result.score.return_mean, result.warnings) == (4, [])
    assert result.agent_return_means == {"echo_0": 4, "echo_1": 4}
    assert result.score.random_return_mean == pytest.approx(2, abs=0.6)
    logged = {key for event in result._folder.events() for key in event.get("values", ())}
    documented = re.findall(r"^\| `(\w+/[\w/]+)`", METRICS_PAGE.read_text(), re.M)
    assert {key.replace("echo_0", "NAME").replace("echo_1", "NAME") for key in logged} <= set(
        documented
    )


def test_agents_with_unequal_spaces_learn(unequal):
    assert unequal.score.return_mean > 0.85
    assert trained(UNEQUAL, "maddpg", 4096).score.return_mean > 0.85
    assert series(unequal._folder.events(), "policy/dial/update/action_std")


@pytest.mark.parametrize(
    ("algorithm", "policy"), [("mappo", {"memory": "lstm"}), ("qmix", {"frames": 2})]
)
def test_a_memory_task_is_learned(algorithm, policy):
    result = trained(REPEAT, algorithm, 6144, env_config={"delay": 1}, policy=policy)
    assert result.score.return_mean == 4


def test_qmix_finds_the_risky_plan():
    result = trained("benchmarks.games:TwoStepGame", "qmix", 20_000, params={})
    assert result.score.return_mean == 8


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        (TIC_TAC_TOE, "ppo", {"agents": {"self_play": "league", "league_size": 2, "sides": []}}),
        (TIC_TAC_TOE, "dqn", {"agents": {"self_play": "league", "sides": []}, "policy.frames": 2}),
        ("tests.games:Turns", "mappo", {"agents": {"sides": []}, "policy.memory": "gru"}),
        ("tests.games:Shifts", "vdn", {"agents": {"sides": ["*"]}}),
        ("tests.games:Walkers", "qmix", {"agents": {"sides": ["*"]}}),
        (
            REPEAT,
            "maddpg",
            {"agents": {"fixed": {"echo_0": "tests.games:Counting"}}, "env_config.delay": 2},
        ),
    ],
)
def test_a_resumed_trial_equals_an_unbroken_one(env, algorithm, settings):
    params = PARAMS[algorithm] | {"rollout_steps": 7}
    evaluation = {"every": 224, "periodic_episodes": 2, "episodes": 4}
    experiment = experiment_of(
        env, algorithm=algorithm, steps=896, params=params, evaluation=evaluation, **settings
    )
    experiment = checked(experiment).experiment
    whole = reports_of(Trial(experiment, scratch_run().checkpoints))
    with contextlib.closing(Trial(experiment, store := scratch_run().checkpoints)) as first:
        while not ((report := first.advance()).checkpoint and report.env_steps >= 448):
            pass
    store.commit(report.checkpoint)
    resumed = reports_of(Trial(experiment, store))

    def curve(reports):
        points = [event for event in events_in(reports) if event.get("step", 0) > 448]
        return [{k: v for k, v in each["values"].items() if "speed/" not in k} for each in points]

    assert curve(resumed) == curve(whole)
    assert len(curve(whole)) > 5
    assert vars(resumed[-1].summary.score) == vars(whole[-1].summary.score)


@pytest.mark.parametrize("algorithm", ["mappo", "dqn", "qmix", "maddpg"])
def test_a_gpu_trains_saves_and_exports_what_a_cpu_does(algorithm, tmp_path):
    params = PARAMS[algorithm] | {"engine": "torch"}
    experiment = experiment_of(REPEAT, algorithm=algorithm, agents={}, params=params)

    def weights_on(device):
        with contextlib.closing(experiment.spec.build_loop(experiment, device)) as trainer:
            trainer.train_until(224)
            (folder := tmp_path / device.type).mkdir()
            trainer.save(folder)
        with contextlib.closing(experiment.spec.build_loop(experiment, device)) as trainer:
            trainer.load(folder)
            trainer.train_until(256)
            return trainer.export_policy().policies["echo"]._network.tensors["layers.0.weight"]

    with simulated_gpu() as counts:
        on_gpu = weights_on(GPU)
    assert counts["uploads"] > 0
    assert on_gpu == pytest.approx(weights_on(torch.device("cpu")), abs=1e-5)


def test_images_train_and_a_run_starts_from_another(echoes):
    result = trained(UNEQUAL, "mappo", 256, env_config={"pictures": True})
    assert rollyard.load_policy(result).for_agent("switch")._encoder.images
    for algorithm in ("mappo", "maddpg"):
        result = trained(REPEAT, algorithm, 128, init_from=str(echoes.run_dir))
        assert series(result._folder.events(), "eval/return_mean")[0] == (0, 4)
    with pytest.raises(InputError, match="init_from: a policy of ppo acts in a way"):
        trained(REPEAT, "qmix", init_from=str(echoes.run_dir))


def test_rivals_are_scored_against_an_opponent_from_every_seat(league):
    assert series(league._folder.events(), "train/return_mean")[-1][1] < 0.3
    assert (league.score.opponent, league.score.losses) == ("random", 0)
    assert league.score.return_mean == league.score.wins / 20 > 0.4
    score = rollyard.evaluate(league, episodes=7, opponent=games.middle_in_the_north)
    assert (score.episodes, score.wins, score.draws, score.losses) == (8, 4, 4, 0)
    assert (score.return_mean, score.agent_return_means) == (0.5, {"north": 0, "south": 1})
    assert score.table[["seat", "outcome"]][:2].values.tolist() == [
        ["north", "draw"],
        ["south", "win"],
    ]
    against_itself = rollyard.evaluate(league, opponent=league)
    assert (against_itself.draws, against_itself.return_ci95) == (20, (0, 0))
    assert "Every round had the same result" in against_itself.warnings[0]
    assert rollyard.trajectories(league, episodes=3)["episode"].tolist() == [0, 0, 1, 1, 2, 2]


def test_a_later_team_is_kept_only_while_it_is_within_its_margin_of_the_peak():
    state, kept = TrialState(), []
    for score in (0.9, 0.6, 0.3, 0.7, 1.0, 0.6):
        state.consider(Evaluation(None, score, margin=0.35))
        kept.append((state.best.return_mean, state.evaluations_without_gain))
    assert kept == [(0.9, 0), (0.6, 1), (0.6, 2), (0.7, 3), (1.0, 0), (1.0, 1)]


def test_the_command_gives_wins_draws_and_losses(league):
    arguments = ["evaluate", str(league.run_dir), "--opponent", "tests.games:middle", "--json"]
    reply = CliRunner().invoke(app, arguments)
    fields = json.loads(reply.stdout)
    assert [fields[key] for key in ("wins", "draws", "losses")] == [20, 0, 0]
    assert fields["agent_return_means"] == {"north": 1, "south": 1}
    assert "20 won, 0 drawn and 0 lost  (against tests.games:middle)" in reply.stderr


def test_a_rule_is_scored_on_a_game_that_nothing_says_has_several_agents():
    score = rollyard.evaluate(games.middle, env=HIGHER, episodes=600)
    assert [score.wins, score.draws, score.losses] == pytest.approx([200] * 3, abs=40)


def test_fixed_agents_are_a_rule_a_run_or_random_and_are_not_in_the_score(echoes):
    fixed = {"echo_0": str(echoes.run_dir), "echo_1": "random", "echo_2": games.low}
    settings = {"agents": {"fixed": fixed}, "env_config": {"count": 4, "own_rewards": True}}
    result = trained(REPEAT, **settings, **{"evaluation.baseline": games.low})
    assert result.score.return_mean == 4
    expected = {"echo_0": 4, "echo_1": 2, "echo_2": 2, "echo_3": 4}
    assert result.agent_return_means == pytest.approx(expected, abs=0.6)
    assert result.score.baseline_return_mean == pytest.approx(2, abs=0.6)
    team = rollyard.load_policy(result)
    assert team.act({"echo_0": 1, "echo_3": 1}, action_mask={"echo_3": [1, 1, 0]}) == {"echo_3": 1}
    with pytest.raises(InputError, match="echo_0 was a fixed agent"):
        team.for_agent("echo_0")


def test_a_team_is_scored_with_more_agents_than_it_was_trained_with(echoes):
    score = rollyard.evaluate(echoes, **{"evaluation.scenarios": {"crowd": {"count": 5}}})
    assert score.scenarios["crowd"].agent_return_means == {f"echo_{i}": 4 for i in range(5)}
    with pytest.raises(InputError, match="The two must agree"):
        rollyard.evaluate(echoes, env=HIGHER)


def decisions_of_late(steps):
    return (steps["agent"] == "late").sum()


def test_an_objective_is_measured_over_the_scored_agents():
    objective = {"minimize": "info.time", "subject_to": {decisions_of_late: "< 2"}}
    settings = {"agents": {"sides": ["*"]}, "evaluation.baseline": games.low}
    result = trained("tests.games:Shifts", steps=128, objective=objective, **settings)
    found, expected = result.score.objective, ((1 + 2) + (1 + 2 + 3 + 4 + 5) + (4 + 5)) / 3
    assert (found.mean, found.baseline_mean) == (expected, expected)
    assert found.broken == ["decisions_of_late is 2 and must be < 2"]
    assert series(result._folder.events(), "eval/objective")[-1] == (128, expected)


def test_the_report_shows_each_agent_and_the_results_between_versions(league):
    run = RunFolder(league.run_dir)
    draw_learning_curve(run.events(), "higher", run.curve_file)
    report = report_of_run(run, run.score(), [])
    assert len(report.matches) == 5
    assert list(report.matches[-1])[:3] == ["player", "rating", "95% interval"]
    assert b"north" in report.agent_curves
    assert "Against each other" in report.as_html()


def test_ratings_are_the_odds_of_the_results():
    results = np.zeros((3, 3, 3))
    for one, other, odds in ((0, 1, 10), (1, 2, 10), (0, 2, 100)):
        results[one, other] = np.array([odds, 0, 1]) * 1e5 / (odds + 1)
        results[other, one] = results[one, other, ::-1]
    ratings, intervals = ratings_with_intervals(results)
    assert ratings == pytest.approx([400, 0, -400], abs=0.5)
    assert np.ptp(intervals, axis=1).max() < 10
    _, (first, _) = ratings_with_intervals(
        np.array([[[0, 0, 0], [2, 0, 1]], [[1, 0, 2], [0, 0, 0]]])
    )
    assert first[0] < 0 < first[1]


def test_compare_plays_runs_against_each_other(league, tmp_path):
    untrained = trained(HIGHER, steps=128, params={"lr": 1e-9}, **{"evaluation.actions": "sampled"})
    result = rollyard.compare(league, untrained, report=tmp_path / "page.html")
    strong, weak = result.ratings
    assert (strong.run, strong.name) == (league.run_dir, "A seed 0")
    assert strong.rating == pytest.approx(-weak.rating)
    assert weak.ci95[1] < 0 < strong.ci95[0]
    assert strong.results["B seed 0"][2] == 0
    assert "Against each other" in result.report.read_text()


def test_a_team_acts_for_any_of_its_agents_and_each_has_an_ordinary_policy(unequal, tmp_path):
    team = rollyard.load_policy(unequal)
    team.save(tmp_path / "team")
    team.for_agent("dial").save(tmp_path / "dial")
    shown = {"dial": {"goal": [0.5]}, "switch": [255, 255]}
    actions = rollyard.load_policy(tmp_path / "team").act(shown)
    assert actions == {"dial": pytest.approx([0.5], abs=0.2), "switch": 1}
    assert team.act({"switch": [0, 0]}) == {"switch": 0}
    assert rollyard.load_policy(tmp_path / "dial").act(shown["dial"]) == actions["dial"]
    for given, message in (
        ({"swich": [0, 0]}, "no agent 'swich'. Did you mean switch"),
        ({"switch": [0]}, r"For switch: observation has shape \(1,\)"),
        ([0, 0], "a dict of observations by agent"),
    ):
        with pytest.raises(InputError, match=message):
            team.act(given)
    description = tmp_path / "team/policy.json"
    description.write_text(
        description.read_text().replace('"format_version": 1', '"format_version": 3')
    )
    with pytest.raises(InputError, match="Upgrade Rollyard"):
        rollyard.load_policy(tmp_path / "team")


def test_agents_that_share_a_policy_have_their_own_memory_and_luck():
    result = trained(REPEAT, steps=3072, env_config={"delay": 1}, policy={"frames": 2})
    team, masks = rollyard.load_policy(result), dict.fromkeys(("echo_0", "echo_1"), (1, 1, 0))
    with served(team) as ask:
        for session, first in (("a", 0), ("b", 1)):
            shown = {"echo_0": first, "echo_1": 1 - first}
            ask(json={"observation": shown, "action_mask": masks, "session": session})
        bad = ask(
            json={"observation": {"echo_0": 2, "echo_1": 9}, "action_mask": masks, "session": "a"}
        )
        reply = ask(
            json={"observation": dict.fromkeys(masks, 2), "action_mask": masks, "session": "a"}
        )
        assert (bad.status_code, reply.json()) == (400, {"action": {"echo_0": 0, "echo_1": 1}})
        assert "For echo_0: action_mask is missing" in ask(json={"observation": {"echo_0": 1}}).text
        assert ask("/", "GET").json()["agents"]["echo_1"]["needs_action_mask"]

    def samples():
        team.reset(seed=3)
        return [
            team.act(dict.fromkeys(masks, 2), action_mask=masks, sample=True) for _ in range(30)
        ]

    assert samples() == samples()
    assert any(each["echo_0"] != each["echo_1"] for each in samples())


def test_each_agents_policy_is_exported_as_onnx(unequal, tmp_path):
    arguments = ["export", str(unequal.run_dir), "--onnx", str(tmp_path / "switch.onnx")]
    assert "Choose one with --agent" in str(CliRunner().invoke(app, arguments).exception)
    assert CliRunner().invoke(app, [*arguments, "--agent", "switch"]).exit_code == 0
    session = onnxruntime.InferenceSession(tmp_path / "switch.onnx")
    shown = np.array([[0, 0], [255, 255]], np.float32)
    assert session.run(None, {session.get_inputs()[0].name: shown})[0].tolist() == [0, 1]


def test_the_steps_the_recording_and_the_video_of_a_team(echoes, tmp_path):
    steps = rollyard.trajectories(
        games.low, env="tests.games:Shifts", episodes=1, agents={"sides": ["*"]}
    )
    late = steps[steps["agent"] == "late"][["step", "obs", "reward", "truncated", "info.time"]]
    assert late.values.tolist() == [[3, 3, 400, False, 4], [4, 4, 500, True, 5]]
    assert steps[steps["terminated"]][["agent", "step"]].values.tolist() == [["early", 1]]
    steps = rollyard.trajectories(
        games.low, env="tests.games:Turns", episodes=2, agents={"sides": []}
    )
    assert steps[steps["is_scored"]]["reward"].tolist() == [-19, -37, 5, -28, -46]

    made = rollyard.record(echoes, output=tmp_path, episodes=3)
    table = pd.read_parquet(made.file)
    assert (made.episodes, made.steps, made.return_mean, len(table)) == (3, 24, 4, 24)
    assert (table["action"] == table["obs"]).all()
    rollyard.evaluate(echoes, video=tmp_path / "episode.gif", episodes=2)
    assert len(imageio.mimread(tmp_path / "episode.gif")) == 5
    assert rollyard.make_env(echoes, count=3).possible_agents == ["echo_0", "echo_1", "echo_2"]
