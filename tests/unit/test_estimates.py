"""Estimates from logs: the formulas, the verdicts, and what is held out."""

import numpy as np
import pandas as pd
import pytest

import rollyard
from benchmarks.hidden_worlds import Dosing, Heating, Pricing
from rollyard import InputError
from rollyard.cli.summary import run_as_json, run_text
from rollyard.config.columns import Columns
from rollyard.data.tables.logs import read_logs
from rollyard.reports.figures import draw_learning_curve
from rollyard.reports.report import report_of_run
from rollyard.tasks.logs import estimators
from rollyard.tasks.logs.fitted_q import ActionValues
from rollyard.tasks.logs.parts import is_held_out
from tests.trials import go_on, train

QUICK = {"steps": 80_000, "evaluation": {"every": 40_000}}


def test_the_estimators_by_hand(tmp_path):
    table = pd.DataFrame({"episode": [0, 0, 1, 1], "obs": 0, "action": 0, "reward": [1, 2, 1, 2]})
    table.to_csv(tmp_path / "log.csv")
    logs, ratios = read_logs([str(tmp_path)], Columns()), np.array([2, 3, 4, 0.0])
    values = ActionValues(logged=np.array([5, 1, 5, 1.0]), own=np.array([6, 2, 7, 3.0]))
    weights, window = estimators.windowed_weights(logs, ratios, 1)
    assert (weights.tolist(), window) == ([2, 6, 4, 0], 2)
    expected = [6 + 2 * (1 + 2 - 5) + 6 * (2 - 1), 7 + 4 * (1 + 3 - 5)]
    assert estimators.doubly_robust(logs, values, weights).tolist() == expected
    assert estimators.episode_weights(logs, ratios).tolist() == [1, 0]
    logs.steps.rewards[0] = 5
    assert estimators.self_normalized(logs, np.array([3, 1.0])).mean() == (3 * 7 + 3) / 4
    assert estimators.effective_count(np.array([3, 1.0])) == pytest.approx(1.6)


def estimated(rule, world, table, folder, has_probabilities=True, **settings):
    table.to_parquet(file := folder / "log.parquet")
    return rollyard.evaluate(
        rule, dataset=file, columns=world.columns(has_probabilities), **settings
    )


RULES = {
    Pricing: lambda row: np.where(row["wealth"] > 0.5, 12, 8),
    Dosing: lambda row: np.where(row["level"] < 0.7, 3, np.where(row["clearance"] > 0.35, 2, 1)),
    Heating: lambda row: 3.3 - 0.12 * row["outside"] + 0.9 * (20.5 - row["inside"]),
}


@pytest.mark.parametrize("has_probabilities", [True, False])
@pytest.mark.parametrize(
    ("world", "episodes"), [(Pricing(), 6000), (Dosing(), 400), (Heating(), 600)]
)
def test_a_rules_interval_holds_its_true_value(world, episodes, has_probabilities, tmp_path):
    rule, table = RULES[type(world)], world.logs(episodes, 2)
    score, true = estimated(rule, world, table, tmp_path, has_probabilities), world.value(rule)
    (low, high), lead = score.return_ci95, score.lead_over_baseline_ci95
    assert score.baseline_return_mean == pytest.approx(table.outcome.sum() / episodes)
    assert score.baseline_return_mean < low < true < high < true + 0.7
    assert 0 < lead[0] < true - score.baseline_return_mean < lead[1]
    assert ("estimated from the observed columns" in "".join(score.warnings)) != has_probabilities


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (
            Pricing().logs(2000, 1, share=0),
            "in 5\\d% of the decisions, the old policy next to never",
        ),
        (Pricing().logs(20, 1), "20 episodes are held out, and an estimate needs 30"),
        (Pricing().logs(80, 1), "worth only"),
        (Pricing().logs(3000, 1).assign(chance=0.9), "times as often as their probabilities say"),
    ],
    ids=["unexplored", "few episodes", "few agree", "wrong probabilities"],
)
def test_where_the_logs_cannot_tell_there_is_no_score(table, reason, tmp_path):
    score = estimated(RULES[Pricing], Pricing(), table, tmp_path)
    assert (score.return_mean, score.return_ci95, score.lead_over_baseline_ci95) == (None,) * 3
    assert pd.Series(score.warnings).str.contains(f"cannot tell .*{reason}").tolist() == [True]


def test_long_episodes_that_soon_part_from_the_policy_cannot_tell(tmp_path):
    (world := Dosing()).horizon = 60
    score = estimated(lambda row: 3, world, world.logs(30, 1), tmp_path)
    assert "the logs follow it for only 1 step in a row" in score.logs.cannot_tell


def test_the_rule_that_made_the_logs_has_their_return_and_no_lead(tmp_path):
    score = estimated(lambda row: 8, Pricing(), Pricing().logs(300, 1, share=0), tmp_path)
    assert score.return_mean == pytest.approx(score.baseline_return_mean)
    assert -1e-4 < score.lead_over_baseline_ci95[0] < 0 < score.lead_over_baseline_ci95[1] < 1e-4
    assert (score.logs.effective_episodes, score.logs.differing_share) == (300, 0)


def test_an_action_that_the_logs_lack_is_not_supported_and_another_kind_is_refused(tmp_path):
    table = Pricing().logs(300, 1)
    assert estimated(lambda row: 9, Pricing(), table, tmp_path).logs.unsupported_share == 1
    with pytest.raises(InputError, match="must return a value of price, and returned None"):
        estimated(lambda row: None, Pricing(), table, tmp_path)


