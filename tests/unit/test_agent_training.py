"""Training, scoring, recording and using an agent, on tiny models."""

import json

import numpy as np
import pytest

import rollyard
from rollyard import InputError
from rollyard.cli.check_report import as_text
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.secrets import HIDDEN
from rollyard.storage.journal import series
from rollyard.tasks.language.survey import survey
from tests import agents, trials
from tests.agents import as_user, multiply, named, train, trainer_of
from tests.language import flat, of_bytes, written

QUESTIONS = [{"prompt": f"What is {number} times 3?"} for number in range(40)]


@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "ppo"])
def test_each_algorithm_learns_both_turns_and_is_scored_on_other_seeds(algorithm):
    result, _ = train(algorithm, steps=384)
    score, table = result.score, result.score.table
    assert score.return_mean > 1.8
    assert score.baseline_return_mean < 1.2
    assert (score.episode_length_mean, score.episodes_cut, score.language.prompts) == (2, 0, 32)
    assert list(table["seed"]) == list(table["baseline_seed"])
    assert {seed >> 29 for seed in table["seed"]} == {2}  # training's begin with 0
    assert rollyard.evaluate(result.run_dir).return_mean == score.return_mean


def test_a_group_shares_its_seed_and_one_that_ties_is_replaced_within_the_budget():
    trainer = trainer_of(params={"group_size": 2, "resamples": 9}, env_config={"turns": 1})
    rollout, metrics = trainer._sample()
    groups = rollout.rewards.reshape(-1, 2)
    prompts = [rows[0].prompt for rows in rollout.rows]
    assert (prompts[::2], len(set(prompts))) == (prompts[1::2], 2)
    assert (trainer.batch_steps, len(rollout.kept)) == (groups.size, 16)
    assert 16 < groups.size <= 64
    assert rollout.rewards[rollout.kept].reshape(-1, 2).sum(1).tolist() == [1] * 8
    assert metrics["train/return_mean"] == groups.mean()
    short = trainer_of(params={"group_size": 2, "resamples": 9}, steps=18)
    assert short.train_until(16).env_steps == 18


def test_ppo_gets_each_steps_reward_at_the_end_of_its_turn(monkeypatch):
    params = {"max_new_tokens": 2, "gamma": 0.5, "gae_lambda": 1, "epochs": 1}
    trainer, learned = trainer_of("ppo", params), []
    rollout, _ = trainer._sample()
    monkeypatch.setattr(trainer, "update", lambda units, step: (learned.extend(units), {}))
    monkeypatch.setattr(trainer, "_sample", lambda: (rollout, {}))
    trainer.learn()
    returns = {sample.tokens: sample.returns for (sample,) in learned}
    for (row,), (_, first, _, second) in zip(rollout.rows, rollout.step_rewards, strict=True):
        expected = [first / 2 + second / 8, first + second / 4, second / 2, second]
        np.testing.assert_allclose(returns[row], expected, atol=1e-5)
    assert {tuple(each) for each in rollout.step_rewards} >= {(0, 1, 0, 0), (0, 0, 0, 1)}


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_restored_trainer_goes_on_exactly(algorithm, tmp_path):
    whole, restored = (trainer_of(algorithm, {"kl_coef": 0.1}, steps=200) for _ in range(2))
    whole.train_until(16)
    whole.save(tmp_path)
    restored.load(tmp_path)
    assert whole.train_until(80) == restored.train_until(80)
    np.testing.assert_array_equal(
        *(flat(each.export_policy().weights) for each in (whole, restored))
    )


@pytest.fixture(scope="module")
def with_a_tool():
    settings = agents.settings_of(params={"max_new_tokens": 4, "lr": 1e-4}, steps=32)
    model = settings.pop("model") and agents.caller()
    settings |= {"dataset": written(QUESTIONS), "reward": named(agents.used_the_tool)}
    return trials.train(model, tools=[named(multiply)], max_episode_steps=3, **settings)[0]


def test_calls_and_limits_are_metrics_and_the_report_has_transcripts(with_a_tool):
    score, events = with_a_tool.score, with_a_tool._folder.events()
    table, figures = score.table, score.language.policy
    assert list(table["return"]) == list(table["calls"] > 0)
    assert score.episodes_cut == (table["calls"] == 3).sum() == 32 * figures["turn_limit"] > 0
    assert any(
        f"{score.episodes_cut} of 32 episodes reached the limit on turns, which is 3" in each
        for each in with_a_tool.warnings
    )
    assert 0 < series(events, "train/calls")[0][1] < series(events, "train/turns")[0][1]
    assert "tool: 6\nassistant: 6" in table["completion"][table["calls"] == 1].iloc[0]


def test_chat_gives_calls_and_recorded_transcripts_train_sft(with_a_tool, tmp_path):
    policy = rollyard.load_policy(with_a_tool.run_dir)
    policy.reset(0)
    replies = [policy.chat(as_user("Go.")) for _ in range(8)]
    calls = [call["function"] for reply in replies for call in reply.get("tool_calls", ())]
    assert calls[0] == {"name": "multiply", "arguments": {"a": 2, "b": 3}}
    assert {reply["content"] for reply in replies} == {"", "6"}

    made = rollyard.record(with_a_tool.run_dir, output=tmp_path, episodes=24)
    rows = list(map(json.loads, made.file.read_text().splitlines()))
    held_out = {text.removeprefix("user: ") for text in with_a_tool.score.table["prompt"]}
    assert (len(rows), np.mean([row["reward"] for row in rows])) == (24, made.return_mean)
    assert not held_out & {row["messages"][0]["content"] for row in rows}
    experiment = trials.experiment_of(agents.caller(), algorithm="sft", dataset=str(tmp_path))
    trainer = experiment.spec.build_trainer(experiment, None)
    learned = {token for case in trainer.next_cases(16) for token in case.rows[0].targets}
    texts = {trainer.dataset.tokenizer.text_of([token], with_frame=True) for token in learned}
    assert texts == {agents.call("multiply", '{"a": 2, "b": 3}'), "6", "<end>"}
    assert trainer.export_policy().calls_tools
    with pytest.raises(InputError, match="exists"):
        rollyard.record(with_a_tool.run_dir, output=tmp_path)


