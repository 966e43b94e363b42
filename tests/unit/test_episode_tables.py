"""Tables of episodes and steps, and the measures of an objective, without training."""

import contextlib
import csv
from dataclasses import asdict, replace

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from typer.testing import CliRunner

import rollyard
from rollyard import InputError
from rollyard.cli.app import app
from rollyard.config.goals import Objective
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import resolve
from rollyard.core.scores import details_of
from rollyard.environment.source import EnvSource
from rollyard.reports.episode_plots import plotted
from rollyard.tasks.env.single.measures import measure
from tests.market import Market, sell_high
from tests.trials import checked, experiment_of

MARKET = "tests.market:Market"


def test_a_rules_steps_and_episodes_are_tables():
    steps = rollyard.trajectories(sell_high, env=MARKET, episodes=2, env_config={"wear_cost": 1})
    assert list(steps["episode"]) == [0] * 10 + [1] * 10
    assert list(steps["obs"]) == list(steps["action"]) == [1, 0] * 10
    assert list(steps["reward"]) == [2, 0] * 10
    assert list(steps["info.deep.step"]) == [*range(1, 11)] * 2
    assert list(steps["info.closed"].notna()) == list(steps["terminated"]) == ([0] * 9 + [1]) * 2

    score = rollyard.evaluate(sell_high, env=MARKET, episodes=3, env_config={"noise": 1})
    again = rollyard.trajectories(sell_high, env=MARKET, episodes=3, env_config={"noise": 1})
    sums = again.groupby("seed", sort=False)["info.profit"].sum()
    assert list(score.table["seed"]) == list(sums.index)
    assert list(score.table["return"]) == pytest.approx(list(sums))
    assert list(score.table["info.wear"]) == [5] * 3
    assert "info.note" not in score.table
    assert not {"details", "_details"} & asdict(score).keys()


def test_the_command_writes_both_tables_and_text_stays_text(tmp_path):
    files = "--table", str(tmp_path / "episodes.csv"), "--steps", str(tmp_path / "steps.csv")
    overrides = "env_config.low=7", "evaluation.scenarios.dear.wear_cost=1"
    arguments = "tests.market:sell_high", *overrides, "--env", MARKET, "--episodes", "2", *files
    assert CliRunner().invoke(app, ["evaluate", *arguments], catch_exceptions=False).exit_code == 0
    episodes, steps = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        for name in ("episodes.csv", "steps.csv")
    )
    assert [(row["scenario"], row["return"]) for row in episodes[1:3]] == [
        ("", "15.0"),
        ("dear", "10.0"),
    ]
    assert (len(steps), steps[0]["info.note"], steps[0]["info.closed"]) == (20, "'=1+1", "")
    with pytest.raises(InputError, match="Give each its own file"):
        CliRunner().invoke(app, ["evaluate", *arguments[:-1], files[1]], catch_exceptions=False)


def vector(mode):
    class Fresh(Market):  # a vector env keeps the last info while it resets
        def step(self, action):
            *step, info = super().step(action)
            return *step, dict(info)

    return EnvSource(lambda: SyncVectorEnv([Fresh] * 3, autoreset_mode=mode))


@pytest.mark.parametrize(
    "source",
    [EnvSource(MARKET), EnvSource(MARKET, processes=2), *map(vector, AutoresetMode)],
    ids=["python", "processes", *(mode.name for mode in AutoresetMode)],
)
def test_every_kind_of_batch_gives_the_same_measures_with_the_last_steps_info(source):
    bounds = {"info.closed": ">= 1", "info.deep.step": "<= 54", "tests.market:best_step": "< 2"}
    objective = Objective(minimize="info.profit", subject_to=bounds)
    with contextlib.closing(source.array_batch(3)) as envs:
        found = measure(envs, lambda first, running: np.ones((3, 1)), range(5), None, objective)
    assert found.means == {
        "info.profit": 20,
        "info.closed": 1,
        "info.deep.step": 55,
        "best_step": 2,
    }
    assert list(found.values) == [-20] * 5
    assert found.violation == pytest.approx(1 / 54)
    assert len(objective.broken(found.means)) == 2


def test_the_examples_are_the_best_the_median_and_the_worst_beside_the_baseline():
    settings = {"env_config": {"noise": 1}, "evaluation.baseline": "tests.market:sell_high"}
    score = rollyard.evaluate(
        lambda observation: 1, env=MARKET, episodes=5, info_metrics=["wear"], **settings
    )
    table = score.table.sort_values("return", ascending=False).iloc[::2]
    examples = details_of(score)["examples"]
    assert [each["seed"] for each in examples] == list(table["seed"])
    for player, column in (("policy", "return"), ("baseline", "baseline_return")):
        totals = [each["steps"][player]["return so far"][-1] for each in examples]
        assert totals == pytest.approx(list(table[column]))
    observed, action, *others = plotted(examples)[0].charts
    assert observed.name.startswith("obs")
    assert [chart.name for chart in others] == ["reward", "return so far", "info.wear"]
    assert action.lines["baseline"].startswith("0,0 100,0 100,100 200,100 200,0")
    assert replace(score, sampled=True).table.equals(score.table)


def test_a_bound_is_the_same_from_a_file_and_from_the_command_line(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        f"env: {MARKET}\ntags: {{data: 2024}}\nobjective:\n  subject_to:\n    info.wear: <=5\n"
        '    length: "≥ 1e1"\n    info.profit: "> 0"\n'
    )
    overrides = ["objective.subject_to.info.wear=<= 2.5", "objective.subject_to.info.profit=null"]
    experiment = resolve(file, command_line_layer(overrides)).experiment
    assert experiment.objective.subject_to == {"info.wear": "<= 2.5", "length": ">= 10"}
    assert experiment.tags == {"data": "2024"}


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"objective.maximize": "profit"}, "expected return, length, info.KEY or file.py:function"),
        ({"objective.maximize": "info.proft"}, r"under info\.proft\. Did you mean info\.profit"),
        ({"objective.maximize": "info.note"}, r"no step had a number under info\.note"),
        (
            {"objective.maximize": "tests.market:sell_high"},
            "objective: tests.market:sell_high fail",
        ),
        ({"objective": {"maximize": "return", "minimize": "length"}}, "only one objective"),
        ({"objective.subject_to": {"info.wear": 5}}, "expected a bound in quotes"),
        ({"evaluation.scenarios": {"a/b": {}}}, "expected a name of up to 60"),
        ({"evaluation.scenarios.cold.lwo": 1}, r"evaluation\.scenarios\.cold: .*lwo"),
        ({"curriculum": [{}, {}]}, "each stage but the last needs an until_return"),
        ({"curriculum": [{"env_config": {"lwo": 1}}]}, r"curriculum\.0: .*lwo"),
        ({"curriculum": [{}], "algorithm": "value_iteration"}, "has no use for curriculum"),
        ({"callbacks": ["tests.market:Misspelt"]}, "nothing would call on_reprot"),
        ({"callbacks": ["tests.market:sell_high"]}, "A callback is a class"),
        ({"tags": {"error": "x"}}, "uses that name itself"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, says):
    with pytest.raises(InputError, match=says):
        checked(experiment_of(MARKET, **settings))


def test_an_override_that_plays_no_part_in_a_score_is_refused():
    with pytest.raises(InputError, match="params has no part in playing a policy"):
        rollyard.evaluate(sell_high, env=MARKET, params={"lr": 1})
    with pytest.raises(InputError, match="Say how many with --episodes"):
        rollyard.record("run", output="logs", evaluation={"episodes": 3})