def test_a_rule_must_keep_to_the_masks(tmp_path):
    table = Pricing().logs(300, 1)
    table.assign(may=table.price != 6).to_csv(file := tmp_path / "log.csv")
    settings = {"dataset": file, "columns": Pricing().columns() | {"mask": {8: "may"}}}
    with pytest.raises(InputError, match=r"returned 8 for .* where the mask forbids that"):
        rollyard.evaluate(lambda row: 8, **settings)
    score = rollyard.evaluate(lambda row, action_mask: 8 if action_mask[1] else 6, **settings)
    assert score.logs.unsupported_share == 0


def old_price(row):
    return 8


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    Pricing().logs(12_000, 1).to_csv(file := tmp_path_factory.mktemp("prices") / "log.csv")
    baseline = {"evaluation.baseline": f"{__name__}:old_price"}
    return file, train(file, columns=Pricing().columns(), **QUICK, **baseline)[0]


def test_a_run_gains_on_the_rule_and_reports_it(priced):
    _, result = priced
    true, shown = Pricing().value(rollyard.load_policy(result).act_batch), run_as_json(result)
    assert true > 4.2
    assert shown["eval_return_ci95"][0] < true < shown["eval_return_ci95"][1]
    assert shown["baseline_return_mean"] == pytest.approx(3.44, abs=0.1)
    assert (
        0 < shown["lead_over_baseline_ci95"][0] < true - 3.44 < shown["lead_over_baseline_ci95"][1]
    )
    assert list(shown["logs"]["estimates"]) == ["doubly_robust", "importance_sampling", "fitted_q"]
    run = result._folder
    draw_learning_curve(run.events(), "prices", run.curve_file, "dataset")
    page = report_of_run(run, run.score(), []).as_html()
    assert all(text in page for text in ("The estimates", "Overlap", "wealth &gt; 0.", "price 12"))


def test_no_held_out_episode_has_a_part_in_the_policy(priced, tmp_path):
    """With a name for each episode, their rewards can be changed and they stay held out."""
    table, columns = Pricing().logs(3000, 1), Pricing().columns() | {"episode": "case"}
    table.assign(outcome=np.arange(3000)).to_csv(file := tmp_path / "log.csv")
    logs = read_logs([str(file)], Columns(**columns))
    held_out, policies = logs.returns[is_held_out(logs)].astype(int), []
    for change in (0, 100):
        table.loc[held_out, "outcome"] += change
        table.to_csv(file)
        result, _ = train(file, columns=columns, steps=10_000, evaluation={"every": 5000})
        policies.append((result.policy_dir / "weights.safetensors").read_bytes())
    assert policies[0] == policies[1]


def test_evaluate_uses_only_episodes_that_the_policy_has_not_met(priced, tmp_path):
    file, result = priced
    pd.read_csv(file, float_precision="round_trip")[::-1].to_csv(copy := tmp_path / "copy.csv")
    again = rollyard.evaluate(result, dataset=copy)
    assert (again.episodes, again.return_mean) == (result.score.episodes, result.eval_return_mean)
    Pricing().logs(1000, 2).to_csv(new := tmp_path / "new.csv")
    assert rollyard.evaluate(result, dataset=new).episodes == 1000
    settings = {
        "columns": Pricing().columns(),
        "steps": 512,
        "evaluation": {"dataset": str(new), "every": 512},
    }
    on_all, _ = train(file, **settings)
    assert on_all.score.episodes == 1000
    assert "had a part in training it" in rollyard.evaluate(on_all, dataset=copy).logs.cannot_tell


def test_a_run_without_a_score_says_so_everywhere_and_goes_on_with_new_logs(tmp_path):
    table = Pricing().logs(60, 1).assign(shop="b")
    table.to_csv(file := tmp_path / "log.csv")
    columns = Pricing().columns() | {"observation": ["wealth", "shop"]}
    result, _ = train(file, columns=columns, steps=1024, storage=str(tmp_path / "runs"))
    assert (result.eval_return_mean, run_as_json(result)["eval_return_ci95"]) == (None, None)
    assert "Score    cannot be told from" in run_text(result)
    assert rollyard.runs(tmp_path / "runs").eval_return_mean.isna().all()
    assert rollyard.compare(result).groups[0].estimate.is_unknown
    Pricing().logs(3000, 1).assign(shop="b").to_csv(file)
    run = result._folder
    longer = go_on(run, run.experiment().model_copy(update={"steps": 2048}))
    assert longer.eval_return_mean is not None
    assert "The dataset has changed" in "".join(longer.notices)


def test_a_policy_from_a_simulator_is_estimated_on_what_record_wrote(tmp_path):
    run, _ = train("CartPole-v1", steps=256, max_episode_steps=12, policy={"frames": 2})
    rollyard.record(run, output=tmp_path, episodes=300, sample=True)
    table, policy = pd.read_parquet(tmp_path / "episodes.parquet"), rollyard.load_policy(run)
    for row in table[table.episode == 0].itertuples():
        observation = np.float32([row.obs_0, row.obs_1, row.obs_2, row.obs_3])
        assert policy.probabilities(observation, sample=True)[row.action] == pytest.approx(
            row.probability
        )
        policy.act(observation)
    low, high = rollyard.evaluate(run, dataset=tmp_path, sample=False).return_ci95
    assert low < rollyard.evaluate(run, episodes=400, sample=False).return_mean < high < low + 2