def test_a_reward_function_sees_the_conversation_and_the_env_beside_the_envs_own_reward():
    settings = {"dataset": written([{"prompt": "Count."}] * 9), "model": of_bytes()}
    trainer = trainer_of(env=agents.Counter, reward=named(agents.turns_and_count), **settings)
    metrics = trainer.train_until(1).metrics
    assert (metrics["train/reward/env"], metrics["train/reward/turns_and_count"]) == (0, 100)
    assert trainer.samples[0]["prompt"] == "user: Count. Reach 3."
    assert trainer.export_policy().tools[0]["function"]["name"] == "add"


def test_rows_reach_the_env_as_options_and_held_out_ones_are_not_trained_on():
    rows = [{"level": level} for level in range(30)]
    trainer = trainer_of(env=agents.Levels, dataset=written(rows), model=of_bytes())
    trainer.train_until(1)
    assert trainer.samples[0]["prompt"].startswith("system: Play.\nuser: Level ")
    parts = trainer.next_cases(60), trainer.dataset.selection, trainer.dataset.report
    levels = [{case.example.columns["level"] for case in part} for part in parts]
    assert list(map(len, levels)) == [21, 3, 6]
    assert len(set.union(*levels)) == 30


def test_check_prints_an_episode_with_its_trained_tokens_marked():
    found = survey(trials.experiment_of(named(agents.Echo), **agents.settings_of()))
    said = [each["content"] for each in found.details["language"]["start"]["episode"]]
    assert "{}«{}»<end>{}«{}»".format(*said) in as_text(found)


@pytest.mark.parametrize(
    ("env", "settings", "text"),
    [
        ("CartPole-v1", {}, "its actions are Discrete"),
        (named(agents.Echo), {"algorithm": "sft", "dataset": "x"}, "sft plays no episodes"),
        (named(agents.Echo), {"env_config": {"speed": 1}}, "env_config.speed: the env takes no"),
        (named(agents.Echo), {"dataset": QUESTIONS}, "takes no `options`"),
        (named(agents.Faulty), {"env_config": {"how": "raise"}}, "ZeroDivisionError"),
        (named(agents.Echo), {"tools": [named(as_user)]}, "as_user needs type hints"),
        (named(agents.Echo), {"tools": [named(multiply)] * 2}, "two are named multiply"),
    ],
)
def test_a_mistake_is_refused_before_the_run_starts(env, settings, text):
    if settings.get("dataset") is QUESTIONS:
        settings = {"dataset": written(QUESTIONS)}
    with pytest.raises(InputError, match=text):
        trials.checked(trials.experiment_of(env, **agents.settings_of(**settings)))


def test_hanging_an_env_whose_steps_cost_something_does_not_pay():
    settings = {"resources": {"step_timeout": 1}, "max_episode_steps": 2}
    trainer = trainer_of(params={"resamples": 0}, env=agents.Toll, **settings)
    rollout, metrics = trainer._sample()
    assert 0 < metrics["train/env_timeouts"] < 1
    assert rollout.rewards.tolist() == [-2] * 16


def test_a_function_gets_the_reply_last_and_a_table_needs_no_known_column(tmp_path):
    (file := tmp_path / "rows.csv").write_text(
        "level;size\n" + "".join(f"{n};1\n" for n in range(9))
    )
    settings = {"dataset": str(file), "model": of_bytes(), "reward": named(agents.ends_in_a_reply)}
    metrics = trainer_of(env=agents.Levels, **settings).train_until(1).metrics
    assert (metrics["train/reward/ends_in_a_reply"], metrics["train/return_mean"]) == (1, 2)


def test_a_run_is_scored_in_another_env_and_a_limit_gets_one_warning():
    result, _ = train(steps=16, env_config={"turns": 1})
    score = rollyard.evaluate(result.run_dir, env=agents.GlobalDice, max_episode_steps=3)
    assert (score.episode_length_mean, score.episodes_cut) == (3, 32)
    assert sum("episodes" in text for text in score.warnings) == 1
    longer = rollyard.evaluate(result.run_dir, env=named(agents.Echo), env_config={"turns": 4})
    assert longer.episode_length_mean == 4


def test_a_model_may_come_first_on_the_command_line_where_an_env_follows():
    for model in (agents.guesser(), "owner/Small-135M"):
        experiment = resolve(model, keyword_layer({"env": named(agents.Echo)})).experiment
        assert (experiment.model, experiment.env) == (model, named(agents.Echo))


def test_no_transcript_shows_a_secret_that_the_env_has_quoted(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "opensesame99")
    result, _ = train(env=agents.Telltale, steps=16)
    rollyard.record(result.run_dir, output=result.run_dir / "played", episodes=2)
    found = survey(trials.experiment_of(named(agents.Telltale), **agents.settings_of()))
    assert result.score.table["prompt"][0].startswith(f"user: {HIDDEN}")
    assert "opensesame99" not in as_text(found) + json.dumps(found.details)
    files = [file for file in result.run_dir.rglob("*") if file.is_file()]
    assert [file.name for file in files if b"opensesame99" in file.read_bytes()] == []
